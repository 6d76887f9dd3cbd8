"""Which files make an adapter, and where one version of them lies on disk."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.request import AdapterSource
from lorikeet_router.text.changes import FILES as TEXT_FILES

CONFIG = "adapter_config.json"
# PEFT's two and MLX's. The first that an adapter has is used.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_MODEL_CONFIG = "config.json"  # a classifier's has its labels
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
