"""Matmuls with quantised weights. One launch prepares the inputs, and one multiplies.

At 8 bits the inputs are rounded by row, and the product is in integers. At 4 bits they keep the model's
type, and the weights are widened to it in registers. So are MXFP4 weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.kernels.numerics import dot, hadamard, rounded
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import ROTATION, Bits, Quantized

_ROTATION, _RUNS = tl.constexpr(ROTATION), tl.constexpr(16)  # the sides of a tile of one row's inputs
_NORMALIZER = tl.constexpr(ROTATION**-0.5)
_TO_WHOLE = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction, so adding it rounds
_INT8_STEP = tl.constexpr(128)  # inputs
# Rows, columns and warps. Few rows need narrow tiles to occupy every multiprocessor, and so does
# float32 at 4 bits, to fit in the registers.
_FEW_ROWS, _NARROW_TILE = 64, (16, 32, 4)
_WIDE_TILES = {8: (128, 128, 8), 4: (128, 64, 4)}  # widening the weights takes registers


@dataclass(frozen=True)
class PackedCodes:
    """The quantised weights of all parts of one projection, on the device.

    At 8 bits, `codes` is int8 [out_features, padded_features], less 128. At 4 bits it is uint8
    [groups, out_features, bytes], with the first half of a group in the low bits.
    """

    dtype: torch.dtype  # the model's
    bits: Bits
    codes: Tensor
    # [groups, columns]. An int32 is a float32 scale, with the zero point for its lowest byte. A uint8 is the
    # scale of MXFP4 codes.
    words: Tensor
    padded_features: int
    rotated: bool
    order: Tensor | None
    input_scales: Tensor | None

    @classmethod
    def pack(cls, parts: Sequence[Quantized], dtype: torch.dtype, place: torch.device) -> Self:
        first = parts[0]
        if not all(map(first.same_input_layout, parts[1:])):
            raise ValueError("the parts of a projection differ in how they read their inputs")
        codes, scales, zeros = (
            torch.cat([getattr(part, name).to(place) for part in parts])
            for name in ("codes", "scales", "zeros")
        )
        codes = (codes ^ 128).view(torch.int8) if first.bits == 8 else _paired(codes, scales.shape[1])
        words = (scales.view(torch.int32) | zeros).T.contiguous()
        order, input_scales = (
            each if each is None else each.to(place) for each in (first.order, first.input_scales)
        )
        return cls(
            dtype,
            first.bits,
            codes.contiguous(),
            words,
            first.padded_features,
            first.rotated,
            order,
            input_scales,
        )

    @classmethod
    def pack_mxfp4(cls, parts: Sequence[Mxfp4], dtype: torch.dtype, place: torch.device) -> Self:
        pairs, scales = (
            torch.cat([getattr(part, name).to(place) for part in parts]) for name in ("codes", "scales")
        )
        codes = _paired(torch.stack([pairs & 15, pairs >> 4], dim=2), scales.shape[1]).contiguous()
        return cls(dtype, 4, codes, scales.T.contiguous(), 2 * pairs.shape[1], False, None, None)

    @property
    def half_group(self) -> int:
        """At 4 bits, the bytes of a column's group. Otherwise 0."""
        return self.codes.shape[2] if self.bits == 4 else 0


def _paired(codes: Tensor, groups: int) -> Tensor:
    low, high = codes.view(len(codes), groups, 2, -1).unbind(2)
    return (low | high << 4).transpose(0, 1)


@triton.jit
def _arranged(
    row: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    place: tl.tensor,
    in_features: tl.tensor,
    padded_features: tl.tensor,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """As `Quantized.arrange`, in float32."""
    source = place if order is None else tl.load(order + place, place < padded_features, -1)
    inside = (source >= 0) & (source < in_features)
    values = tl.load(row + source, inside, 0.0)
    if input_scales is not None:
        values = rounded(values.to(tl.float32) * tl.load(input_scales + source, inside, 0.0), row)
    if ROTATED:
        matrix = rounded(hadamard(_ROTATION), row)  # every type holds ones exactly
        values = dot(values, matrix, tl.zeros([_RUNS, _ROTATION], tl.float32)) * _NORMALIZER
    return values.to(tl.float32)


@triton.jit
def _arrange(
    x: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    in_features: tl.tensor,
    padded_features: tl.tensor,
    ROTATED: tl.constexpr,
) -> None:
    """Arrange each row of x. Given `steps`, also round it to int8, and store its scale and its sum."""
    row = tl.program_id(0).to(tl.int64)
    inputs, outputs = x + row * in_features, out + row * padded_features
    tile = tl.arange(0, _RUNS)[:, None] * _ROTATION + tl.arange(0, _ROTATION)[None, :]
    if steps is None:
        for first in range(0, padded_features, _RUNS * _ROTATION):
            values = _arranged(
                inputs, order, input_scales, first + tile, in_features, padded_features, ROTATED
            )
            tl.store(outputs + first + tile, rounded(values, out), first + tile < padded_features)
    else:
        sizes = tl.full([_RUNS, _ROTATION], 1e-30, tl.float32)
        for first in range(0, padded_features, _RUNS * _ROTATION):
            values = _arranged(
                inputs, order, input_scales, first + tile, in_features, padded_features, ROTATED
            )
            sizes = tl.maximum(sizes, tl.where(values == values, tl.abs(values), float("inf")))
        largest, total = tl.max(sizes), tl.zeros([_RUNS, _ROTATION], tl.int32)
        for first in range(0, padded_features, _RUNS * _ROTATION):
            values = _arranged(
                inputs, order, input_scales, first + tile, in_features, padded_features, ROTATED
            )
            levels = (values * (127 / largest) + _TO_WHOLE - _TO_WHOLE).to(tl.int8)
            tl.store(outputs + first + tile, levels, first + tile < padded_features)
            total += levels.to(tl.int32)
        # An overflow must end as NaN, which fails the request.
        tl.store(steps + row, tl.where(largest < float("inf"), largest / 127, float("nan")))
        tl.store(sums + row, tl.sum(total))


@triton.jit
def _scales_and_zeros(words: tl.tensor, inside: tl.tensor) -> tl.tensor:
    word = tl.load(words, inside, 0)
    return (word & -256).to(tl.float32, bitcast=True), word & 255


@triton.jit
def int8_sums(
    levels: tl.tensor,
    steps: tl.tensor,
    level_sums: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    row: tl.tensor,  # [rows, 1], of which those that are `live` exist
    live: tl.tensor,
    column: tl.tensor,  # [1, columns], of which those `inside` exist
    inside: tl.tensor,
    padded_features: tl.tensor,
) -> tl.tensor:
    sums = tl.zeros([row.shape[0], column.shape[1]], tl.int32)
    for first in range(0, padded_features, _INT8_STEP):
        i = first + tl.arange(0, _INT8_STEP)
        block = tl.load(levels + row * padded_features + i[None, :], live & (i < padded_features)[None, :], 0)
        weights = tl.load(
            codes + column * padded_features + i[:, None], inside & (i < padded_features)[:, None], 0
        )
        sums = tl.dot(block, weights, sums, out_dtype=tl.int32)
    scales, zeros = _scales_and_zeros(words + column, inside)
    sums -= (zeros - 128) * tl.load(level_sums + row, live, 0)
    return sums.to(tl.float32) * scales * tl.load(steps + row, live, 0.0)


@triton.jit
def _mxfp4_values(codes: tl.tensor) -> tl.tensor:
    """A code's bits, moved into a float16, are its value over 2^14, also where that is subnormal."""
    bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def int4_sums(
    x: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,  # all columns
    HALF: tl.constexpr,  # of a group
) -> tl.tensor:
    step_bytes: tl.constexpr = 16 if HALF % 32 else 32
    sums = tl.zeros([row.shape[0], column.shape[1]], tl.float32)
    for step in range(groups * HALF // step_bytes):
        group = step // (HALF // step_bytes)
        at, i = group * width + column, step % (HALF // step_bytes) * step_bytes + tl.arange(0, step_bytes)
        if words.dtype.element_ty == tl.uint8:
            scales = (tl.load(words + at, inside, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            scales, zeros = _scales_and_zeros(words + at, inside)
        pairs = tl.load(codes + at.to(tl.int64) * HALF + i[:, None], inside, 0).to(tl.int32)
        for half in tl.static_range(2):
            if words.dtype.element_ty == tl.uint8:
                values = _mxfp4_values(pairs >> 4 * half)
            else:
                values = ((pairs >> 4 * half & 15) - zeros).to(tl.float32)
            block = tl.load(x + ((row * groups + group) * 2 + half) * HALF + i[None, :], live, 0.0)
            sums = dot(block, rounded(values * scales, x), sums)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _multiply_int8(
    levels: tl.tensor,
    steps: tl.tensor,
    level_sums: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    padded_features: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live, inside = row < rows, column < width
    sums = int8_sums(levels, steps, level_sums, codes, words, row, live, column, inside, padded_features)
    tl.store(y + row * width + column, rounded(sums, y), live & inside)


@triton.jit(do_not_specialize=["rows", "groups"])
def _multiply_int4(
    x: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    HALF: tl.constexpr,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live, inside = row < rows, column < width
    sums = int4_sums(x, codes, words, row, live, column, inside, groups, width, HALF)
    tl.store(y + row * width + column, rounded(sums, y), live & inside)


def arranged(x: Tensor, weight: PackedCodes) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A contiguous x as the weight reads it. At 8 bits, also each row's scale and the sum of its levels."""
    (rows, in_features), padded_features = x.shape, weight.padded_features
    if weight.bits == 8:
        out = x.new_empty(rows, padded_features, dtype=torch.int8)
        steps, sums = x.new_empty(rows, dtype=torch.float32), x.new_empty(rows, dtype=torch.int32)
    elif (
        weight.rotated
        or weight.order is not None
        or weight.input_scales is not None
        or padded_features != in_features
    ):
        out, steps, sums = x.new_empty(rows, padded_features), None, None
    else:
        return x, None, None
    _arrange[(rows,)](
        x, weight.order, weight.input_scales, out, steps, sums, in_features, padded_features, weight.rotated
    )
    return out, steps, sums


def product(x: Tensor, weight: PackedCodes) -> Tensor:
    """`x @ weight.T` for a contiguous x, in x's type."""
    rows, (groups, width) = len(x), weight.words.shape
    y, inputs = x.new_empty(rows, width), arranged(x, weight)
    narrow = rows <= _FEW_ROWS or (weight.bits == 4 and x.dtype == torch.float32)
    *tile, warps = _NARROW_TILE if narrow else _WIDE_TILES[weight.bits]
    grid, stored = (triton.cdiv(rows, tile[0]), triton.cdiv(width, tile[1])), (weight.codes, weight.words)
    if weight.bits == 8:
        _multiply_int8[grid](*inputs, *stored, y, rows, weight.padded_features, width, *tile, num_warps=warps)
    else:
        _multiply_int4[grid](
            inputs[0], *stored, y, rows, groups, weight.half_group, width, *tile, num_warps=warps
        )
    return y
