"""The commands. `launch` brings up the port, the model's files, the shards, and then the router."""

import logging
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from lorikeet.download_log import adopt_hub_log
from lorikeet.inspection import adapter_memory, describe, inspect_model, longest_request
from lorikeet.listener import allow_many_connections, listen
from lorikeet.logs import shard_log
from lorikeet.model_files import has_all_weights, has_any_weights
from lorikeet.model_name import HubModel, parse_model_name
from lorikeet.model_source import ModelSource, find_model
from lorikeet.settings import Settings
from lorikeet.shard_process import start_shards
from lorikeet.shard_settings import shard_folder, shard_settings
from lorikeet.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def launch(settings: Settings) -> None:
    if not settings.download_only:
        # A port that is taken should be told now, not after a download. But while the model loads, a probe
        # should be refused and not kept waiting.
        listen(settings.hostname, settings.port).close()
    allow_many_connections()
    adopt_hub_log()
    model = parse_model_name(settings.model_id, settings.revision)
    if isinstance(model, HubModel):
        settings = replace(settings, model_id=model.repo)
    source = find_model(model, None if settings.weights_cache_override else partial(_approve, settings))
    doing = "has the files of" if settings.download_only else "is loading"
    logger.info("Lorikeet %s %s %s %s", version("lorikeet"), doing, settings.model_id, _origin(model, source))
    if settings.download_only:
        return

    with shard_folder(settings, source.folder) as folder, shard_log(settings) as log:
        if settings.adapter_memory_fraction is not None:
            needs = inspect_model(settings, folder, with_weights=False)
            settings = replace(settings, adapter_memory=adapter_memory(settings, needs))
        with start_shards(shard_settings(settings, folder), log) as shards:
            from lorikeet.serving import serve  # its imports take a second, which the shard can use too

            serve(settings, source, shards)


def inspect(settings: Settings) -> None:
    adopt_hub_log()
    source = find_model(parse_model_name(settings.model_id, settings.revision), None)
    with shard_folder(settings, source.folder) as folder:
        # What the hub's cache lacks would be downloaded, but what a folder lacks is a fault.
        with_weights = has_all_weights(folder) if source.commit else has_any_weights(folder)
        needs = inspect_model(settings, folder, with_weights=with_weights)
    print(describe(settings, needs), flush=True)
    if with_weights or source.commit:
        load_tokenizer(settings, source.folder)
    verdict = f"can be served here, with up to {longest_request(settings, needs)} tokens a request"
    if with_weights:
        print(f"It {verdict}.")
    elif source.commit:
        print(f"By its config and tokenizer, it {verdict}. Its weights aren't downloaded.")
    else:
        print(f"By its config alone, it {verdict}. The folder has no weights.")


def _approve(settings: Settings, folder: Path) -> None:
    """Refuses before a long download what would be refused after it."""
    if settings.download_only:  # perhaps for another machine
        inspect_model(Settings(device="cpu"), folder, with_weights=False)
    else:
        longest_request(settings, inspect_model(settings, folder, with_weights=False))
    load_tokenizer(settings, folder)


def _origin(model: Path | HubModel, source: ModelSource) -> str:
    if isinstance(model, Path):
        return "from a folder"
    if model.revision == source.commit:
        return f"at commit {source.commit}"
    return f"at {model.revision}, which can move; to pin it, use --revision {source.commit}"
