"""LoRA's shrink (`x A`) and expand (`B`), each one launch for all segments of a table and all parts.

This is SGMV, the segmented gather matrix-vector multiplication of Punica (Chen et al., arXiv:2310.18547),
with each adapter at its own rank. Once in a step, `_resolve` joins the segment table (segments.py) with the
adapters' own tables (adapters.py), so that one read tells a program its rows and the address of its weights.

Decode and prefill have kernels of their own, which are compiled from one source. No kernel has a branch for
lone rows, so a row gets the same bits whether or not its neighbours share its adapter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.adapters import (
    GAIN_FIELD,
    INT8_UNIT,
    MAX_PARTS,
    PART_FIELDS,
    SHIFT_FIELD,
    SITE_FIELDS,
)
from lorikeet_kernels.gpu.kernels.numerics import INTERPRETED, dot, rounded
from lorikeet_kernels.gpu.kernels.tiles import Tile, Tiles
from lorikeet_kernels.gpu.segments import (
    CONCURRENT_SEGMENTS,
    DECODE_ROWS,
    RANK_TILE,
    SEGMENT_FIELDS,
    Segments,
    SegmentTable,
)

_SEGMENT_FIELDS, _SITE_FIELDS, _PART_FIELDS = map(tl.constexpr, (SEGMENT_FIELDS, SITE_FIELDS, PART_FIELDS))
_GAIN_FIELD, _SHIFT_FIELD, _RANKS = map(tl.constexpr, (GAIN_FIELD, SHIFT_FIELD, RANK_TILE))
_CONCURRENT, _DECODE_ROWS = map(tl.constexpr, (CONCURRENT_SEGMENTS, DECODE_ROWS))
_INT8_STEP = tl.constexpr(1 / INT8_UNIT)
# A resolved entry is the adapter's entry for the site, with addresses in place of offsets, and then these.
# `_OFFSET` is where the segment's shrunk rows begin, in a scratch of [row, rank, split].
_FIRST_ROW, _ROWS, _OFFSET, _SHARE, _SHARES = (tl.constexpr(SITE_FIELDS + field) for field in range(5))
_RESOLVED_FIELDS = tl.constexpr(32)  # two cache lines
_SITES_PER_PROGRAM = tl.constexpr(16)


def _by_phase(name: str) -> Callable[[Any], str]:
    """Names a compiled kernel after its phase, which is what a profile then shows."""
    return lambda source: name + ("_decode" if source.constants["ROWS"] == DECODE_ROWS else "_prefill")


@triton.jit(do_not_specialize=["entries", "first_site"])
def _resolve(segments: tl.tensor, resolved: tl.tensor, entries: tl.tensor, first_site: tl.tensor) -> None:
    """Fill `resolved`, which is [sites, entries, fields]."""
    lane = (tl.program_id(0) * _SITES_PER_PROGRAM + tl.arange(0, _SITES_PER_PROGRAM))[:, None]
    site, field = first_site + lane, tl.arange(0, 8)[None, None, :]
    used = tl.zeros([_SITES_PER_PROGRAM, 1], tl.int64)  # of each site's scratch
    for first in range(0, entries, _CONCURRENT):
        index = (first + tl.arange(0, _CONCURRENT))[None, :]
        segment, inside = segments + index * _SEGMENT_FIELDS, index < entries
        rows, address = tl.load(segment + 1, inside, 0), tl.load(segment + 2, inside, 0)
        known = site < tl.load(segment + 3, inside, 0)
        own = address.to(tl.pointer_type(tl.int64)) + site * _SITE_FIELDS
        out = resolved + (lane * entries + index) * _RESOLVED_FIELDS

        share, size = tl.load(segment + 4, inside, 0), rows * tl.load(own, known, 0)
        sizes = tl.where(share == 0, size, 0)
        tl.store(out + _FIRST_ROW, tl.load(segment, inside, 0), inside)
        tl.store(out + _ROWS, rows, inside)
        tl.store(out + _OFFSET, used + tl.cumsum(sizes, 1) - size, inside)
        tl.store(out + _SHARE, share, inside)
        tl.store(out + _SHARES, tl.load(segment + 5, inside, 0), inside)
        used += tl.sum(sizes, 1)[:, None]

        for line in range(0, _SITE_FIELDS, _PART_FIELDS):
            value = tl.load(own[:, :, None] + line + field, known[:, :, None] & (field < _PART_FIELDS), 0)
            is_offset = (field != 0) & ((field != 2) | (line == 0)) & (value != 0)
            value += tl.where(is_offset, address[:, :, None], 0)
            tl.store(out[:, :, None] + line + field, value, inside[:, :, None] & (field < _PART_FIELDS))


@triton.jit
def array_at(address: tl.tensor, like: tl.tensor, INT8: tl.constexpr) -> tl.tensor:
    """A pointer to an adapter's array, which holds int8 or the type that `like` points to."""
    pointer = address.to(tl.pointer_type(tl.int8 if INT8 else like.dtype.element_ty))
    # pack_adapter aligns every array. Without this hint, weights would be loaded two bytes at a time.
    return tl.multiple_of(pointer, 16)


@triton.jit
def load_weights(pointers: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A block of A or B, in the type that `like` points to. Every type holds int8's values exactly."""
    weights = tl.load(pointers, mask, 0)
    if pointers.dtype.element_ty == tl.int8:
        weights = rounded(weights.to(tl.float32) * _INT8_STEP, like)
    return weights


@triton.jit
def _next(index: tl.tensor, rows: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """A program's next entry. Padding ends its work, so no count has to be read before the first entry."""
    return tl.where(rows == 0, entries, index + tl.num_programs(0))


@triton.jit(do_not_specialize=["entries", "in_units", "steps"], repr=_by_phase("shrink"))
def _shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    resolved: tl.tensor,
    entries: tl.tensor,
    in_units: tl.tensor,  # x's width over UNIT, which tells the compiler how its rows are aligned
    steps: tl.tensor,  # in each split
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    # The loop skips padding too, but the interpreter takes milliseconds to get there.
    if INTERPRETED and tl.load(resolved + tl.program_id(0) * _RESOLVED_FIELDS + _ROWS) == 0:
        return
    width, split = in_units * UNIT, tl.program_id(1)
    row, index = tl.arange(0, ROWS)[:, None], tl.program_id(0)
    while index < entries:
        entry = resolved + index * _RESOLVED_FIELDS
        rank, rows = tl.load(entry).to(tl.int32), tl.load(entry + _ROWS).to(tl.int32)
        a, scales = array_at(tl.load(entry + 1), x, INT8), array_at(tl.load(entry + 2), shrunk, False)
        share, shares = tl.load(entry + _SHARE).to(tl.int32), tl.load(entry + _SHARES).to(tl.int32)
        inputs = x + tl.load(entry + _FIRST_ROW) * width
        out = shrunk + tl.load(entry + _OFFSET) * MAX_SPLITS + split
        for first_rank in range(share * _RANKS, rank, tl.maximum(shares, 1) * _RANKS):
            r = first_rank + tl.arange(0, _RANKS)
            scale, sums = tl.load(scales + r, r < rank, 0.0), tl.zeros([ROWS, _RANKS], tl.float32)
            # The pipeline starts the loads of several steps before it waits for the first.
            for step in range(steps):
                i = ((split * steps + step) * INPUTS + tl.arange(0, INPUTS))[None, :]
                tile = load_weights(a + r[:, None] * width + i, (r < rank)[:, None] & (i < width), x)
                block = tl.load(inputs + row * width + i, (row < rows) & (i < width), 0.0)
                sums = dot(block, tl.trans(tile), sums)
            wanted = (row < rows) & (r < rank)[None, :]
            tl.store(out + (row * rank + r[None, :]) * MAX_SPLITS, sums * scale[None, :], wanted)
        index = _next(index, rows, entries)


@triton.jit(do_not_specialize=["entries", "vocab"], repr=_by_phase("look_up"))
def _look_up(
    tokens: tl.tensor,
    shrunk: tl.tensor,
    y: tl.tensor,
    resolved: tl.tensor,
    entries: tl.tensor,
    vocab: tl.tensor,
    ROWS: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    """The shrink of an embedding, whose input is one-hot. Of y, only the type is used."""
    if INTERPRETED and tl.load(resolved + tl.program_id(0) * _RESOLVED_FIELDS + _ROWS) == 0:
        return
    row, index = tl.arange(0, ROWS)[:, None], tl.program_id(0)
    while index < entries:
        entry = resolved + index * _RESOLVED_FIELDS
        rank, rows = tl.load(entry), tl.load(entry + _ROWS)
        a, scales = array_at(tl.load(entry + 1), y, INT8), array_at(tl.load(entry + 2), shrunk, False)
        out = shrunk + tl.load(entry + _OFFSET)
        token = tl.load(tokens + tl.load(entry + _FIRST_ROW) + row, row < rows, 0)
        stride = tl.maximum(tl.load(entry + _SHARES), 1) * _RANKS
        for first_rank in range(tl.load(entry + _SHARE) * _RANKS, rank, stride):
            r = (first_rank + tl.arange(0, _RANKS))[None, :]
            wanted = (row < rows) & (r < rank)
            values = load_weights(a + r.to(tl.int64) * vocab + token, wanted, y).to(tl.float32)
            tl.store(out + row * rank + r, values * tl.load(scales + r, r < rank, 0.0), wanted)
        index = _next(index, rows, entries)


@triton.jit
def _columns(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """This program's part (its line in an entry, its start in y, its width), and its columns of that part."""
    tile, part, start, units = tl.program_id(1), 0, 0, first
    later = second, third, fourth
    for index in tl.static_range(3):
        tiles = (units * UNIT + COLUMNS - 1) // COLUMNS
        is_past = tile >= tiles
        tile, part = tile - tl.where(is_past, tiles, 0), part + is_past.to(tl.int32)
        start, units = start + tl.where(is_past, units, 0), tl.where(is_past, later[index], units)
    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return (1 + part) * _PART_FIELDS, start * UNIT, units * UNIT, column


@triton.jit
def _joined(partial: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """`x A` in float32. The splits are added here, since atomics would add in any order."""
    return tl.sum(tl.where(split < splits, partial, 0.0), 2)


@triton.jit
def _affine(
    sums: tl.tensor, gain: tl.tensor, shift: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Apply a gain and a shift, each given as an address, or as 0 for none."""
    if gain != 0:
        sums *= tl.load(gain.to(tl.pointer_type(tl.float32)) + column, inside, 0.0)
    if shift != 0:
        sums += tl.load(shift.to(tl.pointer_type(tl.float32)) + column, inside, 0.0)
    return sums


@triton.jit(
    do_not_specialize=["entries", "splits", "first", "second", "third", "fourth"], repr=_by_phase("expand")
)
def _expand(
    shrunk: tl.tensor,
    y: tl.tensor,
    resolved: tl.tensor,
    entries: tl.tensor,
    splits: tl.tensor,
    first: tl.tensor,  # each part's columns over UNIT
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    if INTERPRETED and tl.load(resolved + tl.program_id(0) * _RESOLVED_FIELDS + _ROWS) == 0:
        return
    line, start, columns, column = _columns(first, second, third, fourth, UNIT, COLUMNS)
    width, inside = (first + second + third + fourth) * UNIT, column < columns
    split, index = tl.arange(0, MAX_SPLITS)[None, None, :], tl.program_id(0)
    while index < entries:
        entry = resolved + index * _RESOLVED_FIELDS
        rank, stride = tl.load(entry + line).to(tl.int32), tl.load(entry).to(tl.int32)
        gain, shift = tl.load(entry + line + _GAIN_FIELD), tl.load(entry + line + _SHIFT_FIELD)
        b = array_at(tl.load(entry + line + 1), y, INT8)  # [rank, columns]
        rows = tl.load(entry + _ROWS).to(tl.int32)
        share, shares = tl.load(entry + _SHARE).to(tl.int32), tl.load(entry + _SHARES).to(tl.int32)
        inputs = shrunk + (tl.load(entry + _OFFSET) + tl.load(entry + line + 2)) * MAX_SPLITS
        outputs = y + tl.load(entry + _FIRST_ROW) * width + start
        if ROWS == _DECODE_ROWS:
            # One row at a time, since a tensor core's tile would fill the registers with idle rows.
            for row in range(share, tl.where(rank + gain + shift == 0, 0, rows), tl.maximum(shares, 1)):
                base = tl.load(outputs + row * width + column, inside, 0.0)
                sums = tl.zeros([1, COLUMNS], tl.float32)
                for first_rank in range(0, rank, _RANKS):
                    r = (first_rank + tl.arange(0, _RANKS))[:, None]
                    at = ((row * stride + r) * MAX_SPLITS)[:, :, None] + split
                    partial = tl.load(inputs + at, (r < rank)[:, :, None], 0.0)
                    weights = load_weights(b + r * columns + column, (r < rank) & inside, y)
                    products = _joined(partial, split, splits) * weights.to(tl.float32)
                    sums += tl.sum(products, 0)[None, :]
                sums = _affine(sums + base.to(tl.float32), gain, shift, column, inside)
                tl.store(outputs + row * width + column, rounded(sums, y), inside)
        elif (share == 0) & (rank + gain + shift != 0):
            row = tl.arange(0, ROWS)[:, None]
            out, live = outputs + (row * width + column), (row < rows) & inside
            base, sums = tl.load(out, live, 0.0), tl.zeros([ROWS, COLUMNS], tl.float32)
            for first_rank in range(0, rank, _RANKS):
                r = first_rank + tl.arange(0, _RANKS)
                at, wanted = (row * stride + r[None, :]) * MAX_SPLITS, (row < rows) & (r < rank)[None, :]
                partial = tl.load(inputs + at[:, :, None] + split, wanted[:, :, None], 0.0)
                weights = load_weights(b + r[:, None] * columns + column, (r < rank)[:, None] & inside, y)
                sums = dot(rounded(_joined(partial, split, splits), y), weights, sums)
            sums = _affine(sums + base.to(tl.float32), gain, shift, column, inside)
            tl.store(out, rounded(sums, y), live)
        index = _next(index, rows, entries)


class LoraKernels:
    """Launches the LoRA kernels of one forward pass. It must not outlive that pass's segment tables."""

    def __init__(self, tiles: Tiles, int8_adapters: bool = False) -> None:
        self._int8 = int8_adapters
        self._tiles = tiles
        self._resolved: dict[tuple[SegmentTable, int], Tensor] = {}

    def add_updates(
        self, y: Tensor, x: Tensor, out_features: Sequence[int], segments: Segments, site: int
    ) -> None:
        """Add each row's adapter update of x to y. Both are contiguous, and y's parts have `out_features`."""
        width, unit = x.shape[1], _unit(x.shape[1])
        for table in segments.tables:
            tile, resolved = self._phase(table)[0], self._resolve(table, site)
            steps = triton.cdiv(width, tile.splits * tile.width)
            splits = triton.cdiv(width, steps * tile.width)
            shrunk = _scratch(table, site, tile.splits)
            _shrink[(_grid_rows(table), splits)](
                *(x, shrunk, resolved, len(resolved), width // unit, steps),
                *(unit, table.tile_rows, tile.width, tile.splits, self._int8),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            self._expand(y, shrunk, (splits, tile.splits), out_features, table, resolved)

    def add_embedding_updates(
        self, y: Tensor, tokens: Tensor, vocab: int, segments: Segments, site: int
    ) -> None:
        for table in segments.tables:
            shrunk, resolved = _scratch(table, site, 1), self._resolve(table, site)
            _look_up[(_grid_rows(table),)](
                tokens, shrunk, y, resolved, len(resolved), vocab, table.tile_rows, self._int8
            )
            self._expand(y, shrunk, (1, 1), [y.shape[1]], table, resolved)

    def _expand(
        self,
        y: Tensor,
        shrunk: Tensor,
        splits: tuple[int, int],  # those that the shrink wrote, and those that the scratch has room for
        out_features: Sequence[int],
        table: SegmentTable,
        resolved: Tensor,
    ) -> None:
        tile, unit = self._phase(table)[1], _unit(*out_features)
        parts = [*(part // unit for part in out_features), *[0] * (MAX_PARTS - len(out_features))]
        _expand[(_grid_rows(table), sum(triton.cdiv(part, tile.width) for part in out_features))](
            *(shrunk, y, resolved, len(resolved), splits[0], *parts),
            *(unit, table.tile_rows, tile.width, splits[1], self._int8),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _resolve(self, table: SegmentTable, site: int) -> Tensor:
        """The site's resolved entries. The ops don't know the last site, so each launch doubles the sites."""
        least = _SITES_PER_PROGRAM.value
        first = 0 if site < least else 1 << site.bit_length() - 1
        if (table, first) not in self._resolved:
            sites, entries = max(first, least), len(table.entries)
            resolved = table.entries.new_empty(sites, entries, _RESOLVED_FIELDS.value)
            _resolve[(sites // least,)](table.entries, resolved, entries, first, num_warps=8, num_stages=1)
            self._resolved[table, first] = resolved
        return self._resolved[table, first][site - first]

    def _phase(self, table: SegmentTable) -> tuple[Tile, Tile]:
        """The tiles of the table's shrink and expand."""
        if table.tile_rows == DECODE_ROWS:
            return self._tiles.shrink_decode, self._tiles.expand_decode
        return self._tiles.shrink_prefill, self._tiles.expand_prefill


def _scratch(table: SegmentTable, site: int, splits: int) -> Tensor:
    return table.entries.new_empty(max(table.shrunk_size(site) * splits, 1), dtype=torch.float32)


def _grid_rows(table: SegmentTable) -> int:
    """A graph's table is mostly padding, so the grid is sized for the device and its programs loop."""
    return min(len(table.entries), CONCURRENT_SEGMENTS)


def _unit(*widths: int) -> int:
    """8 if that divides all widths, so that rows are read 16 bytes at a time. Otherwise 1."""
    return 8 if math.gcd(*widths) % 8 == 0 else 1
