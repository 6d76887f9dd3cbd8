"""Which files make an adapter, and where one version of them lies on disk."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorikeet_router.text.config import TOKENIZER_FILES as TEXT_FILES

AdapterSource = Literal["local", "hub", "s3"]

CONFIG = "adapter_config.json"
# PEFT's two and MLX's. The first that an adapter has is used.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_MODEL_CONFIG = "config.json"  # a classifier's has its labels
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
ALL_FILES = (CONFIG, *WEIGHTS, *TEXT_FILES, _MODEL_CONFIG)


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    source: AdapterSource
    folder: Path  # its files never change, but may be evicted once no request holds them
    version: str  # changes whenever the files do
    private: bool = False  # it took a token, so only those who bring one may be shown it


def wanted_files(names: Collection[str]) -> list[str]:
    """Those of `names` that are read. Trainers save many more, such as the optimizer's state."""
    weights = [name for name in WEIGHTS if name in names][:1]
    return [name for name in (CONFIG, *TEXT_FILES, _MODEL_CONFIG, *weights) if name in names]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_cut_short(path: Path) -> bool:
    """Whether a file is empty, or is a safetensors file with fewer bytes than its header promises."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(start[:8], "little")
        if path.suffix != ".safetensors" or start[8:] != b"{" or length > _MAX_HEADER_BYTES:
            return not size  # any other damage is for the shard to describe
        if 8 + length > size:
            return True
        tensors = json.loads(b"{" + file.read(length - 1))
        ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
        return bool(8 + length + max(ends) > size)
    return False
