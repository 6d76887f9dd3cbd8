"""Tracks which disk cache entries this process needs, and for which tenants. An entry has one lease."""

import resource
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lorikeet_router.storage.disk import DiskError, in_background
from lorikeet_router.storage.disk_cache import FileLock, lease_of, size_of
from lorikeet_router.utils.fair_share import current_tenant
from lorikeet_router.utils.sizes import format_size

# A tenant may hold this many times the room that it leaves. That is 3/4 of the cache if it is alone.
_SHARE = 3


@dataclass(slots=True)
class _Lease:
    size: int
    lock: FileLock | None = None
    holders: Counter[str] = field(default_factory=Counter)  # by tenant
    locking: int = 0  # the holders that need the lock


class Leases:
    """The leases of one cache. Only `in_use` blocks, and the cache calls it on its own threads."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._leases: dict[Path, _Lease] = {}
        self._closing: dict[Path, FileLock] = {}
        # A lock is an open file. Loaded names can be thousands, so beyond this they go without one.
        self._spare_locks = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4

    def retain(self, folder: Path) -> Callable[[], None]:
        """Keep this process from evicting the entry, and return the function that ends that."""
        lease, tenant = self._leases.setdefault(folder, _Lease(size_of(folder))), current_tenant.get()
        lease.holders[tenant] += 1
        return partial(self._release, folder, tenant, locking=False)

    def acquire(self, folder: Path) -> tuple[FileLock, Callable[[], None]]:
        """Like `retain`, and also return the lock to take, which keeps other processes from evicting it."""
        self.retain(folder)
        lease = self._leases[folder]
        lease.locking += 1
        if lease.lock is None:
            lease.lock = lease_of(folder)
            self._spare_locks -= 1
        return lease.lock, partial(self._release, folder, current_tenant.get(), locking=True)

    def check_share(self, folder: Path) -> None:
        """Refuse a tenant one more entry if that would leave too little of the cache to the others."""
        if not (tenant := current_tenant.get()) or folder in self._leases:
            return
        own = sum(lease.size for lease in self._leases.values() if tenant in lease.holders)
        left = self._budget - size_of(folder) - sum(lease.size for lease in self._leases.values())
        if own and own + size_of(folder) > _SHARE * left:
            raise DiskError(
                f"your adapters in use take {format_size(own)} of the disk cache, and the rest is kept for "
                "other tenants; try again, or start the server with a larger --adapter-cache-size"
            )

    def in_use(self, folder: Path) -> bool:
        if lock := self._closing.get(folder):
            lock.close()  # or our own lock would pass for another process's
        return folder in self._leases

    def _release(self, folder: Path, tenant: str, locking: bool) -> None:
        lease = self._leases[folder]
        lease.holders -= Counter([tenant])
        lease.locking -= locking
        if lease.lock and not lease.locking and (not lease.holders or self._spare_locks < 0):
            lock = self._closing[folder] = lease.lock
            lease.lock = None
            self._spare_locks += 1
            in_background(partial(self._close, folder, lock))
        if not lease.holders:
            del self._leases[folder]

    def _close(self, folder: Path, lock: FileLock) -> None:
        lock.close()
        if self._closing.get(folder) is lock:
            self._closing.pop(folder, None)
