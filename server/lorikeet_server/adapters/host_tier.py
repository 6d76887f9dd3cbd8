"""An LRU cache of packed adapters in host memory, from which one returns to the GPU in a single copy.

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
            if key not in self._held and _cost(adapter) <= self._budget:
                self._held[key] = adapter
                self._used += _cost(adapter)
                while self._used > self._budget:
                    self._used -= _cost(self._held.popitem(last=False)[1])
        return adapter

    def held(self) -> list[Key]:
        with self._lock:
            return list(self._held)

    def drop(self, key: Key) -> None:
        with self._lock:
            if key in self._held:
                self._used -= _cost(self._held.pop(key))


def _cost(adapter: LoadedAdapter) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (adapter.size_bytes - 1).bit_length()
