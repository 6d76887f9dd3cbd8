"""Opens an adapter's folder, and matches its tensors to the model."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from lorikeet_server.adapters.config import CONFIG, LoraConfig, endings, read_lora_config
from lorikeet_server.adapters.placement import place
from lorikeet_server.adapters.tensor_names import is_unused, parse_name
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.checkpoint.weight_files import PickleFile, SafetensorsFile, WeightsFile, raw_bytes
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import ModelSpec

WEIGHTS, PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
MLX_WEIGHTS = "adapters.safetensors"
CHANGED = "its files changed while they were being loaded; try again"
NO_EFFECT = "gives the base model's answers"


class SavedAdapter:
    def __init__(self, config: LoraConfig, file: WeightsFile, spec: ModelSpec, shapes_only: bool) -> None:
        self.config = config
        shapes = {name: tuple(entry.shape) for name, entry in file.entries.items() if not is_unused(name)}
        self.placement = place(shapes, config, spec)
        places = [
            (each.path, each.module.table, list(each.tensors), each.scale, each.token_ids)
            for each in self.placement.modules
        ]
        experts = [(each.paths, each.layout, each.exchanged, each.scale) for each in self.placement.experts]
        self.digest = hashlib.sha256(repr((places, experts)).encode())  # each tensor that is read is added
        self.file, self._shapes_only = file, shapes_only

    @property
    def highest_rank(self) -> int:
        ranks = [self.config.rank(each.path) for each in self.placement.modules if "a" in each.tensors]
        return max(ranks + [each.rank for each in self.placement.experts], default=0)

    def warnings(self) -> list[str]:
        """What the config says that has no effect. Each completes "The adapter ..."."""
        config, found = self.config, []
        modules = filter(None, [*self.placement.modules, self.placement.classifier])
        targets = config.target_modules if isinstance(config.target_modules, frozenset) else frozenset()
        skipped = self.placement.skipped
        paths = [each.path + ending for each in modules for ending in ("", ".weight")]
        paths += [path for each in self.placement.experts for path in each.paths]
        paths += [each.module for each in map(parse_name, skipped) if each]
        if skipped:
            found.append(
                f"has {len(skipped)} tensors that aren't loaded, as no text passes through their modules, "
                f"such as {brief(skipped[0])}"
            )
        # PEFT saves such a config when it is given names that the base doesn't have.
        if idle := (targets | config.target_parameters) - {name for path in paths for name in endings(path)}:
            found.append(f"has no tensors for its targets {brief(sorted(idle))}")
        if config.ignored_fields:
            found.append(
                f"has fields in {CONFIG} that are ignored, as in PEFT: {brief(config.ignored_fields)}"
            )
        if max(config.alora_invocation_tokens, default=0) >= self.placement.vocab_size:
            found.append(f"{NO_EFFECT}: `alora_invocation_tokens` has an id outside the vocabulary")
        return found

    def read(self, name: str, needed: bool) -> Tensor:
        if self._shapes_only and not needed:
            return self.file.describe(name)
        tensor = read_finite(self.file, name)
        self.digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        self.digest.update(raw_bytes(tensor))
        return tensor


def read_finite(file: WeightsFile, name: str) -> Tensor:
    tensor = file.read(name)
    tensor = tensor.float() if tensor.itemsize == 1 else tensor  # few ops take float8
    if tensor.numel() and not all(map(math.isfinite, torch.aminmax(tensor))):
        raise RefusalError(f"the tensor {name} holds NaN or infinity; use an earlier checkpoint")
    return tensor


@contextmanager
def open_adapter(folder: Path, spec: ModelSpec, shapes_only: bool) -> Iterator[SavedAdapter]:
    with open_files(folder) as (config, file):
        yield SavedAdapter(config, file, spec, shapes_only)


@contextmanager
def open_files(folder: Path) -> Iterator[tuple[LoraConfig, WeightsFile]]:
    """Open an adapter. On exit, refuse it if its files were overwritten, as the reads may mix versions."""
    config = read_lora_config(folder)
    name = next(
        (name for name in (WEIGHTS, PICKLED_WEIGHTS, MLX_WEIGHTS) if (folder / name).exists()), WEIGHTS
    )
    file = (
        PickleFile(folder / name, mapped=False) if name == PICKLED_WEIGHTS else SafetensorsFile(folder / name)
    )
    with closing(file):
        yield config, file
        if file.was_rewritten() or read_lora_config(folder) != config:
            raise RefusalError(CHANGED)
