"""LoRA's shrink (`x A`) and expand (`B`), each one launch for all segments and parts.

This is SGMV, the segmented gather matrix-vector multiplication of Punica (Chen et al., arXiv:2310.18547),
with each adapter at its own rank. A program finds its rows and its adapter's address in the batch's segment
table, and the matrices and their rank in the adapter's own table (see adapters.py). A segment of several
rows uses tensor cores; a single row only streams the matrix from memory.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.adapters import GAIN_FIELD, MAX_PARTS, PART_FIELDS, SHIFT_FIELD, SITE_FIELDS
from lorikeet_kernels.gpu.kernels.numerics import dot, rounded
from lorikeet_kernels.gpu.segments import SEGMENT_FIELDS, SEGMENT_ROWS, Segments

_SEGMENT_FIELDS, _ROWS = tl.constexpr(SEGMENT_FIELDS), tl.constexpr(SEGMENT_ROWS)
_SITE_FIELDS, _PART_FIELDS = tl.constexpr(SITE_FIELDS), tl.constexpr(PART_FIELDS)
_GAIN_FIELD, _SHIFT_FIELD = tl.constexpr(GAIN_FIELD), tl.constexpr(SHIFT_FIELD)
_RANKS, _INPUTS, _COLUMNS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(256)  # a tile's sides
_RANK_PROGRAMS = 4  # at most; each takes several tiles of a larger rank
# 32 rows of rank 16 would keep only 32 multiprocessors busy, so programs split the inputs too. The expand
# adds their sums up: atomic additions would round differently in every run.
_MAX_SPLITS = 8


@triton.jit
def _segment(segments: tl.tensor, site: tl.tensor, FIELD: tl.tensor) -> tl.tensor:
    """This program's segment, and a pointer to a field of its adapter's entry for the site."""
    segment = segments + tl.program_id(0) * _SEGMENT_FIELDS
    first_row, rows = tl.load(segment), tl.load(segment + 1).to(tl.int32)
    offset, stride = tl.load(segment + 2), tl.load(segment + 3).to(tl.int32)
    address, sites = tl.load(segment + 4), tl.load(segment + 5)
    entry = address.to(tl.pointer_type(tl.int64)) + site * _SITE_FIELDS + FIELD
    return first_row, tl.where(site < sites, rows, 0), offset, stride, address, entry


@triton.jit
def _array_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    # pack_adapter aligns every array. Without this hint, weights would be loaded two bytes at a time.
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["site"])
def _shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    segments: tl.tensor,
    site: tl.tensor,
    IN_FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
) -> None:
    first_row, rows, offset, stride, address, entry = _segment(segments, site, 0)
    if rows == 0:
        return
    rank = tl.load(entry).to(tl.int32)
    a, scales = _array_at(address + tl.load(entry + 1), x), _array_at(address + tl.load(entry + 2), shrunk)
    inputs, first_input = x + first_row * IN_FEATURES, tl.program_id(2) * SPLIT_WIDTH
    out = shrunk + offset * SPLITS + tl.program_id(2) * stride  # [row, split, rank]

    for first_rank in range(tl.program_id(1) * _RANKS, rank, tl.num_programs(1) * _RANKS):
        r = first_rank + tl.arange(0, _RANKS)
        a_rows, scale = a + r[:, None] * IN_FEATURES, tl.load(scales + r, r < rank, 0.0)
        if rows == 1:
            products = tl.zeros([_RANKS, _INPUTS], tl.float32)
            for step in range(0, SPLIT_WIDTH, _INPUTS):
                i = (first_input + step + tl.arange(0, _INPUTS))[None, :]
                tile = tl.load(a_rows + i, (r < rank)[:, None] & (i < IN_FEATURES), 0.0)
                products += tile.to(tl.float32) * tl.load(inputs + i, i < IN_FEATURES, 0.0).to(tl.float32)
            tl.store(out + r, tl.sum(products, 1) * scale, r < rank)
        else:
            row = tl.arange(0, _ROWS)[:, None]
            sums = tl.zeros([_ROWS, _RANKS], tl.float32)
            for step in range(0, SPLIT_WIDTH, _INPUTS):
                i = (first_input + step + tl.arange(0, _INPUTS))[None, :]
                tile = tl.load(a_rows + i, (r < rank)[:, None] & (i < IN_FEATURES), 0.0)
                block = tl.load(inputs + row * IN_FEATURES + i, (row < rows) & (i < IN_FEATURES), 0.0)
                sums = dot(block, tl.trans(tile), sums)
            wanted = (row < rows) & (r < rank)[None, :]
            tl.store(out + row * SPLITS * stride + r[None, :], sums * scale[None, :], wanted)


@triton.jit(do_not_specialize=["site"])
def _look_up(
    tokens: tl.tensor,
    shrunk: tl.tensor,
    y: tl.tensor,
    segments: tl.tensor,
    site: tl.tensor,
    IN_FEATURES: tl.constexpr,
) -> None:
    """The shrink of an embedding, whose input is one-hot. Of y, only the type is used."""
    first_row, rows, offset, stride, address, entry = _segment(segments, site, 0)
    if rows == 0:
        return
    rank = tl.load(entry).to(tl.int32)
    a, scales = _array_at(address + tl.load(entry + 1), y), _array_at(address + tl.load(entry + 2), shrunk)
    row = tl.arange(0, _ROWS)[:, None]
    token = tl.load(tokens + first_row + row, row < rows, 0)
    for first_rank in range(tl.program_id(1) * _RANKS, rank, tl.num_programs(1) * _RANKS):
        r = (first_rank + tl.arange(0, _RANKS))[None, :]
        wanted = (row < rows) & (r < rank)
        values = tl.load(a + r.to(tl.int64) * IN_FEATURES + token, wanted, 0.0).to(tl.float32)
        tl.store(shrunk + offset + row * stride + r, values * tl.load(scales + r, r < rank, 0.0), wanted)


@triton.jit
def _affine(
    sums: tl.tensor,
    address: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Apply a gain and a shift, each given as an offset in the adapter, or as 0 for none."""
    if gain != 0:
        sums *= tl.load((address + gain).to(tl.pointer_type(tl.float32)) + column, column < columns, 0.0)
    if shift != 0:
        sums += tl.load((address + shift).to(tl.pointer_type(tl.float32)) + column, column < columns, 0.0)
    return sums


@triton.jit
def _sum_splits(shrunk: tl.tensor, inside: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(shrunk, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(shrunk + split * stride, inside, 0.0)
    return total


@triton.jit(do_not_specialize=["site"])
def _expand(
    shrunk: tl.tensor,
    y: tl.tensor,
    segments: tl.tensor,
    site: tl.tensor,
    FIRST: tl.constexpr,  # the columns of each part
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    width: tl.constexpr = FIRST + SECOND + THIRD
    second_tile: tl.constexpr = (FIRST + _COLUMNS - 1) // _COLUMNS
    third_tile: tl.constexpr = second_tile + (SECOND + _COLUMNS - 1) // _COLUMNS
    tile = tl.program_id(1)
    part = (tile >= second_tile).to(tl.int32) + (tile >= third_tile).to(tl.int32)
    first_row, rows, offset, stride, address, entry = _segment(segments, site, (1 + part) * _PART_FIELDS)
    if rows == 0:
        return
    rank = tl.load(entry).to(tl.int32)
    gain, shift = tl.load(entry + _GAIN_FIELD), tl.load(entry + _SHIFT_FIELD)
    if rank + gain + shift == 0:
        return
    b = _array_at(address + tl.load(entry + 1), y)  # [rank, out_features]
    inputs = shrunk + offset * SPLITS + tl.load(entry + 2)

    tile -= tl.where(part == 0, 0, tl.where(part == 1, second_tile, third_tile))
    columns = tl.multiple_of(tl.where(part == 0, FIRST, tl.where(part == 1, SECOND, THIRD)), ALIGNMENT)
    before = tl.multiple_of(tl.where(part == 0, 0, tl.where(part == 1, FIRST, FIRST + SECOND)), ALIGNMENT)
    column = (tile * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    out = y + first_row * width + before + column

    if rows == 1:
        products = tl.zeros([_RANKS, _COLUMNS], tl.float32)
        for first_rank in range(0, rank, _RANKS):
            r = (first_rank + tl.arange(0, _RANKS))[:, None]
            weights = tl.load(b + r * columns + column, (r < rank) & (column < columns), 0.0)
            products += weights.to(tl.float32) * _sum_splits(inputs + r, r < rank, stride, SPLITS)
        total = tl.sum(products, 0)[None, :] + tl.load(out, column < columns, 0.0).to(tl.float32)
        tl.store(out, rounded(_affine(total, address, gain, shift, column, columns), y), column < columns)
    else:
        row = tl.arange(0, _ROWS)[:, None]
        inside = (row < rows) & (column < columns)
        sums = tl.load(out + row * width, inside, 0.0).to(tl.float32)
        for first_rank in range(0, rank, _RANKS):
            r = first_rank + tl.arange(0, _RANKS)
            weights = tl.load(
                b + r[:, None] * columns + column, (r < rank)[:, None] & (column < columns), 0.0
            )
            wanted = (row < rows) & (r < rank)[None, :]
            block = _sum_splits(inputs + row * SPLITS * stride + r[None, :], wanted, stride, SPLITS)
            sums = dot(rounded(block, y), weights, sums)
        tl.store(out + row * width, rounded(_affine(sums, address, gain, shift, column, columns), y), inside)


def add_updates(y: Tensor, x: Tensor, out_features: Sequence[int], segments: Segments, site: int) -> None:
    """Add each row's adapter update of x to y. Both are contiguous, and y's parts have `out_features`."""
    width, count = x.shape[1], len(segments.table)
    split_width = triton.cdiv(width, _MAX_SPLITS * _INPUTS.value) * _INPUTS.value
    splits = triton.cdiv(width, split_width)
    shrunk = x.new_empty(segments.shrunk_size * splits, dtype=torch.float32)
    _shrink[(count, _rank_programs(segments), splits)](
        x, shrunk, segments.table, site, width, splits, split_width
    )
    _launch_expand(y, shrunk, splits, out_features, segments, site)


def add_embedding_updates(y: Tensor, tokens: Tensor, vocab: int, segments: Segments, site: int) -> None:
    shrunk = y.new_empty(segments.shrunk_size, dtype=torch.float32)
    _look_up[(len(segments.table), _rank_programs(segments))](tokens, shrunk, y, segments.table, site, vocab)
    _launch_expand(y, shrunk, 1, [y.shape[1]], segments, site)


def _rank_programs(segments: Segments) -> int:
    return min(-(-segments.highest_rank // int(_RANKS.value)), _RANK_PROGRAMS)


def _launch_expand(
    y: Tensor, shrunk: Tensor, splits: int, out_features: Sequence[int], segments: Segments, site: int
) -> None:
    tiles = sum(triton.cdiv(part, _COLUMNS.value) for part in out_features)
    parts = [*out_features, *[0] * (MAX_PARTS - len(out_features))]
    _expand[(len(segments.table), tiles)](
        shrunk, y, segments.table, site, *parts, math.gcd(16, *out_features), splits
    )
