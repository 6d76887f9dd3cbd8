"""The tensors in which one linear module is stored, and what every reader makes of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from lorikeet_server.checkpoint.pickle_file import PickleFile
from lorikeet_server.checkpoint.quantization.config import REMEDY, QuantizationConfig
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.distributed.partition import ALL
from lorikeet_server.errors import RefusalError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class StoredWeight(Protocol):
    def floats(self, columns: range, inputs: range) -> Tensor:
        """That window of the weight, dequantised."""


@dataclass(frozen=True)
class StoredModule:
    files: Mapping[str, SafetensorsFile | PickleFile]
    scheme: QuantizationConfig
    name: str
    columns: int
    inputs: int
    used: set[str] = field(default_factory=set)  # the checkpoint refuses tensors that no reader has checked

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.files

    def describe(self, key: str) -> Tensor:
        if not self.has(key):
            raise self.refusal(key, "is missing")
        return self.files[f"{self.name}.{key}"].describe(f"{self.name}.{key}")

    def check(self, key: str, types: Collection[torch.dtype], *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """The tensor's shape, which is one of `shapes` if any are given."""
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
        """The columns and inputs that share each of a `grid` of scales. The last tiles may be cut short."""
        for columns, inputs in (*self.scheme.tiles, (1, self.inputs), (self.columns, self.inputs)):
            if grid == (ceil_div(self.columns, columns), ceil_div(self.inputs, inputs)):
                return columns, inputs
        raise self.refusal(key, "has a shape that fits none of the config's group sizes")

    def refusal(self, key: str, fault: str) -> RefusalError:
        return RefusalError(
            f"the tensor {self.name}.{key} {fault}, so it can't be read as {self.scheme.method}; "
            f"take the config and the weights from the same model, or {REMEDY}"
        )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def span(items: range) -> slice:
    return slice(items.start, items.stop)


def indices(items: range) -> Tensor:
    return torch.arange(items.start, items.stop)
