"""The names of the files that make up a model or an adapter. Trainers save many more, which are ignored."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

AdapterSource = Literal["local", "hub", "s3"]

MODEL_CONFIG = "config.json"  # a classifier adapter has one too, for its labels
ADAPTER_CONFIG = "adapter_config.json"
# Weights are in order of preference. An adapter's are PEFT's two and MLX's.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
WEIGHT_SUFFIXES = (".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors")
TOKENIZER_EXTRAS = (
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
ADAPTER_TEXT_FILES = tuple(sorted((*TOKENIZER_EXTRAS, "tokenizer.json")))  # a version's hash has this order
ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *ADAPTER_TEXT_FILES, MODEL_CONFIG)
_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
UPLOADED_WEIGHTS = tuple(name for name in ADAPTER_WEIGHTS if name.endswith(".safetensors"))
# What an upload keeps. The last four aren't served, but other tools read them. The client has this list too.
UPLOADED_FILES = (
    *(ADAPTER_CONFIG, *UPLOADED_WEIGHTS, *ADAPTER_TEXT_FILES, MODEL_CONFIG),
    *("README.md", "tokenizer.model", "vocab.json", "merges.txt"),
)
_PROCESSOR_CONFIG = "processor_config.json"  # older vision models keep their chat template here
_QUANTIZATION_CONFIGS = ("quantize_config.json", "quant_config.json")  # GPTQ's and AWQ's
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    """One version of an adapter in the disk cache."""

    source: AdapterSource
    folder: Path  # its files never change, but may be evicted once nobody leases them
    version: str  # changes whenever the files do
    private: bool = False  # it needed a token, so callers without one must not see it


def adapter_files(names: Collection[str]) -> list[str]:
    """Select the files that are needed to serve an adapter."""
    weights = [name for name in ADAPTER_WEIGHTS if name in names][:1]
    return [name for name in (ADAPTER_CONFIG, *ADAPTER_TEXT_FILES, MODEL_CONFIG, *weights) if name in names]


def metadata_files(names: Collection[str]) -> list[str]:
    """Select the files that are needed to serve a model, except for its weights."""
    vocabulary = next((files for files in _VOCABULARIES if all(name in names for name in files)), ())
    weights = next((name for name in MODEL_WEIGHTS if name in names), "")
    index = [weights] if weights.endswith(".index.json") else []
    wanted = (MODEL_CONFIG, *_QUANTIZATION_CONFIGS, *vocabulary, *TOKENIZER_EXTRAS, _PROCESSOR_CONFIG, *index)
    return [name for name in wanted if name in names]


def is_complete_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_WEIGHTS)


def is_complete(names: Collection[str]) -> bool:
    """Whether the files include a config and weights, of a model or of an adapter."""
    return is_complete_adapter(names) or (
        MODEL_CONFIG in names and any(one in names for one in MODEL_WEIGHTS)
    )


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_truncated(path: Path) -> bool:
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
