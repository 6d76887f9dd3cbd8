"""Checks that a folder, repository or prefix holds a model that can be served."""

import json
from collections.abc import Collection
from pathlib import Path

from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    MODEL_WEIGHTS,
    WEIGHT_SUFFIXES,
    is_complete,
    is_gguf,
)


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """Return the weight files of a model that has these `names`. `folder` holds its index, if any."""
    first = next((name for name in MODEL_WEIGHTS if name in names), None)
    if first is None or not first.endswith(".index.json"):
        return [first] if first else []
    try:
        return sorted(set(map(str, json.loads((folder / first).read_bytes())["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(
            f"{folder / first} has no `weight_map` from tensors to files; fetch it again"
        ) from error


def gguf_refusal(model: str) -> LaunchError:
    return LaunchError(
        f"{model} holds GGUF weights, which can't be served; use the original transformers checkpoint, "
        "with --quantize int8 or int4 to save memory"
    )


def reject_training_run(model: str, names: Collection[str]) -> None:
    """Refuse a folder that holds checkpoints, and no model or adapter of its own."""
    if not any(name in names for name in (ADAPTER_CONFIG, *MODEL_WEIGHTS)) and (
        found := checkpoints.sort_newest_first(names)
    ):
        raise LaunchError(f"{model} is no model or adapter, as {checkpoints.advice(found)}")


def require_model(repo: str, names: Collection[str]) -> None:
    reject_training_run(repo, names)
    if any(map(is_gguf, names)) and not is_complete(names):
        raise gguf_refusal(repo)
    if MODEL_CONFIG not in names:
        raise LaunchError(f"{repo} is not a transformers model, as it has no {MODEL_CONFIG}; choose another")
    if not any(name in names for name in MODEL_WEIGHTS):
        raise LaunchError(
            f"{repo} has no model.safetensors or pytorch_model.bin; choose a copy that transformers saved"
        )


def weights_in(folder: Path) -> list[str]:
    """Return the weight files and indexes that the folder has."""
    try:
        return [name for name in MODEL_WEIGHTS if (folder / name).exists()]
    except OSError as error:
        raise LaunchError(f"{folder} can't be read ({error.strerror}); check its permissions") from error


def has_any_weights(folder: Path) -> bool:
    """Whether the folder has weights, even ones that can't be served: GGUF, or shards without an index."""
    return bool(weights_in(folder)) or any(path.suffix in WEIGHT_SUFFIXES for path in folder.glob("*"))


def has_all_weights(folder: Path) -> bool:
    needed = weight_files(weights_in(folder), folder)
    return bool(needed) and all((folder / name).exists() for name in needed)


def is_adapter(names: Collection[str]) -> bool:
    """Whether the files are an adapter's. Some trainers save the base's config.json beside one."""
    return ADAPTER_CONFIG in names and not any(name in names for name in MODEL_WEIGHTS)


def holds_adapter(folder: Path) -> bool:
    return not weights_in(folder) and (folder / ADAPTER_CONFIG).exists()
