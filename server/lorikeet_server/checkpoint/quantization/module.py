"""Access to the tensors of one quantised module, for the readers of all formats."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from lorikeet_server.checkpoint.quantization.config import REMEDY, QuantizationConfig
from lorikeet_server.checkpoint.weight_files import ALL, WeightsFile
from lorikeet_server.errors import RefusalError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class StoredWeight(Protocol):
    def floats(self, outputs: range, inputs: range) -> Tensor:
        """A window of the weight, dequantised."""


@dataclass(frozen=True)
class StoredModule:
    files: Mapping[str, WeightsFile]
    config: QuantizationConfig
    name: str
    out_features: int
    in_features: int
    used: set[str] = field(default_factory=set)  # the checkpoint refuses tensors that no reader has checked

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.files

    def describe(self, key: str) -> Tensor:
        if not self.has(key):
            raise self.refusal(key, "is missing")
        return self.files[f"{self.name}.{key}"].describe(f"{self.name}.{key}")

    def check(self, key: str, types: Collection[torch.dtype], *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """Require one of `types` and, if any are given, of `shapes`. Returns the tensor's shape."""
        found = self.describe(key)
        if found.dtype not in types:
            raise self.refusal(key, f"has the type {str(found.dtype).removeprefix('torch.')}")
        if shapes and found.shape not in shapes:
            raise self.refusal(key, f"has the shape {list(found.shape)} instead of {list(shapes[0])}")
        self.used.add(f"{self.name}.{key}")
        return tuple(found.shape)

    def read(self, key: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self.files[f"{self.name}.{key}"].read(f"{self.name}.{key}", rows, columns)

    def tile(self, key: str, grid: tuple[int, ...]) -> tuple[int, int]:
        """The outputs and inputs that share each scale of a `grid`. The last tiles may be cut short."""
        for outputs, inputs in (
            *self.config.tiles,
            (1, self.in_features),
            (self.out_features, self.in_features),
        ):
            if grid == (ceil_div(self.out_features, outputs), ceil_div(self.in_features, inputs)):
                return outputs, inputs
        raise self.refusal(key, "has a shape that fits none of the config's group sizes")

    def refusal(self, key: str, fault: str) -> RefusalError:
        return RefusalError(
            f"the tensor {self.name}.{key} {fault}, so it can't be read as {self.config.method}; "
            f"take the config and the weights from the same model, or {REMEDY}"
        )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def span(items: range) -> slice:
    return slice(items.start, items.stop)


def indices(items: range) -> Tensor:
    return torch.arange(items.start, items.stop)
