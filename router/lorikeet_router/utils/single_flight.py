"""Single flight: concurrent callers with the same key share one run of the work."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(slots=True)
class _Run(Generic[V]):
    task: asyncio.Task[V]
    waiters: int = 0
    expiry: asyncio.TimerHandle | None = None  # set while nobody waits


class SingleFlight(Generic[K, V]):
    """Shares a run of `work` among all who wait for a key, and remembers the most recently used results.

    A failure goes to those who were waiting, and is then forgotten. A run that nobody has waited for during
    `linger` seconds is cancelled. The delay lets a client that timed out find its work again when it retries.
    """

    def __init__(
        self, work: Callable[[K], Coroutine[None, None, V]], capacity: int, linger: float = 0.0
    ) -> None:
        self._work = work
        self._linger = linger
        self._running: dict[K, _Run[V]] = {}
        self._results: LRUCache[K, V] = LRUCache(capacity)

    async def get(self, key: K) -> V:
        if key in self._results:
            return self._results[key]
        if (run := self._running.get(key)) is None:
            run = self._running[key] = _Run(asyncio.create_task(self._work(key)))
            run.task.add_done_callback(lambda _: self._settle(key, run))
        if run.expiry is not None:
            run.expiry.cancel()
        run.waiters += 1
        try:
            await asyncio.wait([run.task])  # unlike a plain await, this doesn't pass our cancellation on
        finally:
            run.waiters -= 1
            if not run.waiters and not run.task.done():
                run.expiry = asyncio.get_running_loop().call_later(self._linger, self._abandon, key, run)
        return run.task.result()

    def forget(self, key: K) -> None:
        self._results.pop(key, None)

    def _abandon(self, key: K, run: _Run[V]) -> None:
        if run.task.cancel():
            del self._running[key]  # now, so that a later caller starts a new run

    def _settle(self, key: K, run: _Run[V]) -> None:
        failed = run.task.cancelled() or run.task.exception() is not None
        if self._running.get(key) is not run:
            return
        del self._running[key]
        if not failed and self._results.maxsize:
            self._results[key] = run.task.result()
