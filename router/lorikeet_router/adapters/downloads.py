"""Brings a listed version into the disk cache, once however many ask for it.

Local adapters are copied too. A shard may read an adapter at any time until its last request ends, and by
then its owner may have rewritten the folder.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lorikeet_router.adapters.cache import DiskCache
from lorikeet_router.adapters.files import WEIGHTS
from lorikeet_router.adapters.once import Once
from lorikeet_router.adapters.place import Listing, OutageError, Place
from lorikeet_router.adapters.transfer import Turn, save
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterError
from lorikeet_router.sizes import format_size

logger = logging.getLogger(__name__)

_MAX_TEXT_BYTES = 64 << 20  # these files are read whole; the largest tokenizers have half of it
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Order:
    listing: Listing
    place: Place = field(compare=False)  # any that has listed it can deliver it


class Downloads:
    def __init__(self, config: SourceConfig, cache: DiskCache) -> None:
        self._config = config
        self._cache = cache
        self._turns = asyncio.Semaphore(config.downloads_at_once)
        self._running = Once(self._download, capacity=0)

    async def fetch(self, place: Place, listing: Listing, held: ExitStack) -> Path:
        """Return the folder with the listed files, which stays until `held` is closed."""
        self._check_sizes(listing)
        with _disk_faults_explained():
            if not await self._hold(listing, held):
                await self._running.get(_Order(listing, place))
        return self._cache.folder(listing)

    def _check_sizes(self, listing: Listing) -> None:
        for file in listing.files:
            if file.name not in WEIGHTS and file.size > _MAX_TEXT_BYTES:
                raise AdapterError(
                    f"its {file.name} has {format_size(file.size)}, and may have at most "
                    f"{format_size(_MAX_TEXT_BYTES)}; save the adapter again"
                )
        if listing.size > self._config.max_adapter_bytes:
            raise AdapterError(
                f"its files have {format_size(listing.size)}, and may have at most "
                f"{format_size(self._config.max_adapter_bytes)}; start the server with a larger "
                "--max-adapter-size"
            )

    async def _hold(self, listing: Listing, held: ExitStack) -> bool:
        """Return whether the files are there already."""
        # If we are cancelled meanwhile, the lease ends as its file is collected.
        lease, whole = await asyncio.to_thread(lambda: (self._cache.lease(listing), self._cache.has(listing)))
        held.enter_context(lease)
        return whole

    async def _download(self, order: _Order) -> None:
        listing, seconds = order.listing, self._config.download_seconds
        try:
            with ExitStack() as held:  # its own, since those who asked may hang up
                async with asyncio.timeout(seconds):
                    await self._hold(listing, held)
                    while (claim := await asyncio.to_thread(self._cache.claim, listing)) is None:
                        await asyncio.sleep(_POLL_SECONDS)  # another server is at it
                    held.enter_context(claim)
                    if not await asyncio.to_thread(self._cache.has, listing):
                        await self._fill(order.place, listing)
        except TimeoutError:
            raise OutageError(
                f"it didn't arrive within {seconds:g} seconds; try again, "
                "or start the server with a longer --adapter-download-timeout"
            ) from None

    async def _fill(self, place: Place, listing: Listing) -> None:
        with closing(Turn(self._turns)) as remote_turn:
            turn = None if listing.source == "local" else remote_turn
            if turn is not None:
                await turn.renew()  # first, so that those in the queue take no room
            folder = await asyncio.to_thread(self._cache.begin, listing)
            try:
                for file in listing.files:
                    await save(partial(place.read, listing, file), file, folder / file.name, turn)
                await asyncio.to_thread(self._cache.finish, listing)
            finally:
                await asyncio.to_thread(self._cache.abandon, listing)


@contextmanager
def _disk_faults_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("The adapter cache can't be written: %s", error)  # only the log gets the path
        raise AdapterError(
            f"the server can't write its disk cache ({error.strerror}); the operator should make room, "
            "or give another --adapter-cache"
        ) from error
