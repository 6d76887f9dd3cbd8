"""Converts a checkpoint's weights to the type that they are served in."""

import torch
from torch import Tensor


def as_type(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `weight.to(dtype)`, but may overwrite `weight`. torch is slow from float16 to bfloat16."""
    if (weight.dtype, dtype) != (torch.float16, torch.bfloat16) or not weight.is_cpu:
        return weight.to(dtype)
    try:
        from lorikeet_kernels._native import float16_to_bfloat16
    except ImportError:  # the gpu back end runs without the C++
        return weight.to(dtype)
    bits = weight.contiguous().view(torch.int16)
    float16_to_bfloat16(bits.numpy())
    return bits.view(torch.bfloat16)
