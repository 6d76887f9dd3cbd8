"""The rotary embedding, fused with the write to a KV cache of floats or of 8 bits (kv_cache.py)."""

import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.kernels.numerics import dot, hadamard, rounded
from lorikeet_kernels.kv_cache import KvCache, key_rotation

_FLOAT_HEADS = 16  # for each program
_QUANTIZED_ELEMENTS = 1024  # likewise: 16 rows of the widest Hadamard matrix, the fewest that `dot` takes


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Dimension i turns with i + PAIRS, and those past 2 * PAIRS stay. The pointers are [heads, 1]."""
    if PAIRS > 0:
        i = tl.arange(0, DIMS // 2)[None, :]
        turning = live & (i < PAIRS)
        cos, sin = tl.load(angles + i, turning, 0.0), tl.load(angles + PAIRS + i, turning, 0.0)
        first = tl.load(source + i, turning, 0.0).to(tl.float32)
        second = tl.load(source + PAIRS + i, turning, 0.0).to(tl.float32)
        tl.store(target + i, rounded(first * cos - second * sin, target), turning)
        tl.store(target + PAIRS + i, rounded(second * cos + first * sin, target), turning)
    if 2 * PAIRS < SIZE:
        rest = 2 * PAIRS + tl.arange(0, DIMS)[None, :]
        staying = live & (rest < SIZE)
        tl.store(target + rest, rounded(tl.load(source + rest, staying, 0.0).to(tl.float32), target), staying)


@triton.jit
def _rotated(
    source: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    dim: tl.tensor,
    PAIRS: tl.constexpr,
    MIXED: tl.constexpr,
) -> tl.tensor:
    """Heads after RoPE and the Hadamard rotation, in float32. The pointers are [heads, 1]."""
    x = tl.load(source + dim, live, 0.0).to(tl.float32)
    if PAIRS > 0:
        turning, first = live & (dim < 2 * PAIRS), dim < PAIRS
        other = tl.load(source + tl.where(first, dim + PAIRS, dim - PAIRS), turning, 0.0).to(tl.float32)
        cos = tl.load(angles + dim % PAIRS, turning, 1.0)
        sin = tl.load(angles + PAIRS + dim % PAIRS, turning, 0.0)
        x = x * cos + tl.where(first, -other, other) * sin
    if MIXED > 1:
        x = tl.reshape(
            dot(tl.reshape(x, x.numel // MIXED, MIXED), hadamard(MIXED) * MIXED**-0.5, None), x.shape
        )
    return x


@triton.jit
def _store_codes(
    x: tl.tensor, codes: tl.tensor, inside: tl.tensor, scales: tl.tensor, live: tl.tensor
) -> None:
    largest = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
    tl.store(codes, tl.floor(x * (127 / largest) + 0.5).to(tl.int8), inside)
    # A maximum skips NaN, which must reach the scale to fail the request.
    tl.store(scales, largest / 127 + tl.sum(x * 0.0, 1)[:, None], live)


@triton.jit(do_not_specialize=["rows", "kv_rows", "heads", "kv_heads"])
def _rotate_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,  # None for a cache of floats
    value_scales: tl.tensor,
    rows: tl.tensor,
    kv_rows: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    MIXED: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index, dim = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None], tl.arange(0, DIMS)[None, :]
    row, head = (index // heads).to(tl.int64), index % heads
    source, target = q + row * q_stride + head * SIZE, out + (row * heads + head) * SIZE
    if key_scales is None:
        _move_heads(source, target, row < rows, angles + row * 2 * PAIRS, PAIRS, SIZE, DIMS)
    else:
        inside = (row < rows) & (dim < SIZE)
        x = _rotated(source, inside, angles + row * 2 * PAIRS, dim, PAIRS, MIXED)
        tl.store(target + dim, rounded(x, out), inside)

    row, head = (index // kv_heads).to(tl.int64), index % kv_heads
    slot = tl.load(slots + row, row < kv_rows, -1)
    k, v = k + row * k_stride + head * SIZE, v + row * v_stride + head * SIZE
    vector, own_angles = slot * kv_heads + head, angles + row * 2 * PAIRS
    if key_scales is None:
        _move_heads(k, keys + vector * SIZE, slot >= 0, own_angles, PAIRS, SIZE, DIMS)
        _move_heads(v, values + vector * SIZE, slot >= 0, angles, 0, SIZE, DIMS)
    elif tl.program_id(0) * VECTORS < kv_rows * kv_heads:
        inside = (slot >= 0) & (dim < SIZE)
        x = _rotated(k, inside, own_angles, dim, PAIRS, MIXED)
        _store_codes(x, keys + vector * SIZE + dim, inside, key_scales + vector, slot >= 0)
        x = tl.load(v + dim, inside, 0.0).to(tl.float32)
        _store_codes(x, values + vector * SIZE + dim, inside, value_scales + vector, slot >= 0)


def rotate_and_cache(
    q: Tensor,
    kv: tuple[Tensor, Tensor] | None,
    angles: Tensor | None,
    slots: Tensor,
    cache: KvCache,
    layer: int,
) -> Tensor:
    """Write the rotated k, and v, if given, to each row's slot unless it is -1. Return the rotated q.

    The result is [rows, heads, size].
    """
    _, _, kv_heads, size = cache.heads[layer].shape
    rows, heads, dims = len(q), q.shape[1] // size, triton.next_power_of_2(size)
    out = q.new_empty(rows, heads, size, dtype=cache.dtype)
    pairs, angles = (0, q) if angles is None else (angles.shape[1] // 2, angles)  # q is only a placeholder
    k, v = kv or (q, q)
    scales = (None, None) if cache.scales is None else cache.scales[layer]
    vectors = _FLOAT_HEADS if cache.scales is None else max(1, _QUANTIZED_ELEMENTS // dims)
    _rotate_and_cache[(triton.cdiv(rows * heads, vectors),)](
        *(q, k, v, angles, slots, out, *cache.heads[layer], *scales, rows, rows if kv else 0),
        *(q.stride(0), k.stride(0), v.stride(0), heads, kv_heads),
        PAIRS=pairs,
        SIZE=size,
        DIMS=dims,
        MIXED=key_rotation(size),
        VECTORS=vectors,
    )
    return out
