"""The fused ops between the matmuls: residual with norm, rotary with the KV write, and the activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.adapters import GAIN_FIELD, PART_FIELDS, SHIFT_FIELD, SITE_FIELDS
from lorikeet_kernels.gpu.kernels.numerics import capped, rounded
from lorikeet_kernels.gpu.segments import OWNER_FIELDS
from lorikeet_kernels.interface import Activation, Norm

_ELEMENTS = 2048  # for each program: two 16-byte accesses for each of 128 threads
_HEAD_VECTORS = 16
_SITE_FIELDS, _PART_FIELDS, _GAIN_FIELD, _SHIFT_FIELD, _OWNER_FIELDS = map(
    tl.constexpr, (SITE_FIELDS, PART_FIELDS, GAIN_FIELD, SHIFT_FIELD, OWNER_FIELDS)
)


@triton.jit
def _own(
    shared: tl.tensor, address: tl.tensor, field: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Each row's norm vector: its adapter's, if that field of its table has an offset, or else `shared`."""
    offset = tl.load(address.to(tl.pointer_type(tl.int64)) + field, address != 0, 0)
    own = tl.load((address + offset).to(tl.pointer_type(tl.float32)) + column, inside & (offset != 0), 0.0)
    return tl.where(offset != 0, own, shared)


@triton.jit(do_not_specialize=["count", "site"])
def _add_norm(
    residual: tl.tensor,
    pending: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    site: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,  # of WIDTH columns in a row, each with a norm of its own
    STRIDE: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run = (tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = run // RUNS * STRIDE + run % RUNS * WIDTH + column, (run < count) & (column < WIDTH)
    owner, line = owners + run // RUNS * _OWNER_FIELDS, site.to(tl.int64) * _SITE_FIELDS + _PART_FIELDS
    address = tl.where(site < tl.load(owner + 1, run < count, 0), tl.load(owner, run < count, 0), 0)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if pending is not None:
        x += tl.load(pending + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    mean = tl.sum(x * x, 1)[:, None] / WIDTH
    # An overflow must end as NaN, which fails the request, and not as a row of zeros.
    scale = tl.where(mean < float("inf"), 1 / tl.sqrt_rn(mean + epsilon), float("nan"))
    gains = tl.broadcast_to(tl.load(weight + column, column < WIDTH, 0.0), TOGETHER, BLOCK)
    adapted = tl.max(address) != 0
    if adapted:
        gains = _own(gains, address, line + _GAIN_FIELD, column, inside)
    x = x * scale * gains
    if bias is not None:
        shifts = tl.broadcast_to(tl.load(bias + column, column < WIDTH, 0.0), TOGETHER, BLOCK)
        if adapted:
            shifts = _own(shifts, address, line + _SHIFT_FIELD, column, inside)
        x += shifts
    tl.store(out + at, rounded(x, out), inside)


def add_norm(
    residual: Tensor, pending: Tensor | None, norm: Norm, owners: Tensor, dtype: torch.dtype
) -> Tensor:
    """Add `pending` to the float32 residual in place, and return its norm. Both are contiguous."""
    out = torch.empty_like(residual, dtype=dtype)
    _launch_norm(residual, pending, norm, owners, out)
    return out


def normalize(x: Tensor, norm: Norm, owners: Tensor) -> None:
    """Normalize each group of the norm's width in a row, in place."""
    _launch_norm(x, None, norm, owners, x)


def _launch_norm(x: Tensor, pending: Tensor | None, norm: Norm, owners: Tensor, out: Tensor) -> None:
    width = len(norm.weight)
    count, block = x.numel() // width, triton.next_power_of_2(width)
    together = max(1, _ELEMENTS // block)
    _add_norm[(triton.cdiv(count, together),)](
        *(x, pending, norm.weight, norm.bias, out, owners, norm.site, count, norm.epsilon),
        *(width, x.shape[1] // width, x.stride(0), together, block),
        num_warps=4 + 4 * (block > 2048),
    )


@triton.jit(do_not_specialize=["count"])
def _activate(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    first, inside = parts + at + row * ((PARTS - 1) * WIDTH), row < count
    x = tl.load(first, inside, 0.0).to(tl.float32)
    if KIND == "cap":
        x = capped(x, limit)
    elif KIND == "gelu":
        x = x / (1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x)))  # the factor is sqrt(8 / pi)
    else:
        x = x / (1 + tl.exp(-x))
    if PARTS == 2:
        x *= tl.load(first + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + at, rounded(x, out), inside)


def activate(parts: Tensor, activation: Activation, count: int) -> Tensor:
    """The first part's activation, times any second part. The rows are contiguous and hold `count` parts."""
    out = parts.new_empty(len(parts), parts.shape[1] // count)
    _activate[(triton.cdiv(out.numel(), _ELEMENTS),)](
        parts, out, len(out), float(activation.limit), activation.kind, count, out.shape[1], _ELEMENTS
    )
    return out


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


@triton.jit(do_not_specialize=["rows"])
def _rotate_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row = index // HEADS
    source = q + row * Q_STRIDE + index % HEADS * SIZE
    _move_heads(source, out + index * SIZE, row < rows, angles + row * 2 * PAIRS, PAIRS, SIZE, DIMS)

    row, head = index // KV_HEADS, index % KV_HEADS
    slot = tl.load(slots + row, row < rows, -1)
    read, written = row * KV_STRIDE + head * SIZE, (slot * KV_HEADS + head) * SIZE
    _move_heads(k + read, keys + written, slot >= 0, angles + row * 2 * PAIRS, PAIRS, SIZE, DIMS)
    _move_heads(v + read, values + written, slot >= 0, angles, 0, SIZE, DIMS)


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Write the rotated k, and v, to each row's slot unless it is -1. Return the rotated q.

    `keys` and `values` are [slots, KV heads, size], and the result is [rows, heads, size].
    """
    _, kv_heads, size = keys.shape
    rows, heads = len(q), q.shape[1] // size
    out = keys.new_empty(rows, heads, size)
    pairs, angles = (0, q) if angles is None else (angles.shape[1] // 2, angles)  # q is only a placeholder
    _rotate_and_cache[(triton.cdiv(rows * heads, _HEAD_VECTORS),)](
        *(q, k, v, angles, slots, out, keys, values, rows),
        Q_STRIDE=q.stride(0),
        KV_STRIDE=k.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAIRS=pairs,
        SIZE=size,
        DIMS=triton.next_power_of_2(size),
        VECTORS=_HEAD_VECTORS,
    )
    return out
