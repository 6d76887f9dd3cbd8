"""An LRU cache of packed adapters in host memory, from which one returns to the GPU without being read again.

Its budget is in bytes, which functools' cache can't count, and the shard depends on no package for it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable

from lorikeet_server.adapters.loader import LoadedAdapter

Key = tuple[str, str]  # a folder and a version


class HostTier:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._used = 0
        self._held: OrderedDict[Key, LoadedAdapter] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def fetch(self, key: Key, from_disk: Callable[[], LoadedAdapter]) -> LoadedAdapter:
        with self._lock:
            if key in self._held:
                self._held.move_to_end(key)
                return self._held[key]
        adapter = from_disk()
        with self._lock:
            if key not in self._held and adapter.size_bytes <= self._budget:
                self._held[key] = adapter
                self._used += adapter.size_bytes
                while self._used > self._budget:
                    self._used -= self._held.popitem(last=False)[1].size_bytes
        return adapter

    def held(self) -> list[Key]:
        with self._lock:
            return list(self._held)

    def drop(self, key: Key) -> None:
        with self._lock:
            if key in self._held:
                self._used -= self._held.pop(key).size_bytes
