"""The fused ops between the matmuls: residual with norm, and the activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.adapters import GAIN_FIELD, PART_FIELDS, SHIFT_FIELD, SITE_FIELDS
from lorikeet_kernels.gpu.kernels.numerics import capped, rounded
from lorikeet_kernels.gpu.segments import OWNER_FIELDS
from lorikeet_kernels.interface import Activation, ClampedSwiglu, Norm

_ELEMENTS = 2048  # for each program: two 16-byte accesses for each of 128 threads
_NARROWEST_NORM = 128  # a usual head; narrower rows are too rare to deserve kernels of their own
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


@triton.jit(do_not_specialize=["count", "site", "runs"])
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
    width: tl.tensor,
    runs: tl.tensor,  # of `width` columns in a row, each with a norm of its own
    stride: tl.tensor,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run = (tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    row, column = (run // runs).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    at, inside = row * stride + run % runs * width + column, (run < count) & (column < width)
    owner, line = owners + row * _OWNER_FIELDS, site.to(tl.int64) * _SITE_FIELDS + _PART_FIELDS
    address = tl.where(site < tl.load(owner + 1, run < count, 0), tl.load(owner, run < count, 0), 0)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if pending is not None:
        x += tl.load(pending + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / width, 0.0)
    mean = tl.sum(x * x, 1)[:, None] / width
    # An overflow must end as NaN, which fails the request, and not as a row of zeros.
    scale = tl.where(mean < float("inf"), 1 / tl.sqrt_rn(mean + epsilon), float("nan"))
    gains = tl.broadcast_to(tl.load(weight + column, column < width, 0.0), TOGETHER, BLOCK)
    adapted = tl.max(address) != 0
    if adapted:
        gains = _own(gains, address, line + _GAIN_FIELD, column, inside)
    x = x * scale * gains
    if bias is not None:
        shifts = tl.broadcast_to(tl.load(bias + column, column < width, 0.0), TOGETHER, BLOCK)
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
    count, block = x.numel() // width, max(triton.next_power_of_2(width), _NARROWEST_NORM)
    together = max(1, _ELEMENTS // block)
    _add_norm[(triton.cdiv(count, together),)](
        *(x, pending, norm.weight, norm.bias, out, owners, norm.site, count, norm.epsilon),
        *(width, x.shape[1] // width, x.stride(0), together, block),
        num_warps=4 + 4 * (block > 2048),
    )


@triton.jit
def _activate(
    gates: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,  # columns that share a gate; Triton makes a constant of the usual 1
    gate_stride: tl.tensor,
    factor_stride: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    x = tl.load(gates + row * gate_stride + column // group, inside, 0.0).to(tl.float32)
    if KIND == "cap":
        x = capped(x, limit)
    elif KIND == "gelu":
        x = x / (1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x)))  # the factor is sqrt(8 / pi)
    elif KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "clamped":
        x = tl.where(x > limit, limit, x)  # NaN passes these comparisons unchanged
        x = x / (1 + tl.exp(-alpha * x))
    if factors is not None:
        factor = tl.load(factors + row * factor_stride + column, inside, 0.0).to(tl.float32)
        if KIND == "clamped":
            factor = 1 + tl.where(factor > limit, limit, tl.where(factor < -limit, -limit, factor))
        x *= factor
    tl.store(out + row * width + column, rounded(x, out), inside)


def activate(gates: Tensor, activation: Activation | ClampedSwiglu, factors: Tensor | None = None) -> Tensor:
    """`activation(gates) * factors`, in contiguous rows. With factors, a gate may serve several columns."""
    like = gates if factors is None else factors
    out, width = like.new_empty(like.shape), like.shape[1]
    kind, alpha = (
        (activation.kind, 1) if isinstance(activation, Activation) else ("clamped", activation.alpha)
    )
    _activate[(len(out), triton.cdiv(width, _ELEMENTS))](
        *(gates, factors, out, width, width // gates.shape[1], gates.stride(0), like.stride(0)),
        *(float(activation.limit), float(alpha), kind, _ELEMENTS),
    )
    return out
