"""Serves the models on the ports, until a signal comes or all of them have failed for good."""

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
from lorikeet_router.errors import LaunchError
from lorikeet_router.manager import Configure, Loading, ModelManager
from lorikeet_router.monitoring.metrics import Metrics
from lorikeet_router.utils.descriptors import max_http_connections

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


def run_server(server: ServerConfig, loading: Loading, configure: Configure | None = None) -> None:
    # uvloop.run would wait for every task and thread at the end, and some may be stuck on a disk.
    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(_run(server, loading, configure))
    finally:
        if left := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(left, timeout=_FAREWELL_SECONDS))


async def _run(server: ServerConfig, loading: Loading, configure: Configure | None) -> None:
    server = replace(server, network=_within_open_file_limit(server.network))
    manager = ModelManager(server.network, configure)
    try:
        await manager.adopt(loading)
        state = AppState(server, manager.models, manager)
        with closing(state.monitor):
            async with _metrics_port(server, state.monitor.metrics):
                running = asyncio.create_task(manager.run())
                await _serve_until_stopped(server.network, state, running)
                if running.done() and not running.cancelled():
                    running.result()
    finally:
        await manager.close()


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
    network: NetworkConfig, state: AppState, models_task: asyncio.Task[None]
) -> None:
    """The first signal drains the open requests within the grace period, and a second ends them at once."""
    loop, listener = asyncio.get_running_loop(), listen(network.hostname, network.port)
    app, stopping = DrainMiddleware(create_app(state)), asyncio.Event()
    http, grace = _HttpServer(app, _FAREWELL_SECONDS, network), network.graceful_termination_timeout

    def on_signal() -> None:
        if not stopping.is_set():
            waits = f" after {app.open_requests} open requests; signal again to stop now"
            logger.info("Stopping%s", waits if app.open_requests else "")
        loop.call_later(0 if stopping.is_set() else grace, models_task.cancel)
        stopping.set()

    async def close_port_once_drained() -> None:
        await stopping.wait()
        drained = asyncio.create_task(app.drain())
        await asyncio.wait([drained, models_task], return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        http.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    tenants = TenantsWatcher(state.config.auth, state.update_keys)
    loop.add_signal_handler(signal.SIGHUP, tenants.request_reload)
    models_task.add_done_callback(lambda _: stopping.set())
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
