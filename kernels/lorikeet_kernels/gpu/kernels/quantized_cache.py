"""Rotary and the KV write for a cache of 8 bits, which kv_cache.py defines."""

import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.kernels.numerics import dot, rounded
from lorikeet_kernels.kv_cache import KvCache, key_rotation

_ELEMENTS = 1024  # for each program: 16 rows of the widest Hadamard matrix, the fewest that `dot` takes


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
        # Sylvester's matrix is negative where its two indices share an odd number of bits.
        shared = tl.arange(0, MIXED)[:, None] & tl.arange(0, MIXED)[None, :]
        shared ^= shared >> 4
        shared ^= shared >> 2
        hadamard = tl.where((shared ^ shared >> 1) & 1 == 1, -(MIXED**-0.5), MIXED**-0.5)
        x = tl.reshape(dot(tl.reshape(x, x.numel // MIXED, MIXED), hadamard, None), x.shape)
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
def _rotate_and_quantize(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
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
    inside = (row < rows) & (dim < SIZE)
    x = _rotated(q + row * q_stride + head * SIZE, inside, angles + row * 2 * PAIRS, dim, PAIRS, MIXED)
    tl.store(out + (row * heads + head) * SIZE + dim, rounded(x, out), inside)

    if tl.program_id(0) * VECTORS < kv_rows * kv_heads:
        row, head = (index // kv_heads).to(tl.int64), index % kv_heads
        slot = tl.load(slots + row, row < kv_rows, -1)
        vector, inside = slot * kv_heads + head, (slot >= 0) & (dim < SIZE)
        x = _rotated(k + row * k_stride + head * SIZE, inside, angles + row * 2 * PAIRS, dim, PAIRS, MIXED)
        _store_codes(x, keys + vector * SIZE + dim, inside, key_scales + vector, slot >= 0)
        x = tl.load(v + row * v_stride + head * SIZE + dim, inside, 0.0).to(tl.float32)
        _store_codes(x, values + vector * SIZE + dim, inside, value_scales + vector, slot >= 0)


def rotate_and_quantize(
    q: Tensor,
    kv: tuple[Tensor, Tensor] | None,
    angles: Tensor | None,
    slots: Tensor,
    cache: KvCache,
    layer: int,
) -> Tensor:
    """Like rotate_and_cache, for one layer of a cache that has scales."""
    assert cache.scales is not None
    codes, scales = cache.heads[layer], cache.scales[layer]
    _, _, kv_heads, size = codes.shape
    rows, heads, dims = len(q), q.shape[1] // size, triton.next_power_of_2(size)
    out = q.new_empty(rows, heads, size, dtype=cache.dtype)
    pairs, angles = (0, q) if angles is None else (angles.shape[1] // 2, angles)  # q is only a placeholder
    k, v = kv or (q, q)
    vectors = max(1, _ELEMENTS // dims)
    _rotate_and_quantize[(triton.cdiv(rows * heads, vectors),)](
        *(q, k, v, angles, slots, out, *codes, *scales, rows, rows if kv else 0),
        *(q.stride(0), k.stride(0), v.stride(0), heads, kv_heads),
        PAIRS=pairs,
        SIZE=size,
        DIMS=dims,
        MIXED=key_rotation(size),
        VECTORS=vectors,
    )
    return out
