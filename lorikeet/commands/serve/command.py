"""The start of `lorikeet serve`: the port, the models' files, the shards, and only then the router."""

import gc
import logging
import os
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

from lorikeet.commands.serve.listener import check_certificate, listen
from lorikeet.config.settings import Settings
from lorikeet_router.config import VERSION, HardwareConfig, RuntimeConfig
from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.startup.inspection import inspect_model
from lorikeet_router.startup.model import fetch_model, load_tokenizer, log_loading, spawn_shards
from lorikeet_router.startup.shared_memory import require_distinct_names, share_memory
from lorikeet_router.utils.descriptors import raise_open_file_limit

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 3


def serve(settings: Settings) -> None:
    raise_open_file_limit()
    server = settings.server
    if server.downloads.download_only:
        for config in settings.served:
            _download(config)
        return
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the server handles it; the shards inherit this
    # After NumPy's import, here and in the shards, its idle threads would spin for 2**28 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if server.network.ssl_certfile is not None:
        check_certificate(server.network.ssl_certfile, server.network.ssl_keyfile)
    # A port that is taken is reported now, not after a download. It is closed again while the model loads,
    # so that a probe is refused and not kept waiting.
    with listen(server.network.hostname, server.network.port):
        if (port := server.monitoring.prometheus_port) is not None:
            listen(server.network.hostname, port, "--prometheus-port").close()
    models = list(map(fetch_model, settings.served))
    require_distinct_names([model.config for model in models])
    if len(models) > 1 or server.auth.allow_model_launch:
        inspected = [(model, inspect_model(model.config, model.folder)) for model in models]
        models = share_memory(inspected, {}, server.auth.allow_model_launch)
    for model in models:
        log_loading(model)
    status = 1
    try:
        with ExitStack() as running:
            loading = [(model, running.enter_context(spawn_shards(model))) for model in models]
            # These imports take a second, in which the shards are already loading.
            gc.disable()  # imports make many objects, and next to no garbage
            from lorikeet.commands.serve.server import run_server

            gc.freeze()
            gc.enable()
            run_server(server, loading, settings.configure)
        status = 0
    finally:
        # Python's own exit waits for every thread, and one may be stuck on a disk.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()


def _download(config: RuntimeConfig) -> None:
    """Fetch the model and the adapters that flags name, so that a later start needs no network."""
    # A server's shards shouldn't wait for these imports.
    import asyncio

    from lorikeet_router.adapters.resolver import Resolver
    from lorikeet_router.storage.transfer import waiting_out_rate_limits

    async def download_adapters(config: RuntimeConfig) -> None:
        resolver = Resolver(config.sources)
        for named in config.named_adapters:
            try:
                await resolver.resolve_named(named, named.target.token)
            except AdapterError as error:
                raise LaunchError(f"can't download adapter {named.name!r}: {error}") from error

    model = fetch_model(config, _check_supported)
    with waiting_out_rate_limits():
        asyncio.run(download_adapters(model.config))
    logger.info("Lorikeet %s has the files of %s %s", VERSION, model.config.model.model_id, model.origin)


def _check_supported(config: RuntimeConfig, folder: Path) -> None:
    """Leave out the hardware and the limits, since the download may be for another machine."""
    on_any_cpu = RuntimeConfig(hardware=HardwareConfig(device="cpu"), relay_shard_log=config.relay_shard_log)
    inspect_model(on_any_cpu, folder)
    load_tokenizer(config, folder)
