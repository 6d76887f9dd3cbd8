"""Packs an adapter into one buffer with no absolute addresses, so that it moves to the GPU in one copy.

The buffer starts with an int64 table. Each site has one line for A, and one for each of four parts:

    A:      rank, offset of A, offset of the scales
    a part: rank, offset of B, first of A's rows, offset of the gain, offset of the shift

A is [rank, in_features] and stacks all terms; B is [rank, out_features]. Offsets are in bytes from the
buffer's start, and lines are padded to one length. A rank or an offset of 0 means that the item is absent.

At a site of experts, A's line has only its last two fields: the offset and the length of a second table,
which has such lines for each expert.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.interface import LowRank, Update

MAX_PARTS = 4
PART_FIELDS = 5
GAIN_FIELD, SHIFT_FIELD, EXPERTS_FIELD = 3, 4, 3
SITE_FIELDS = PART_FIELDS * (1 + MAX_PARTS)
# The kernels divide int8 values by this. Otherwise their scales would make `x A` too small for float16.
INT8_UNIT = 128
_ALIGNMENT = 128  # a cache line


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    data: Tensor  # bytes, on the host or on the device
    sites: frozenset[int]
    ranks: tuple[int, ...]  # for each site in its table
    highest_rank: int
    expert_rank: int  # the highest at any expert; `ranks` leaves experts out
    has_vectors: bool  # gains or shifts
    pages: tuple[Tensor, ...] = ()  # on the host, the bytes before `data`, in pinned memory


class _Piece(NamedTuple):
    offset: int
    matrices: Tensor  # [count, rows, columns]
    dtype: torch.dtype
    stride: int = 0  # bytes from one matrix to the next


class AdapterPacker:
    """Lays out an adapter's buffer. Only shapes are read until `write`."""

    def __init__(self, updates: Mapping[int, Update], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._table = [[0] * SITE_FIELDS for _ in range(max(updates, default=0) + 1)]
        self._pieces: list[_Piece] = []
        self._expert_rank = 0
        self.size = 0
        self._reserve(8 * SITE_FIELDS * len(self._table))
        self._has_vectors = any(update.vectors for update in updates.values())
        for site, update in sorted(updates.items()):
            entry, terms = (
                self._table[site],
                [term for term in update.terms if term.rank],
            )  # pruning can leave 0
            if any(term.experts for term in terms):
                self._add_experts(entry, terms)
            elif terms:
                self._add_terms([entry], [_stacked(term, None) for term in terms])
            for field, vectors in ((GAIN_FIELD, update.gains), (SHIFT_FIELD, update.shifts)):
                for part, vector in vectors.items():
                    entry[(1 + part) * PART_FIELDS + field] = self._place(
                        [(0, vector[None, None])], torch.float32
                    )[0]

    def write(self) -> PackedAdapter:
        data = torch.zeros(self.size, dtype=torch.uint8)
        table = _Piece(0, torch.tensor([self._table]), torch.int64)
        for offset, matrices, dtype, stride in [table, *self._pieces]:
            strides = stride // dtype.itemsize, matrices.shape[2], 1
            data.view(dtype).as_strided(matrices.shape, strides, offset // dtype.itemsize).copy_(matrices)
        sites = frozenset(site for site, entry in enumerate(self._table) if any(entry))
        ranks = tuple(entry[0] for entry in self._table)
        return PackedAdapter(data, sites, ranks, max(ranks), self._expert_rank, self._has_vectors)

    def _add_experts(self, entry: list[int], terms: Sequence[LowRank]) -> None:
        """Experts that have the same terms are laid out together, so that each stack takes one copy."""
        places = [{expert: place for place, expert in enumerate(term.experts)} for term in terms]
        table = [[0] * SITE_FIELDS for _ in range(max(map(max, places)) + 1)]
        alike: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for expert in dict.fromkeys(itertools.chain(*places)):
            alike[tuple(index for index, own in enumerate(places) if expert in own)].append(expert)
        for indices, experts in alike.items():
            stacks = [_stacked(terms[index], [places[index][each] for each in experts]) for index in indices]
            self._add_terms([table[expert] for expert in experts], stacks)
        self._expert_rank = max(self._expert_rank, *(own[0] for own in table))
        offset = self._place([(0, torch.from_numpy(np.array([table], np.int64)))], torch.int64)[0]
        entry[EXPERTS_FIELD : EXPERTS_FIELD + 2] = offset, len(table)

    def _add_terms(self, entries: Sequence[list[int]], terms: Sequence[LowRank]) -> None:
        """Each matrix of the terms is a stack, with one for each entry or one for all."""
        *firsts, rank = 0, *itertools.accumulate(term.rank for term in terms)
        placed = list(zip(firsts, terms, strict=True))
        a = self._place([(first, term.a) for first, term in placed], self._dtype)
        scales = self._place(
            [(first, self._row_scales(term, len(entries))) for first, term in placed], torch.float32
        )
        for entry, offset, own_scales in zip(entries, itertools.cycle(a), itertools.cycle(scales)):
            entry[:3] = rank, offset, own_scales

        for part in sorted({part for term in terms for part in term.b}):
            # If a term between two of these leaves the part alone, its rows of B are zeros.
            blocks = [(first, term.b[part].mT) for first, term in placed if part in term.b]
            start, end = blocks[0][0], blocks[-1][0] + blocks[-1][1].shape[1]
            b = self._place([(first - start, block) for first, block in blocks], self._dtype)
            line = (1 + part) * PART_FIELDS
            for entry, offset in zip(entries, itertools.cycle(b)):
                entry[line : line + 3] = end - start, offset, start

    def _row_scales(self, term: LowRank, count: int) -> Tensor:
        """The scale of each of A's rows, as a stack of columns. In int8 there are `count` of them."""
        if self._dtype != torch.int8:
            return term.scale * torch.ones(1, term.rank, 1)  # `full` would refuse a scale that overflows
        # They are None if only the size is wanted.
        scales = torch.ones(term.rank) if term.rank_scales is None else term.rank_scales
        return (term.scale * INT8_UNIT**2 * scales).expand(count, -1)[..., None]

    def _place(self, blocks: Sequence[tuple[int, Tensor]], dtype: torch.dtype) -> list[int]:
        """The offsets of matrices that are made of blocks. A block is its first row, and a stack."""
        last_row, (_, rows, columns) = blocks[-1][0], blocks[-1][1].shape
        row_bytes, count = columns * dtype.itemsize, max(len(stack) for _, stack in blocks)
        offsets = [self._reserve((last_row + rows) * row_bytes) for _ in range(count)]
        stride = (self.size - offsets[0]) // count
        self._pieces += [
            _Piece(offsets[0] + first * row_bytes, stack.expand(count, -1, -1), dtype, stride)
            for first, stack in blocks
        ]
        return offsets

    def _reserve(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return offset


def _stacked(term: LowRank, places: list[int] | None) -> LowRank:
    """The term with these entries of its stacks. With None, its plain matrices become stacks of one."""

    def stack(matrices: Tensor) -> Tensor:
        is_whole = len(matrices) == 1 or places == list(range(len(matrices)))
        return matrices if places and is_whole else matrices[places]

    scales = None if term.rank_scales is None else stack(term.rank_scales)
    return LowRank(
        stack(term.a), {part: stack(b) for part, b in term.b.items()}, term.scale, rank_scales=scales
    )
