"""From a model's config to its files on disk, its tokenizer and its shard processes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lorikeet_router.config import VERSION, RuntimeConfig
from lorikeet_router.engine.processes import ShardProcesses, start_shards
from lorikeet_router.engine.shard_log import shard_log
from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.adapter_base import on_its_base
from lorikeet_router.startup.inspection import inspect_model, longest_request
from lorikeet_router.startup.named_adapters import with_adapters_resolved
from lorikeet_router.startup.shard_settings import model_links, shard_settings
from lorikeet_router.storage.model_files import holds_adapter
from lorikeet_router.storage.model_name import HubModel, parse_model_name
from lorikeet_router.storage.model_source import find_model
from lorikeet_router.storage.s3_address import S3Address

if TYPE_CHECKING:
    from lorikeet_router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Gets the folder with a model's small files before the weights are downloaded, and raises to prevent that.
Precheck = Callable[[RuntimeConfig, Path], None]


@dataclass(frozen=True)
class LocalModel:
    """A base model whose files are on this machine."""

    config: RuntimeConfig  # it names the base even if --model-id was an adapter, and has adapters resolved
    folder: Path
    origin: str  # for the log, as in "at commit 3f2a..."
    cache_bytes: int = 0  # of each shard's KV cache, once `share_memory` has sized it
    slot_count: int = 0  # of recurrent state, likewise; the slots are part of `cache_bytes`


def check_servable(config: RuntimeConfig, folder: Path) -> None:
    """Refuse before a long download what would be refused after it."""
    longest_request(config.limits, inspect_model(config, folder))
    load_tokenizer(config, folder)


def fetch_model(config: RuntimeConfig, precheck: Precheck | None = check_servable) -> LocalModel:
    """Find the base model, and download it if need be. Without a `precheck`, no weights are downloaded."""
    config = with_adapters_resolved(config)  # first, so that a mistake in those flags costs no download
    name = parse_model_name(config.model.model_id, config.model.revision)
    wanted = None if config.model.weights_cache_override else precheck
    source = find_model(name, partial(wanted, config) if wanted else None)
    if not holds_adapter(source.folder):
        model = replace(config.model, model_id=name.repo) if isinstance(name, HubModel) else config.model
        config = replace(config, model=model, model_sha=source.commit)
        return LocalModel(config, source.folder, _origin(name, source.commit))
    config = on_its_base(config, name, source.folder)
    try:
        return fetch_model(config, precheck)
    except LaunchError as error:
        raise LaunchError(
            f"the adapter's base can't be served ({error}); "
            f"to choose another, give it as --model-id, and add --adapter-id {config.adapters.adapter_id}"
        ) from error


def _origin(name: Path | HubModel | S3Address, commit: str | None) -> str:
    if isinstance(name, Path):
        return "from a folder"
    if isinstance(name, S3Address):
        return f"at version {commit}"
    if name.revision == commit:
        return f"at commit {commit}"
    return f"at {name.revision}, which can move; to pin it, use --revision {commit}"


def log_loading(model: LocalModel) -> None:
    logger.info("Lorikeet %s is loading %s %s", VERSION, model.config.model.model_id, model.origin)


def load_tokenizer(config: RuntimeConfig, folder: Path) -> "Tokenizer":
    from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError  # the shards shouldn't wait for it

    try:
        return Tokenizer.load(folder, config.model.tokenizer_config_path, config.model.chat_template)
    except TokenizerError as error:
        raise LaunchError(str(error)) from error


@contextmanager
def spawn_shards(model: LocalModel) -> Iterator[ShardProcesses]:
    """Start the model's shard processes, without waiting for them to load. They end with the block."""
    config, folder = model.config, model.folder
    settings = shard_settings(config, folder)
    settings.slot_count = model.slot_count
    with (
        shard_log(config.relay_shard_log) as log,
        start_shards(settings, log, model_links(config.model, folder)) as processes,
    ):
        yield processes
