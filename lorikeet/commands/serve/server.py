"""Serves a model's runtime on the ports, until a signal comes or a lost shard can't be replaced."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace

import uvicorn
import uvloop
from starlette.types import ASGIApp

from lorikeet.commands.serve.listener import listen, url_of
from lorikeet_router.api.admin.metrics import metrics_app
from lorikeet_router.api.grpc.server import RpcServer
from lorikeet_router.api.http.app import create_app
from lorikeet_router.api.http.connection import Connection
from lorikeet_router.api.http.middleware import DrainMiddleware
from lorikeet_router.api.state import AppState
from lorikeet_router.auth.reloading import TenantsWatcher
from lorikeet_router.config import NetworkConfig, ServerConfig
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.errors import LaunchError
from lorikeet_router.models import Models
from lorikeet_router.monitoring.metrics import Metrics
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.startup.model import LocalModel
from lorikeet_router.utils.descriptors import max_http_connections
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 2  # for sending their errors to the requests that outlast the grace period


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, shutdown_seconds: int, tls: NetworkConfig | None = None) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=shutdown_seconds,
                ssl_certfile=tls.ssl_certfile if tls else None,
                ssl_keyfile=tls.ssl_keyfile if tls else None,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve_until_stopped` handles signals, because it can stop the engine too


def run_server(server: ServerConfig, model: LocalModel, processes: ShardProcesses) -> None:
    # uvloop.run would wait for every task and thread at the end, and some may be stuck on a disk.
    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(_run(server, model, processes))
    finally:
        if left := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(left, timeout=_FAREWELL_SECONDS))


async def _run(server: ServerConfig, model: LocalModel, processes: ShardProcesses) -> None:
    server = replace(server, network=_within_open_file_limit(server.network))
    async with ModelRuntime.attach(model, processes) as runtime:
        _log_limits(server.network, runtime)
        state = AppState(server, Models([runtime]))
        with closing(state.monitor):
            async with _metrics_port(server, state.monitor.metrics):
                await _serve_until_stopped(server.network, state, runtime.engine_task)


@asynccontextmanager
async def _metrics_port(server: ServerConfig, metrics: Metrics) -> AsyncIterator[None]:
    """Serve --prometheus-port, if it is given, for the length of the block."""
    if (port := server.monitoring.prometheus_port) is None:
        yield
        return
    listener = listen(server.network.hostname, port, "--prometheus-port")
    logger.info("Metrics on %s/metrics", url_of(listener))
    http = _HttpServer(metrics_app(metrics), shutdown_seconds=1)
    serving = asyncio.create_task(http.serve([listener]))
    try:
        yield
    finally:
        http.should_exit = True
        await serving


async def _serve_until_stopped(
    network: NetworkConfig, state: AppState, engine_task: asyncio.Task[None]
) -> None:
    """The first signal drains the open requests within the grace period, and a second ends them at once."""
    loop, listener = asyncio.get_running_loop(), listen(network.hostname, network.port)
    app, stopping = DrainMiddleware(create_app(state)), asyncio.Event()
    http, grace = _HttpServer(app, _FAREWELL_SECONDS, network), network.graceful_termination_timeout

    def on_signal() -> None:
        if not stopping.is_set():
            waits = f" after {app.open_requests} open requests; signal again to stop now"
            logger.info("Stopping%s", waits if app.open_requests else "")
        loop.call_later(0 if stopping.is_set() else grace, engine_task.cancel)
        stopping.set()

    async def close_port_once_drained() -> None:
        await stopping.wait()
        drained = asyncio.create_task(app.drain())
        await asyncio.wait([drained, engine_task], return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        http.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    tenants = TenantsWatcher(state.config.auth, state.update_keys)
    loop.add_signal_handler(signal.SIGHUP, tenants.request_reload)
    engine_task.add_done_callback(lambda _: stopping.set())
    grpc = []
    if network.grpc_port is not None:
        rpc = RpcServer(state, network.grpc_port, grace + _FAREWELL_SECONDS)
        try:
            logger.info("gRPC on %s", await rpc.start(listener.getsockname()[0]))
        except OSError as error:
            raise LaunchError(f"{error}; stop what uses the port, or choose another --grpc-port") from error
        grpc.append(rpc.serve_until(stopping))
    gc.freeze()  # or a full collection would walk the tokenizer's tables while streams wait
    url = url_of(listener, "https" if network.ssl_certfile else "http")
    logger.info("Playground: %s/ui", url)
    logger.info("Ready on %s", url)
    watching = asyncio.create_task(tenants.run())
    await asyncio.gather(http.serve([listener]), close_port_once_drained(), *grpc)
    watching.cancel()


def _within_open_file_limit(network: NetworkConfig) -> NetworkConfig:
    """Keep requests below the limit on connections, so that probes and refusals still get through."""
    possible = max_http_connections() * 15 // 16
    if possible >= network.max_concurrent_requests:
        return network
    logger.warning(
        "The limit on open files allows %d requests at once, not the %d of --max-concurrent-requests; "
        "raise it with 'ulimit -n'",
        possible,
        network.max_concurrent_requests,
    )
    return replace(network, max_concurrent_requests=possible)


def _log_limits(network: NetworkConfig, runtime: ModelRuntime) -> None:
    model, limits = runtime.engine.info, runtime.config.limits
    types = model.dtype + (f", with weights in {model.quantize}" if model.quantize else "")
    logger.info("Model: %s in %s; kernels: %s", model.model_type, types, model.kernels)
    logger.info(
        "Limits: %d tokens a request (%d of them input), %d requests at once, "
        "%d tokens of KV cache, %s of adapters",
        limits.max_total_tokens,
        limits.max_input_tokens,
        network.max_concurrent_requests,
        model.block_count * model.block_size,
        format_size(model.adapter_memory),
    )
