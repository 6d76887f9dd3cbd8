"""The form in which back ends take quantised weights, and round-to-nearest quantisation into it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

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
_IMPORTANCE_FLOOR = 0.02  # of the median; an input that the samples left at 0 may be used by other text
_MOST_OCTAVES = 6  # an input scale is within this many factors of 2 of the median


@dataclass(frozen=True)
class Quantized:
    """A quantised weight, `scales * (codes - zeros)`. Its inputs are scaled, permuted, then rotated.

    The parts of one projection must agree in everything but their codes, scales and zeros.
    """

    bits: Bits
    in_features: int
    codes: Tensor  # uint8 [out_features, padded_features]; codes in the padding are multiplied by 0
    scales: Tensor  # float32 [out_features, groups], with a lowest byte of 0; one group at 8 bits
    zeros: Tensor  # uint8 [out_features, groups]
    rotated: bool = False
    order: Tensor | None = None  # int32 [padded_features]: the input feature at each index, or -1
    input_scales: Tensor | None = None  # float32 [in_features]: multiplies the inputs

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def to(self, device: torch.device | str) -> "Quantized":
        moved: dict[str, Any] = {
            name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return replace(self, **moved)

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

        def same(mine: Tensor | None, theirs: Tensor | None) -> bool:
            return mine is theirs or (mine is not None and theirs is not None and torch.equal(mine, theirs))

        same_vectors = same(self.order, other.order) and same(self.input_scales, other.input_scales)
        return same_vectors and form(self) == form(other)

    def arrange(self, x: Tensor) -> Tensor:
        """Scale, permute, pad and rotate inputs, from [rows, in_features] to [rows, padded_features]."""
        x = x if self.input_scales is None else x * self.input_scales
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
        group = self.padded_features // self.scales.shape[1]
        block = ROTATION if self.rotated and group % ROTATION == 0 else BLOCK
        runs = torch.unflatten(self.arrange(x), 1, (-1, self.padded_features if self.bits == 8 else block))
        largest = runs.abs().amax(2, keepdim=True).clamp(min=1e-30)
        rounded = (runs * (127 / largest)).round() * (largest / 127)
        return rounded.flatten(1) @ self.floats().T


def bytes_per_weight(bits: Bits, group: int = GROUP) -> float:
    return 1 if bits == 8 else 0.5 + 4 / group


def rotate(x: Tensor, size: int = ROTATION) -> Tensor:
    """A Hadamard rotation, which spreads outliers. Rotating weights and inputs alike keeps their product."""
    return (x.reshape(-1, size) @ _hadamard(size).to(x)).view(x.shape)


def importance_of(x: Tensor) -> Tensor:
    """The mean square of each input, over sample rows [rows, in_features].

    A sequence's first token has activations hundreds of times the others'. Dividing each row's squares by its
    norm lets that token count without hiding the rest.
    """
    squares = x.square()
    means = (squares / squares.sum(1, keepdim=True).sqrt().clamp(min=1e-30)).mean(0)
    return means + _IMPORTANCE_FLOOR * means.median()


def quantize_parts(
    weights: Sequence[Tensor], bits: Bits, importance: Tensor | None = None
) -> list[Quantized]:
    """Quantise the parts of one projection. At 4 bits each input is scaled, as in AWQ.

    The rotation spreads a group's rounding error evenly, so the outputs' error is the group's sum of squared
    weights times its sum of squared inputs. That product is least if each input is as large as its weights.
    """
    input_scales = None
    if bits == 4:
        sizes = torch.stack([_sizes(rows) for weight in weights for rows in _pieces(weight)]).sum(0)
        octaves = (sizes if importance is None else sizes / importance).log2().nan_to_num() / 4
        octaves = (octaves - octaves.median()).clamp(-_MOST_OCTAVES, _MOST_OCTAVES)
        # On this coarse grid, the last bits of the importance almost never change a scale.
        input_scales = 2 ** ((4 * octaves).round() / 4)
    return [quantize(weight, bits, input_scales) for weight in weights]


def quantize(weight: Tensor, bits: Bits, input_scales: Tensor | None = None) -> Quantized:
    """Scale, rotate and round to the nearest code."""
    in_features = weight.shape[1]
    encode: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] = _int8 if bits == 8 else _int4

    def arranged(rows: Tensor) -> Tensor:
        rows = rows.float() if input_scales is None else rows / input_scales
        return rotate(pad(rows, (0, -in_features % ROTATION)) if in_features % ROTATION else rows)

    pieces = [encode(arranged(rows)) for rows in _pieces(weight)]
    codes, scales, zeros = (torch.cat(each) for each in zip(*pieces, strict=True))
    return Quantized(bits, in_features, codes, scales, zeros, rotated=True, input_scales=input_scales)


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
def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
