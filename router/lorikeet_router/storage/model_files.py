"""Which of a model's files the router and the shard read. Repositories hold many more."""

import json
from collections.abc import Collection
from pathlib import Path

from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import WEIGHTS as ADAPTER_WEIGHTS
from lorikeet_router.storage.files import is_gguf

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# The first that a model has is used.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors")
_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
_BESIDE_THE_CONFIG = ("quantize_config.json", "quant_config.json")  # of GPTQ and AWQ
BESIDE_THE_VOCABULARY = (
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def small_files(names: Collection[str]) -> list[str]:
    """All that is needed of `names`, but for the weights themselves."""
    vocabulary = next((files for files in _VOCABULARIES if all(name in names for name in files)), ())
    index = [name for name in WEIGHTS if name in names][:1]
    wanted = [CONFIG, *_BESIDE_THE_CONFIG, *vocabulary, *BESIDE_THE_VOCABULARY, *filter(_is_index, index)]
    return [name for name in wanted if name in names]


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """Those that a model of these `names` needs, if it has any. `folder` has its small files."""
    first = next((name for name in WEIGHTS if name in names), None)
    if first is None or not _is_index(first):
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


def refuse_a_run(model: str, names: Collection[str]) -> None:
    """Refuse a folder that holds checkpoints, and no model or adapter of its own."""
    if not any(name in names for name in (ADAPTER_CONFIG, *WEIGHTS)) and (found := checkpoints.among(names)):
        raise LaunchError(f"{model} is no model or adapter, as {checkpoints.advice(found)}")


def is_complete(names: Collection[str]) -> bool:
    """Whether a checkpoint has a config and weights, of a model or of an adapter."""
    kinds = ((CONFIG, WEIGHTS), (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
    return any(config in names and any(name in names for name in weights) for config, weights in kinds)


def refuse_other_kinds(repo: str, names: Collection[str]) -> None:
    refuse_a_run(repo, names)
    if any(map(is_gguf, names)) and not is_complete(names):
        raise gguf_refusal(repo)
    if CONFIG not in names:
        raise LaunchError(f"{repo} is not a transformers model, as it has no {CONFIG}; choose another")
    if not any(name in names for name in WEIGHTS):
        raise LaunchError(
            f"{repo} has no model.safetensors or pytorch_model.bin; choose a copy that transformers saved"
        )


def weights_in(folder: Path) -> list[str]:
    """Those of `WEIGHTS` that are there."""
    try:
        return [name for name in WEIGHTS if (folder / name).exists()]
    except OSError as error:
        raise LaunchError(f"{folder} can't be read ({error.strerror}); check its permissions") from error


def has_any_weights(folder: Path) -> bool:
    """Also those that can't be served, such as GGUF, or shards without their index."""
    return bool(weights_in(folder)) or any(path.suffix in _WEIGHT_SUFFIXES for path in folder.glob("*"))


def has_all_weights(folder: Path) -> bool:
    needed = weight_files(weights_in(folder), folder)
    return bool(needed) and all((folder / name).exists() for name in needed)


def is_adapter(names: Collection[str]) -> bool:
    """Some trainers save the base's config.json beside an adapter, but never its weights."""
    return ADAPTER_CONFIG in names and not any(name in names for name in WEIGHTS)


def holds_adapter(folder: Path) -> bool:
    return not weights_in(folder) and (folder / ADAPTER_CONFIG).exists()


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")
