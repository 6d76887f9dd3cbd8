"""The form in which back ends take quantised weights, and round-to-nearest quantisation into it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

Bits = Literal[4, 8]

ROTATION = 64  # inputs that one Hadamard matrix mixes
BLOCK = 32  # a group's size is a multiple of this
GROUP = 64  # the group size of --quantize int4, which makes 4.5 bits a weight

_PIECE = 1 << 17  # weights that are quantised at once, so that they stay in the processor's cache
_GPU_PIECE = 1 << 24  # on a GPU, launches cost more than memory does
_SCALE_BITS = -256  # the lowest byte of a float32 scale is left free for the zero point
# Clipping a group's extremes a little gives all its other weights finer steps.
_INT4_RANGE = 0.94


@dataclass(frozen=True)
class Quantized:
    """A quantised weight, `scales * (codes - zeros)`. Its inputs are permuted by `order`, then rotated.

    The parts of one projection must agree in everything but their codes, scales and zeros.
    """

    bits: Bits
    in_features: int
    codes: Tensor  # uint8 [out_features, padded_features]; codes in the padding are multiplied by 0
    scales: Tensor  # float32 [out_features, groups], with a lowest byte of 0; one group at 8 bits
    zeros: Tensor  # uint8 [out_features, groups]
    rotated: bool = False
    order: Tensor | None = None  # int32 [padded_features]: the input feature at each index, or -1

    @property
    def padded_features(self) -> int:
        return self.codes.shape[1]

    def same_input_layout(self, other: "Quantized") -> bool:
        def form(weight: Quantized) -> object:
            return (
                weight.bits,
                weight.in_features,
                weight.padded_features,
                weight.scales.shape[1],
                weight.rotated,
            )

        mine, theirs = self.order, other.order
        same_order = mine is theirs or (mine is not None and theirs is not None and torch.equal(mine, theirs))
        return same_order and form(self) == form(other)

    def arrange(self, x: Tensor) -> Tensor:
        """Permute, pad and rotate inputs, from [rows, in_features] to [rows, padded_features]."""
        x = (
            pad(x, (0, self.padded_features - self.in_features))
            if self.order is None
            else pad(x, (0, 1))[:, self.order]
        )
        return rotate(x) if self.rotated else x

    def floats(self) -> Tensor:
        """The dequantised weight, [out_features, padded_features]."""
        groups = self.codes.reshape(*self.scales.shape, -1).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)

    def product(self, x: Tensor) -> Tensor:
        """The matmul as the CPU kernels do it: x is rounded to 8 bits, by row or, at 4 bits, by block."""
        runs = torch.unflatten(self.arrange(x), 1, (-1, self.padded_features if self.bits == 8 else BLOCK))
        largest = runs.abs().amax(2, keepdim=True).clamp(min=1e-30)
        rounded = (runs * (127 / largest)).round() * (largest / 127)
        return rounded.flatten(1) @ self.floats().T


def bytes_per_weight(bits: Bits, group: int = GROUP) -> float:
    return 1 if bits == 8 else 0.5 + 4 / group


def rotate(x: Tensor) -> Tensor:
    """A Hadamard rotation, which spreads outliers. Rotating weights and inputs alike keeps their product."""
    return (x.reshape(-1, ROTATION) @ _hadamard().to(x)).view(x.shape)


def quantize_parts(weights: Sequence[Tensor], bits: Bits) -> list[Quantized]:
    """Quantise the parts of one projection. At 4 bits, inputs with weights of similar size share a group.

    On SmolLM2 and GPT-2 that lowers the KL divergence by 13 to 30%. A search among six scales gained 2%.
    """
    order = None
    if bits == 4:
        sizes = torch.stack([_sizes(rows) for weight in weights for rows in _pieces(weight)]).sum(0)
        order = pad(sizes.argsort(stable=True).int(), (0, -len(sizes) % ROTATION), value=-1)
    return [quantize(weight, bits, order) for weight in weights]


def quantize(weight: Tensor, bits: Bits, order: Tensor | None = None) -> Quantized:
    """Rotate and round to the nearest code, with no calibration data. Padding in `order` must come last."""
    in_features = weight.shape[1]
    encode: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] = _int8 if bits == 8 else _int4
    sources = None if order is None else order[:in_features].long()

    def arranged(rows: Tensor) -> Tensor:
        rows = rows.float() if sources is None else rows.float().gather(1, sources.expand_as(rows))
        return rotate(pad(rows, (0, -in_features % ROTATION)))

    pieces = [encode(arranged(rows)) for rows in _pieces(weight)]
    codes, scales, zeros = (torch.cat(each) for each in zip(*pieces, strict=True))
    return Quantized(bits, in_features, codes, scales, zeros, rotated=True, order=order)


def storable(scales: Tensor) -> Tensor:
    """Clear each scale's lowest byte. Exact for float16 and bfloat16, and within 2^-15 for float32."""
    return (scales.float().contiguous().view(torch.int32) & _SCALE_BITS).view(torch.float32)


def _pieces(weight: Tensor) -> Sequence[Tensor]:
    return torch.split(weight, max(1, (_PIECE if weight.is_cpu else _GPU_PIECE) // weight.shape[1]))


def _sizes(rows: Tensor) -> Tensor:
    """Each input's share of a row's sum of squares, added up over the rows."""
    squares = rows.float().square()
    return squares.sum(1).clamp(min=1e-30).reciprocal() @ squares


def _int8(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = storable(rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127)
    codes = rows.div_(scales).round_().add_(128).to(torch.uint8)
    return codes, scales, torch.full_like(scales, 128, dtype=torch.uint8)


def _int4(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = rows.view(len(rows), -1, GROUP)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    steps = ((high - low) * (_INT4_RANGE / 15)).clamp(min=1e-30)
    zeros = (7.5 - (low + high) / 2 / steps).round().clamp(0, 15)
    levels = (groups / steps).round_().add_(zeros).clamp_(0, 15).sub_(zeros)
    # The scale that fits these levels best, by least squares.
    scales = torch.linalg.vecdot(levels, groups) / torch.linalg.vecdot(levels, levels).clamp(min=1)
    return levels.add_(zeros).flatten(1).to(torch.uint8), storable(scales), zeros[..., 0].to(torch.uint8)


@cache
def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(ROTATION)
