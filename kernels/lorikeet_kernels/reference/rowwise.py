"""The functions that treat each row on its own."""

import torch
from torch import Tensor

from lorikeet_kernels.interface import Activation, Chunk, Norm, Rotary


def positions_of(chunk: Chunk) -> Tensor:
    return torch.arange(chunk.position, chunk.position + len(chunk.tokens))


def angles_of(rotary: Rotary, positions: Tensor, rotary_lengths: Tensor) -> Tensor:
    frequencies = rotary.frequencies
    if len(frequencies) > 1:
        rows = torch.maximum(positions + 1, rotary_lengths) - rotary.switch
        frequencies = frequencies.index_select(0, rows.clamp(0, len(frequencies) - 1))
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.magnitude


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "cap":
        return activation.limit * torch.tanh(x / activation.limit)
    if activation.kind == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    if activation.kind == "sigmoid":
        return torch.sigmoid(x)
    return torch.nn.functional.silu(x) if activation.kind == "silu" else x


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        x = x - x.mean(dim=1, keepdim=True)
    mean = x.square().mean(dim=1, keepdim=True)
    # An overflow must end as NaN, which fails the request, and not as a row of zeros.
    scale = torch.rsqrt(mean + norm.epsilon).where(mean.isfinite(), torch.nan)
    return x * scale * norm.weight + (0 if norm.bias is None else norm.bias)
