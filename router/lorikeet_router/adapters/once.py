"""Work that is done once, however many ask for it."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Once(Generic[K, V]):
    """Shares a run of `work` among all who wait for a key, and remembers the most recently used results.

    A failure goes to those who were waiting, and is then forgotten.
    """

    def __init__(self, work: Callable[[K], Coroutine[None, None, V]], capacity: int) -> None:
        self._work = work
        self._capacity = capacity
        self._running: dict[K, asyncio.Task[V]] = {}
        self._results: OrderedDict[K, V] = OrderedDict()

    async def get(self, key: K) -> V:
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        task = self._running.get(key)
        if task is None:
            task = self._running[key] = asyncio.create_task(self._work(key))
            task.add_done_callback(lambda _: self._settle(key))
        await asyncio.wait([task])  # unlike a plain await, this leaves the task running if we are cancelled
        return task.result()

    def forget(self, key: K) -> None:
        self._results.pop(key, None)

    def _settle(self, key: K) -> None:
        task = self._running.pop(key)
        if task.cancelled() or task.exception() is not None:
            return
        self._results[key] = task.result()
        if len(self._results) > self._capacity:
            self._results.popitem(last=False)
