"""Arithmetic that the kernels share. Only `dot` and `rounded` use a 16-bit type.

Triton's interpreter gets both wrong for bfloat16, so there they take a detour with the same result.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")  # float32 would otherwise be cut to tf32


@triton.jit
def rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """float32 values in the type that the pointer `like` points to."""
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(like.dtype.element_ty)
    return result


@triton.jit
def hadamard(SIZE: tl.constexpr) -> tl.tensor:
    """Sylvester's matrix, up to 256 wide. It is -1 where its indices share an odd number of bits, else 1."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    shared ^= shared >> 4
    shared ^= shared >> 2
    shared ^= shared >> 1
    return tl.where(shared & 1 == 0, 1.0, -1.0)


@triton.jit
def capped(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`limit * tanh(x / limit)`, in float32."""
    return 2 * limit / (1 + tl.exp(-2 / limit * x)) - limit
