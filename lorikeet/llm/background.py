"""Runs a model's runtime on a background thread, for callers that block and may have a loop of their own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

import uvloop

from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import InvalidRequestError, LaunchError, RequestError
from lorikeet_router.runtime import ModelRuntime

T = TypeVar("T")

_TICK_SECONDS = 0.1
_STOP_SECONDS = 30


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """The loop of all models in this process. gRPC's asyncio client doesn't support several at once."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lorikeet", daemon=True).start()
    return loop


class BackgroundRuntime:
    """A `ModelRuntime` that runs from construction to `close`."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._pid = os.getpid()
        self._runtime: ModelRuntime | None = None
        self._why_stopped = "the LLM is closed; make a new one"
        self._stopped = threading.Event()
        started = Future[None]()
        self._life = asyncio.run_coroutine_threadsafe(self._live(config, started), _shared_loop())
        try:
            wait([started, self._life], return_when="FIRST_COMPLETED")
        except BaseException:
            self.close()
            raise
        if not started.done():
            self._life.result()
            raise RuntimeError(self._why_stopped)

    async def _live(self, config: RuntimeConfig, started: Future[None]) -> None:
        try:
            async with ModelRuntime.start(config) as self._runtime:
                started.set_result(None)
                await asyncio.wait([self._runtime.engine_task])
        except LaunchError as error:
            self._why_stopped = str(error)
        finally:
            self._runtime = None
            self._stopped.set()

    @property
    def runtime(self) -> ModelRuntime:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "an LLM can't be used after a fork; use threads, or start processes by 'spawn'"
            )
        if self._runtime is None:
            raise RuntimeError(self._why_stopped)
        return self._runtime

    def run(self, work: Coroutine[Any, Any, T], tick: Callable[[], object]) -> T:
        """Run `work` on the loop, and call `tick` on this thread meanwhile. An interruption cancels it."""
        future = asyncio.run_coroutine_threadsafe(work, _shared_loop())
        try:
            while not wait([future], _TICK_SECONDS).done:
                tick()
            tick()
            return future.result()
        except RequestError as error:
            raise (ValueError if isinstance(error, InvalidRequestError) else RuntimeError)(
                str(error)
            ) from None
        finally:
            future.cancel()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._life.cancel()
        # The garbage collector may call this on the loop's own thread, which must not wait for itself.
        if threading.current_thread().name != "lorikeet":
            self._stopped.wait(_STOP_SECONDS)
