"""An adapter's files on disk, whichever source they came from."""

from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.request import AdapterSource

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
ADDED_TOKENS = "added_tokens.json"


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    source: AdapterSource
    folder: Path  # its files never change, but may be evicted once no request holds them
    version: str  # changes whenever the files do
    private: bool = False  # it took the caller's token, so nobody else may be shown it
