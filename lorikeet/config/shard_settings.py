"""Builds the Settings message that a shard is started with."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorikeet.config.settings import Settings
from lorikeet_proto import shard_pb2
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.model_files import CONFIG, has_all_weights


def shard_settings(settings: Settings, folder: Path) -> shard_pb2.Settings:
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        raise LaunchError(f"the path {folder} isn't valid UTF-8; rename it, or link to it") from None
    return shard_pb2.Settings(
        model_folder=str(folder),
        dtype=settings.dtype,
        quantize=settings.quantize or "",
        device=settings.device,
        kernels=settings.kernels,
        cache_tokens=settings.max_batch_total_tokens or None,
        total_tokens=settings.max_total_tokens or 0,
        input_tokens=settings.max_input_tokens or 0,
        adapter_memory=settings.adapter_memory,
        adapter_memory_fraction=settings.adapter_memory_fraction,
        adapter_host_memory=settings.adapter_host_memory,
        added_tokens=settings.max_added_tokens,
        shards=settings.num_shard,
        batch_size=settings.max_batch_size,
        prefill_tokens=settings.max_batch_prefill_tokens or None,
        cuda_memory_fraction=settings.cuda_memory_fraction,
        graph_sizes=settings.cuda_graphs,
        rope_scaling=settings.rope_scaling or "",
        rope_factor=settings.rope_factor if settings.rope_scaling else 0,
    )


def model_links(settings: Settings, model: Path) -> dict[str, Path] | None:
    """The model's files by name, if they lie in two folders. A shard reads one, so it gets links."""
    weights = settings.weights_cache_override
    if weights is None:
        return None
    if not has_all_weights(weights):
        raise LaunchError(
            f"--weights-cache-override {weights} lacks the model's weights, or a part of them; "
            "put them there, or give a cache for downloads as --huggingface-hub-cache"
        )
    return {path.name: path for path in (*weights.iterdir(), model / CONFIG)}


@contextmanager
def shard_folder(settings: Settings, model: Path) -> Iterator[Path]:
    """One folder with the model's config and weights, for a short check."""
    if (links := model_links(settings, model)) is None:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="lorikeet-weights-") as folder:
        for name, target in links.items():
            Path(folder, name).symlink_to(target)
        yield Path(folder)
