"""Builds the Settings message that a shard is started with."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorikeet_proto import shard_pb2
from lorikeet_router.config import ModelConfig, RuntimeConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.files import MODEL_CONFIG
from lorikeet_router.storage.model_files import has_all_weights


def shard_settings(config: RuntimeConfig, folder: Path) -> shard_pb2.Settings:
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        raise LaunchError(f"the path {folder} isn't valid UTF-8; rename it, or link to it") from None
    model, hardware, adapters, limits = config.model, config.hardware, config.adapters, config.limits
    return shard_pb2.Settings(
        model_folder=str(folder),
        uses_transformers=model.uses_transformers,
        dtype=model.dtype,
        quantize=model.quantize or "",
        int8_cache=model.kv_cache_dtype == "int8",
        int8_adapters=model.adapter_dtype == "int8",
        device=hardware.device,
        kernels=hardware.kernels,
        self_test=not hardware.skip_self_test,
        cache_tokens=limits.max_batch_total_tokens or None,
        total_tokens=limits.max_total_tokens,
        input_tokens=limits.max_input_tokens,
        adapter_memory=adapters.adapter_memory,
        adapter_memory_fraction=adapters.adapter_memory_fraction,
        adapter_host_memory=adapters.adapter_host_memory,
        added_tokens=adapters.max_added_tokens,
        self_drafts=hardware.speculate > 0 and hardware.draft == "self",
        shards=hardware.num_shard,
        batch_size=limits.max_batch_size,
        prefill_tokens=limits.max_batch_prefill_tokens or None,
        cuda_memory_fraction=hardware.cuda_memory_fraction,
        graph_sizes=hardware.cuda_graphs,
        rope_scaling=model.rope_scaling or "",
        rope_factor=model.rope_factor if model.rope_scaling else 0,
    )


def model_links(config: ModelConfig, folder: Path) -> dict[str, Path] | None:
    """The model's files by name, if --weights-cache-override splits them: a shard reads a folder of links."""
    weights = config.weights_cache_override
    if weights is None:
        return None
    if not has_all_weights(weights):
        raise LaunchError(
            f"--weights-cache-override {weights} lacks the model's weights, or a part of them; "
            "put them there, or give a cache for downloads as --huggingface-hub-cache"
        )
    return {path.name: path for path in (*weights.iterdir(), folder / MODEL_CONFIG)}


@contextmanager
def shard_folder(config: ModelConfig, folder: Path) -> Iterator[Path]:
    """Yield one folder that has both the model's config and its weights, for the length of the block."""
    if (links := model_links(config, folder)) is None:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="lorikeet-weights-") as temp:
        for name, target in links.items():
            Path(temp, name).symlink_to(target)
        yield Path(temp)
