"""Runs the router on a started shard, until a signal comes or a lost shard can't be replaced."""

import asyncio
import gc
import logging
import signal
from dataclasses import replace
from typing import cast

import uvloop

from lorikeet.commands.http_server import HttpServer, monitored
from lorikeet.commands.listener import listen, url_of
from lorikeet.commands.tokenizer import load_tokenizer
from lorikeet.config.limits import token_limits
from lorikeet.config.named_adapters import default_adapter, named_adapters
from lorikeet.config.rules import gpu_only_flags
from lorikeet.config.settings import Settings
from lorikeet.config.source_config import source_config
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.api.admin.health import DrainMiddleware
from lorikeet_router.api.grpc.server import RpcServer
from lorikeet_router.api.grpc.service import Inference
from lorikeet_router.api.http.app import create_app
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.engine import Engine, Restart
from lorikeet_router.engine.interface import ModelInfo
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.engine.shard_client import Shards
from lorikeet_router.engine.supervisor import Supervisor
from lorikeet_router.errors import AdapterError, GenerationError, LaunchError
from lorikeet_router.storage.model_source import ModelSource
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.descriptors import max_http_connections
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 2  # to send their errors to the requests that outlast the grace period


def serve(settings: Settings, source: ModelSource, processes: ShardProcesses) -> None:
    try:
        tokenizer = load_tokenizer(settings, source.folder)
    except LaunchError:
        if not (source.folder / "config.json").exists():
            processes.wait_until_ready()  # it is no model at all, which the shard explains better
        raise
    processes.wait_until_ready()
    # uvloop.run would wait for every task and thread at the end, and some may be stuck on a disk.
    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(_serve(settings, source, processes, tokenizer))
    except GenerationError as error:
        raise LaunchError(processes.explain_exit()) from error
    finally:
        if left := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(left, timeout=_FAREWELL_SECONDS))


async def _serve(
    settings: Settings, source: ModelSource, processes: ShardProcesses, tokenizer: Tokenizer
) -> None:
    shards = Shards(processes.socket_paths, settings.shard_timeout)
    try:
        info = await shards.info()
        engine = Engine(shards, info, settings.max_batch_size, settings.prefix_caching, settings.speculate)
        if settings.speculate and info.draft_rows < 2:
            logger.warning(
                "--speculate is ignored, since a step has no row for a guess; raise --max-batch-size"
            )
        if not info.kernels.startswith("gpu"):
            for flag in gpu_only_flags(settings):
                logger.warning("%s has no effect: the model runs on the CPU", flag)
        restart = Supervisor(processes, info, settings.shard_timeout).restart
        config = _router_config(settings, source, engine.info)
        _log_limits(config, engine.info)
        app = create_app(config, engine, tokenizer)
        patience = settings.graceful_termination_timeout + _FAREWELL_SECONDS
        server, runtime = HttpServer(DrainMiddleware(app), _FAREWELL_SECONDS), app.state.runtime
        rpc = None
        if settings.grpc_port is not None:
            service = Inference(runtime)
            rpc = RpcServer(service, settings.grpc_port, config.payload_limit, patience)
        async with monitored(settings, runtime.monitor):
            await _run(server, rpc, engine, restart, runtime.catalog, settings)
    finally:
        await shards.close()


async def _run(
    server: HttpServer,
    rpc: RpcServer | None,
    engine: Engine,
    restart: Restart,
    catalog: AdapterRegistry,
    settings: Settings,
) -> None:
    generating = asyncio.create_task(engine.run(restart))
    try:
        await _preload(catalog, engine.info)
        await _answer(server, rpc, generating, settings)
    finally:
        generating.cancel()
        await asyncio.wait([generating])
    if not generating.cancelled():
        generating.result()


async def _preload(catalog: AdapterRegistry, model: ModelInfo) -> None:
    try:
        size = await catalog.preload()
    except AdapterError as error:
        raise LaunchError(f"can't preload {error}") from error
    if size > model.adapter_memory:
        logger.warning(
            "The preloaded adapters take %s, so not all stay in the pool; raise --adapter-memory",
            format_size(size),
        )


async def _answer(
    server: HttpServer, rpc: RpcServer | None, generating: asyncio.Task[None], settings: Settings
) -> None:
    loop, listener = asyncio.get_running_loop(), listen(settings.hostname, settings.port)
    draining, closing = cast("DrainMiddleware", server.config.app), asyncio.Event()

    def stop() -> None:
        if not closing.is_set():
            waits = f" after {draining.open_requests} open requests; signal again to stop now"
            logger.info("Stopping%s", waits if draining.open_requests else "")
        loop.call_later(0 if closing.is_set() else settings.graceful_termination_timeout, generating.cancel)
        closing.set()

    async def close_port_once_drained() -> None:
        await closing.wait()
        drained = asyncio.create_task(draining.drain())
        await asyncio.wait([drained, generating], return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    generating.add_done_callback(lambda _: closing.set())
    if rpc is not None:
        try:
            logger.info("gRPC on %s", await rpc.start(listener.getsockname()[0]))
        except OSError as error:
            raise LaunchError(f"{error}; stop what uses the port, or choose another --grpc-port") from error
    gc.freeze()  # or a full collection would walk the tokenizer's tables while streams wait
    logger.info("Playground: %s/ui", url_of(listener))
    logger.info("Ready on %s", url_of(listener))
    await asyncio.gather(
        server.serve([listener]),
        close_port_once_drained(),
        *([] if rpc is None else [rpc.serve_until(closing)]),
    )


def _router_config(settings: Settings, source: ModelSource, model: ModelInfo) -> RouterConfig:
    prompt, total = token_limits(settings, model.context_length, model.block_count * model.block_size)
    default = default_adapter(settings)
    settings = replace(
        settings,
        max_input_tokens=prompt,
        max_total_tokens=total,
        max_concurrent_requests=_request_limit(settings),
    )
    runtime = replace(
        settings.runtime,
        sources=source_config(settings),
        model_sha=source.commit,
        named_adapters=named_adapters(settings),
        default_adapter=default.name if default else None,
    )
    return RouterConfig(**vars(runtime), server=settings.server)


def _request_limit(settings: Settings) -> int:
    """Keep requests below the limit on connections, so that probes and refusals still get through."""
    possible = max_http_connections() * 15 // 16
    if possible < settings.max_concurrent_requests:
        logger.warning(
            "The limit on open files allows %d requests at once, not the %d of --max-concurrent-requests; "
            "raise it with 'ulimit -n'",
            possible,
            settings.max_concurrent_requests,
        )
    return min(possible, settings.max_concurrent_requests)


def _log_limits(config: RouterConfig, model: ModelInfo) -> None:
    types = model.dtype + (f", with weights in {model.quantize}" if model.quantize else "")
    logger.info("Model: %s in %s; kernels: %s", model.model_type, types, model.kernels)
    logger.info(
        "Limits: %d tokens a request (%d of them input), %d requests at once, "
        "%d tokens of KV cache, %s of adapters",
        config.max_total_tokens,
        config.max_input_tokens,
        config.max_concurrent_requests,
        model.block_count * model.block_size,
        format_size(model.adapter_memory),
    )
