"""uvicorn as both ports use it, and the port for metrics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from lorikeet.commands.listener import listen, url_of
from lorikeet.config.settings import Settings
from lorikeet_router.api.admin.metrics import metrics_app
from lorikeet_router.api.http.connection import Connection
from lorikeet_router.monitoring.monitor import Monitor

logger = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, patience: int) -> None:
        """`patience` is the seconds for which it waits for open requests once it should exit."""
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=patience,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are handled where the engine can be stopped too

    async def stop(self, serving: asyncio.Task[None]) -> None:
        self.should_exit = True
        await serving


@asynccontextmanager
async def monitored(settings: Settings, monitor: Monitor) -> AsyncIterator[None]:
    """Serves the metrics' port for the length of the block, and then sends the last traces."""
    async with AsyncExitStack() as stack:
        stack.callback(monitor.close)
        if settings.prometheus_port is not None:
            listener = listen(settings.hostname, settings.prometheus_port, "--prometheus-port")
            logger.info("Metrics on %s/metrics", url_of(listener))
            server = HttpServer(metrics_app(monitor.metrics), patience=1)
            stack.push_async_callback(server.stop, asyncio.create_task(server.serve([listener])))
        yield
