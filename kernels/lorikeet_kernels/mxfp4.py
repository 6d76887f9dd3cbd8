"""MXFP4, the 4-bit float format of gpt-oss's experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32  # inputs that share a scale
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; codes 8 to 15 are their negatives


@dataclass(frozen=True)
class Mxfp4:
    """A weight in MXFP4. Back ends keep it at 4 bits, and multiply as they would by `floats()`."""

    codes: Tensor  # uint8 [out_features, in_features / 2]; the low nibble comes first
    scales: Tensor  # uint8 [out_features, in_features / 32]; a block is multiplied by 2^(scale - 127)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor | slice) -> "Mxfp4":
        return Mxfp4(self.codes[rows], self.scales[rows])

    def to(self, device: torch.device | str) -> "Mxfp4":
        return Mxfp4(self.codes.to(device), self.scales.to(device))

    def floats(self) -> Tensor:
        values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=self.codes.device)
        codes = torch.stack([self.codes & 15, self.codes >> 4], dim=2).view(*self.scales.shape, BLOCK)
        # A scale is a float32's exponent. So 0 stands for zero here, and not for 2^-127.
        return (values[codes.int()] * (self.scales.int() << 23).view(torch.float32)[..., None]).flatten(1)
