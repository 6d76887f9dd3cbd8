"""Runs blocking file-system calls on threads of their own, with a deadline.

A call on a stalled volume can't be interrupted. In a ThreadPoolExecutor it would keep the process from
exiting, so each volume gets a few daemon threads instead.
"""

import asyncio
import io
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from lorikeet_router.errors import AdapterError
from lorikeet_router.utils.fair_share import FairSemaphore

T = TypeVar("T")

DEADLINE_SECONDS = 15.0
_THREADS = 8

_idle_threads: list[SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = []  # the inbox of each


class DiskError(AdapterError):
    """The disk cache is full, stalled, locked or can't be written. No adapter is at fault."""

    retry_after: float | None = 10.0


class Disk:
    """The threads for one volume, shared fairly among tenants."""

    def __init__(self, stalled: Callable[[], AdapterError]) -> None:
        self._stalled = stalled
        self._threads = FairSemaphore(_THREADS)

    async def run(self, call: Callable[[], T], extra_seconds: float = 0.0) -> T:
        """Return the call's result, or raise the volume's error at the deadline."""
        try:
            async with asyncio.timeout(DEADLINE_SECONDS + extra_seconds):
                return await self._run(call)
        except TimeoutError:
            raise self._stalled() from None

    async def _run(self, call: Callable[[], T]) -> T:
        release, loop = await self._threads.acquire(), asyncio.get_running_loop()

        def free_slot(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(release)

        done = in_background(call)
        done.add_done_callback(free_slot)  # when the thread returns, which may be long after the deadline
        try:
            return await asyncio.wrap_future(done)
        except asyncio.CancelledError:
            done.add_done_callback(_close_unclaimed_file)
            raise


async def on_own_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that is stuck holds up neither other calls nor the exit."""
    return await asyncio.wrap_future(in_background(call))


def in_background(call: Callable[[], T]) -> Future[T]:
    """Start the call on a daemon thread at once, with no deadline and no limit on threads."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="disk", daemon=True).start()
    inbox.put((call, done))
    return done


def _work(inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]]]) -> None:
    while True:
        call, done = inbox.get()
        try:
            done.set_result(call())
        except Exception as error:
            done.set_exception(error)
        del call, done
        _idle_threads.append(inbox)


def _close_unclaimed_file(done: Future[Any]) -> None:
    if done.exception() is None and isinstance(file := done.result(), io.IOBase):
        in_background(file.close)
