"""Packs an adapter into one buffer with no absolute addresses, so that it moves to the GPU in one copy.

The buffer starts with an int64 table. Each site has one line for A, and one for each of four parts:

    A:      rank, offset of A, offset of the scales
    a part: rank, offset of B, first of A's rows, offset of the gain, offset of the shift

A is [rank, in_features] and stacks all terms; B is [rank, out_features]. Offsets are in bytes from the
buffer's start, and lines are padded to one length. A rank or an offset of 0 means that the item is absent.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lorikeet_kernels.interface import Update

MAX_PARTS = 4
PART_FIELDS = 5
GAIN_FIELD, SHIFT_FIELD = 3, 4
SITE_FIELDS = PART_FIELDS * (1 + MAX_PARTS)
_ALIGNMENT = 128  # a cache line


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    data: Tensor  # bytes, on the host or on the device
    sites: frozenset[int]
    ranks: tuple[int, ...]  # for each site in its table
    highest_rank: int
    has_vectors: bool  # gains or shifts
    pages: tuple[Tensor, ...] = ()  # on the host, the bytes before `data`, in pinned memory


class AdapterPacker:
    """Lays out an adapter's buffer. Only shapes are read until `write`."""

    def __init__(self, updates: Mapping[int, Update], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._table = [[0] * SITE_FIELDS for _ in range(max(updates, default=0) + 1)]
        self._pieces: list[tuple[int, Tensor, torch.dtype]] = []
        self.size = 0
        self._reserve(8 * SITE_FIELDS * len(self._table))
        self._has_vectors = any(update.vectors for update in updates.values())
        for site, update in sorted(updates.items()):
            self._add_terms(self._table[site], update)
            for field, vectors in ((GAIN_FIELD, update.gains), (SHIFT_FIELD, update.shifts)):
                for part, vector in vectors.items():
                    offset = self._table[site][(1 + part) * PART_FIELDS + field] = self._reserve(
                        4 * len(vector)
                    )
                    self._pieces.append((offset, vector, torch.float32))

    def write(self) -> PackedAdapter:
        data = torch.zeros(self.size, dtype=torch.uint8)
        for offset, tensor, dtype in [(0, torch.tensor(self._table), torch.int64), *self._pieces]:
            place = data[offset : offset + tensor.numel() * dtype.itemsize]
            place.view(dtype).view(tensor.shape).copy_(tensor)
        sites = frozenset(site for site, entry in enumerate(self._table) if any(entry))
        ranks = tuple(entry[0] for entry in self._table)
        return PackedAdapter(data, sites, ranks, max(ranks), self._has_vectors)

    def _add_terms(self, entry: list[int], update: Update) -> None:
        terms = [term for term in update.terms if len(term.a)]  # pruning can leave a rank of 0
        if not terms:
            return
        firsts = [0, *itertools.accumulate(len(term.a) for term in terms)]
        rank, a_row_bytes = firsts[-1], terms[0].a.shape[1] * self._dtype.itemsize
        a, scales = self._reserve(rank * a_row_bytes), self._reserve(rank * 4)
        entry[:3] = rank, a, scales
        for term, first in zip(terms, firsts, strict=False):
            self._pieces.append((a + first * a_row_bytes, term.a, self._dtype))
            self._pieces.append((scales + first * 4, torch.tensor([term.scale] * len(term.a)), torch.float32))

        for part in sorted({part for term in terms for part in term.b}):
            # If a term between two of these leaves the part alone, its rows of B are zeros.
            blocks = [
                (first, term.b[part].T) for term, first in zip(terms, firsts, strict=False) if part in term.b
            ]
            start, end = blocks[0][0], blocks[-1][0] + len(blocks[-1][1])
            b_row_bytes = blocks[0][1].shape[1] * self._dtype.itemsize
            b = self._reserve((end - start) * b_row_bytes)
            line = (1 + part) * PART_FIELDS
            entry[line : line + 3] = end - start, b, start
            self._pieces += [
                (b + (first - start) * b_row_bytes, block, self._dtype) for first, block in blocks
            ]

    def _reserve(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return offset
