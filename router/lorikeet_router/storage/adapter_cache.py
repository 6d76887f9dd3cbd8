"""Copies versions of adapters into the disk cache. Concurrent requests share one download.

Local adapters are copied too. A shard may read an adapter at any time until its last request ends, and by
then its owner may have rewritten the folder.
"""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from lorikeet_router.errors import AdapterError
from lorikeet_router.storage.disk import Disk, DiskError, in_background
from lorikeet_router.storage.disk_cache import DiskCache, FileLock
from lorikeet_router.storage.files import ADAPTER_WEIGHTS, AdapterFiles
from lorikeet_router.storage.leases import Leases
from lorikeet_router.storage.location import Listing, Location, OutageError
from lorikeet_router.storage.transfer import DownloadSlot, save
from lorikeet_router.utils.fair_share import FairSemaphore
from lorikeet_router.utils.single_flight import SingleFlight
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")

LINGER_SECONDS = 5.0  # for which a download outlasts its last request, so that a client's retry finds it
LOCK_SECONDS = 10.0  # for which another process's lock is waited for
OPTIONAL_SECONDS = 1.0  # for which a request waits for disk work that it can do without
_LOAD_LISTING_SECONDS = 3.0
_POLL_SECONDS = 0.05
_COPIES_AT_ONCE = 8  # from folders
_SLOWEST_WRITE = 4 << 20  # bytes per second; a slower disk counts as stalled
_MAX_TEXT_BYTES = 64 << 20  # these files are read whole; the largest tokenizers have half of it


@dataclass(frozen=True, slots=True)
class _Download:
    listing: Listing
    location: Location = field(compare=False)  # any location that has listed the version can supply it


class AdapterCache:
    def __init__(
        self,
        folder: Path,
        *,
        budget: int,
        max_adapter_size: int,
        max_downloads: int,
        download_timeout: float,
        is_resident: Callable[[Path], bool],
    ) -> None:
        """`is_resident` says whether the adapter pool holds the adapter of a folder in this cache."""
        self._leases = Leases(budget)
        self._budget = budget
        self._max_adapter_size = max_adapter_size
        self._download_timeout = download_timeout
        self._is_resident = is_resident
        self._entries = DiskCache(folder, budget, self._leases.in_use)
        # Long writes have threads of their own, so that they don't hold up requests for cached adapters.
        self._reads, self._writes = Disk(_stalled), Disk(_stalled)
        self._remote_slots = FairSemaphore(max_downloads)
        self._local_slots = FairSemaphore(_COPIES_AT_ONCE)
        self._making_room = FairSemaphore(1)
        self._running = SingleFlight(self._download, capacity=0, linger=LINGER_SECONDS)
        self._overdue: set[asyncio.Task[None]] = set()  # optional work that nobody waits for any more

    async def fetch(self, location: Location, listing: Listing, leases: ExitStack) -> Path:
        """Return the folder with the listed files, which stays until `leases` is closed."""
        self._check_sizes(listing)
        folder = self._entries.folder(listing)
        if not (resident := self._is_resident(folder)):
            self._leases.check_share(folder)
        lease, release = self._leases.acquire(folder)
        leases.callback(release)
        provide = partial(self._provide, _Download(listing, location), lease)
        # A resident adapter needs its files again only if it leaves the pool before the request ends.
        await (self._optionally(provide) if resident else provide())
        return folder

    def retain(self, files: AdapterFiles) -> Callable[[], None]:
        """Keep a version that is leased now from being evicted, and return the function that ends that."""
        return self._leases.retain(files.folder)

    async def load_listing(self, address: str) -> Listing | None:
        """Return the version last served from an address, if the cache still has it."""
        with suppress(DiskError, TimeoutError):
            async with asyncio.timeout(_LOAD_LISTING_SECONDS):
                return await self._reads.run(partial(self._entries.load_listing, address))
        return None

    async def save_listing(self, address: str, listing: Listing | None) -> None:
        """Record the version served from an address, for an outage after a restart. None erases it."""

        async def write() -> None:
            with _disk_faults_explained():
                await self._writes.run(partial(self._entries.save_listing, address, listing))

        await self._optionally(write)

    def _check_sizes(self, listing: Listing) -> None:
        for file in listing.files:
            if file.name not in ADAPTER_WEIGHTS and file.size > _MAX_TEXT_BYTES:
                raise AdapterError(
                    f"its {file.name} has {format_size(file.size)}, and may have at most "
                    f"{format_size(_MAX_TEXT_BYTES)}; save the adapter again"
                )
        if listing.size > self._max_adapter_size:
            raise AdapterError(
                f"its files have {format_size(listing.size)}, and may have at most "
                f"{format_size(self._max_adapter_size)}; start the server with a larger "
                "--max-adapter-size"
            )

    async def _optionally(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start work that may fail, and wait briefly for it, unless earlier such work is still stuck."""

        async def attempt() -> None:
            with suppress(AdapterError):
                await work()

        task = asyncio.create_task(attempt())
        try:
            await asyncio.wait([task], timeout=_POLL_SECONDS if self._overdue else OPTIONAL_SECONDS)
        finally:
            if not task.done():
                self._overdue.add(task)
                task.add_done_callback(self._overdue.discard)

    async def _provide(self, download: _Download, lease: FileLock) -> None:
        with _disk_faults_explained():
            if not await self._evicting(download.listing, partial(self._lease, download.listing, lease)):
                await self._running.get(download)

    async def _lease(self, listing: Listing, lease: FileLock) -> bool:
        """Take the entry's lease, and return whether its files are there already."""

        def take() -> bool | None:
            return self._entries.has(listing) if lease.take() else None

        # A closed lease can't be taken: its requests have ended, and this is optional work left over.
        return await _once_unlocked(partial(self._reads.run, lambda: lease.closed or take()))

    async def _download(self, download: _Download) -> None:
        listing, seconds = download.listing, self._download_timeout
        if listing.size > self._budget:
            raise AdapterError(
                f"it has {format_size(listing.size)}, and the disk cache "
                f"{format_size(self._budget)}; "
                "start the server with a larger --adapter-cache-size"
            )
        lease, release = self._leases.acquire(self._entries.folder(listing))  # the requests may end first
        try:
            async with asyncio.timeout(seconds):
                await self._lease(listing, lease)
                await self._evicting(listing, partial(self._claim_and_fill, download))
        except TimeoutError:
            raise OutageError(
                f"it didn't arrive within {seconds:g} seconds; try again, "
                "or start the server with a longer --adapter-download-timeout"
            ) from None
        finally:
            release()

    async def _evicting(self, listing: Listing, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work. While the disk is full and has idle copies, evict some and try again."""
        size = max(listing.size, 1)
        while True:
            try:
                return await work()
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not is_full or not await self._writes.run(partial(self._entries.evict, size)):
                    raise
                size *= 2

    async def _claim_and_fill(self, download: _Download) -> None:
        listing, claim = download.listing, self._entries.claim(download.listing)
        slots = self._remote_slots if download.location.remote else self._local_slots
        try:
            with closing(DownloadSlot(slots)) as slot:
                await slot.renew()  # first, so that those in the queue take no room and no open file
                while not await self._reads.run(claim.take):
                    slot.close()
                    await asyncio.sleep(_POLL_SECONDS)  # another server is at it
                if not await self._reads.run(partial(self._entries.has, listing)):
                    await self._fill(download, claim, slot)
        finally:
            # This runs even if we are cancelled, and after any write that is still in progress.
            cleanup = asyncio.wrap_future(
                in_background(partial(claim.close, partial(self._entries.abandon, listing)))
            )
            try:
                await asyncio.wait([cleanup], timeout=OPTIONAL_SECONDS)
            finally:
                cleanup.cancel()

    async def _fill(self, download: _Download, claim: FileLock, slot: DownloadSlot) -> None:
        listing = download.listing

        async def write(call: Callable[[], T]) -> T:
            return await self._writes.run(partial(claim.guard, call), listing.size / _SLOWEST_WRITE)

        async def begin() -> Path | None:
            async with self._making_room.slot():  # so that a lock that is taken is another process's
                return await write(partial(self._entries.begin, listing))

        folder = await _once_unlocked(begin)
        for file in listing.files:
            await save(partial(download.location.read, listing, file), file, folder / file.name, write, slot)
        await write(partial(self._entries.finish, listing))


async def _once_unlocked(attempt: Callable[[], Awaitable[T | None]]) -> T:
    """Repeat an attempt that returns None while another process holds a lock."""
    for _ in range(round(LOCK_SECONDS / _POLL_SECONDS)):
        if (result := await attempt()) is not None:
            return result
        await asyncio.sleep(_POLL_SECONDS)
    logger.warning("Another process has held a lock in the adapter cache for %g seconds", LOCK_SECONDS)
    raise DiskError(
        "the server's disk cache is locked by another process; try again, "
        "or have the operator end that process or give another --adapter-cache"
    )


def _stalled() -> DiskError:
    logger.warning("The disk of the adapter cache doesn't answer")
    return DiskError(
        "the disk of the server's cache doesn't answer; try again, "
        "or have the operator check the volume of --adapter-cache"
    )


@contextmanager
def _disk_faults_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("The adapter cache can't be written: %s", error)  # only the log gets the path
        raise DiskError(
            f"the server can't write its disk cache ({error.strerror}); the operator should make room, "
            "or give another --adapter-cache"
        ) from error
