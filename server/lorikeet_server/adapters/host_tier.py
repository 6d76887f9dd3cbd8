"""Packed adapters in the host's memory, so that one which left the device comes back in a single copy."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from lorikeet_server.adapters.loader import LoadedAdapter


class HostTier:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._used = 0
        self._held: OrderedDict[Hashable, LoadedAdapter] = OrderedDict()  # longest unused first
        self._lock = threading.Lock()

    def fetch(self, key: Hashable, from_disk: Callable[[], LoadedAdapter]) -> LoadedAdapter:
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


def _cost(adapter: LoadedAdapter) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (adapter.size_bytes - 1).bit_length()
