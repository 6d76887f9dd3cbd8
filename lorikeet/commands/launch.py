"""The commands. `launch` brings up the port, the model's files, the shards, and then the router."""

import logging
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from lorikeet.commands.adapter_base import on_its_base
from lorikeet.commands.inspect import describe, inspect_model, longest_request
from lorikeet.commands.listener import listen
from lorikeet.commands.tokenizer import load_tokenizer
from lorikeet.config.named_adapters import default_adapter, named_adapters
from lorikeet.config.settings import Settings
from lorikeet.config.shard_settings import model_links, shard_folder, shard_settings
from lorikeet.logs import shard_log
from lorikeet_proto.shard_pb2 import Inspection
from lorikeet_router.engine.processes import start_shards
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.download_log import adopt_hub_log
from lorikeet_router.storage.model_files import has_all_weights, has_any_weights, holds_adapter
from lorikeet_router.storage.model_name import HubModel, parse_model_name
from lorikeet_router.storage.model_source import ModelSource, find_model
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.utils.descriptors import raise_open_file_limit

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 3


def launch(settings: Settings) -> None:
    if not settings.download_only:
        # A port that is taken should be told now, not after a download. But while the model loads, a probe
        # should be refused and not kept waiting.
        with listen(settings.hostname, settings.port):
            if settings.prometheus_port is not None:
                listen(settings.hostname, settings.prometheus_port, "--prometheus-port").close()
    raise_open_file_limit()
    adopt_hub_log()
    named_adapters(settings)  # so is a mistake in these flags
    settings, model, source = _find(settings, with_weights=not settings.weights_cache_override)
    if settings.download_only:
        from lorikeet.commands.adapter_download import download_adapters  # it imports much of the router

        download_adapters(settings)
    doing = "has the files of" if settings.download_only else "is loading"
    logger.info("Lorikeet %s %s %s %s", version("lorikeet"), doing, settings.model_id, _origin(model, source))
    if settings.download_only:
        return

    links = model_links(settings, source.folder)
    status = 1
    try:
        with (
            shard_log(settings) as log,
            start_shards(shard_settings(settings, source.folder), log, links) as shards,
        ):
            from lorikeet.commands.serve import (
                serve,
            )  # its imports take a second, which the shard can use too

            serve(settings, source, shards)
        status = 0
    finally:
        # Python's own exit waits for every thread, and one may be stuck on a disk.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()


def inspect(settings: Settings, *, verifying: bool = False) -> None:
    # Only here: `launch` has the shard start before it imports the router.
    from lorikeet.commands.adapter_inspection import describe_adapter, inspect_adapter
    from lorikeet.commands.verify.comparison import verify

    adopt_hub_log()
    settings, _, source = _find(settings, with_weights=verifying and not settings.weights_cache_override)
    named = default_adapter(settings)
    if verifying and named is None:
        raise LaunchError("--verify compares an adapter's answers; name one with --adapter")
    with shard_folder(settings, source.folder) as folder, ExitStack() as held:
        needs = _inspect_base(settings, source, folder)
        if named is not None:
            adapter = inspect_adapter(settings, folder, load_tokenizer(settings, source.folder), named, held)
            print(f"\n{describe_adapter(settings, needs, adapter)}\nIt fits this model.", flush=True)
            if verifying:
                verify(settings, folder, adapter)


def _inspect_base(settings: Settings, source: ModelSource, folder: Path) -> Inspection:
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
    return needs


def _find(
    settings: Settings, *, with_weights: bool
) -> tuple[Settings, Path | HubModel | S3Address, ModelSource]:
    """The base model, and settings that name it even if --model-id is an adapter for it."""
    model = parse_model_name(settings.model_id, settings.revision)
    source = find_model(model, partial(_approve, settings) if with_weights else None)
    if not holds_adapter(source.folder):
        return (
            replace(settings, model_id=model.repo) if isinstance(model, HubModel) else settings,
            model,
            source,
        )
    settings = on_its_base(settings, model, source.folder)
    try:
        return _find(settings, with_weights=with_weights)
    except LaunchError as error:
        raise LaunchError(
            f"the adapter's base can't be served ({error}); "
            f"to choose another, give it as --model-id, and add --adapter-id {settings.adapter_id}"
        ) from error


def _approve(settings: Settings, folder: Path) -> None:
    """Refuses before a long download what would be refused after it."""
    if settings.download_only:  # perhaps for another machine
        inspect_model(Settings(device="cpu"), folder, with_weights=False)
    else:
        longest_request(settings, inspect_model(settings, folder, with_weights=False))
    load_tokenizer(settings, folder)


def _origin(model: Path | HubModel | S3Address, source: ModelSource) -> str:
    if isinstance(model, Path):
        return "from a folder"
    if isinstance(model, S3Address):
        return f"at version {source.commit}"
    if model.revision == source.commit:
        return f"at commit {source.commit}"
    return f"at {model.revision}, which can move; to pin it, use --revision {source.commit}"
