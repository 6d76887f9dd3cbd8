"""Tracks which version each location serves: after a change, during a rewrite, and in an outage.

A request uses the location's last listing until its TTL ends. A changed listing counts only once its files
have stopped changing, and until then the previous version is served. An explicit load skips both waits.
"""

import asyncio
import itertools
import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import LRUCache

from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage.adapter_cache import AdapterCache
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.hub import HubFolder
from lorikeet_router.storage.location import Listing, Location, OutageError, RateLimitError, RewrittenError
from lorikeet_router.storage.transfer import with_retries, with_timeout
from lorikeet_router.utils.fair_share import FairSemaphore
from lorikeet_router.utils.single_flight import SingleFlight

logger = logging.getLogger(__name__)


TIMEOUT_WITH_FALLBACK = 3.0  # seconds for a listing, when a cached version can be served instead
MAX_CACHED = 16384  # locations, about a kilobyte each; an evicted one is listed again
_MAX_REMOTE_LOOKUPS = 32  # at once, for the hub and S3 together
_TRIES = 4  # attempts to list and copy files that keep changing


class _Lookup(NamedTuple):
    """The result of listing a location's files once."""

    listing: Listing | None  # None if the location holds nothing
    serial: int  # a lookup that started later has a higher one; 0 for one saved by an earlier run


@dataclass(slots=True, eq=False)
class _State:
    """What is known about one location."""

    location: Location
    adapter_id: str
    latest: _Lookup | None = None  # the version to serve
    expires_at: float = 0.0  # of `latest`, by the monotonic clock
    served: _Lookup | None = None  # the last lookup whose files reached the cache
    started: int = 0  # counts the lookups of a local folder
    lock: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))


class Versions:
    """Decides which version of a location's files a request gets, and has it copied to the disk cache."""

    def __init__(self, cache: AdapterCache, quiet_seconds: float) -> None:
        self._cache = cache
        self._quiet_seconds = quiet_seconds
        self._states: LRUCache[tuple[str, Location], _State] = LRUCache(MAX_CACHED)
        # The results of explicit loads, by target and by location, so a load affects every id for its files.
        self._loaded: LRUCache[str, _Lookup] = LRUCache(MAX_CACHED)
        self._serials = itertools.count(1)
        self._slots = FairSemaphore(_MAX_REMOTE_LOOKUPS)
        self._refreshing = SingleFlight(self._refresh, capacity=0)

    async def current(
        self, adapter_id: str, location: Location, leases: ExitStack, fresh: bool = False
    ) -> AdapterFiles | None:
        """Return the location's version, copied to the disk cache, or None if the location holds nothing."""
        if (state := self._states.get((adapter_id, location))) is None:
            state = self._states[adapter_id, location] = _State(location, adapter_id)
        try:
            return await (self._load(state, leases) if fresh else self._request(state, leases))
        except AdapterNotFoundError as error:
            if not isinstance(error, OutageError):
                await self._revoke(state)
            raise

    def is_cached(self, adapter_id: str, location: Location) -> bool:
        """Whether the location's last listing is within its TTL."""
        state = self._states.get((adapter_id, location))
        return state is not None and state.latest is not None and time.monotonic() < state.expires_at

    def invalidate(self, adapter_id: str, only_misses: bool = False) -> None:
        """Drop an id's cached listings, or with `only_misses` just those that found no adapter."""
        for key in [key for key in self._states if key[0] == adapter_id]:
            if not (only_misses and (latest := self._states[key].latest) and latest.listing):
                del self._states[key]

    def forget(self, location: Location) -> None:
        """Drop what is known about a location, under every spelling of its id."""
        for key in [key for key in self._states if key[1] == location]:
            del self._states[key]

    async def _load(self, state: _State, leases: ExitStack) -> AdapterFiles | None:
        """Serve what the location holds at this moment, or fail."""
        serial = next(self._serials)
        lookup = _Lookup(listing := await self._list_files(state), serial)
        if listing is not None:
            if error := listing.validate():
                raise error
            if listing.truncated:
                raise RewrittenError("its files are only partly written; try again when they are whole")
            await self._cache.fetch(state.location, listing, leases)
            if listing.source != "hub" and await self._list_files(state) != listing:  # a commit can't change
                raise RewrittenError
            for key in (listing.target, listing.location):
                if key not in self._loaded or self._loaded[key].serial < serial:
                    self._loaded[key] = lookup
        self._remember(state, lookup, state.location.ttl)
        return await self._serve(state, lookup, leases)

    async def _request(self, state: _State, leases: ExitStack) -> AdapterFiles | None:
        """Serve an ordinary request. Retry if the files change, and use the cached version in an outage."""
        for _ in range(_TRIES):
            with suppress(RewrittenError):
                try:
                    if not self._became_private(lookup := await self._lookup(state)):
                        return await self._serve(state, self._superseded(lookup), leases)
                except OutageError as error:
                    if (fallback := await self._fallback(state)) is None:
                        raise
                    self._fall_back(state, fallback, error)
                    return await self._serve(state, fallback, leases)
        raise RewrittenError

    async def _lookup(self, state: _State) -> _Lookup:
        if state.latest and time.monotonic() < state.expires_at and not self._became_private(state.latest):
            return state.latest
        # Requests share a local lookup only before it starts, since a running one may miss a moved symlink.
        return await self._refreshing.get((state, state.started))

    async def _serve(self, state: _State, lookup: _Lookup, leases: ExitStack) -> AdapterFiles | None:
        """Copy a lookup's files to the disk cache, lease them, and record that version as served."""
        location, listing, files = state.location, lookup.listing, None
        if listing is not None:
            try:
                with ExitStack() as attempt:
                    folder = await self._cache.fetch(location, listing, attempt)
                    leases.push(attempt.pop_all())
            except RewrittenError:
                state.expires_at = 0.0
                if state.served is not None and self._superseded(state.served).listing == listing:
                    state.served = None  # it has left both the cache and its source
                raise
            files = AdapterFiles(listing.source, folder, listing.version, listing.private)
        last = state.served
        if last is None or last.serial < lookup.serial:
            state.served = lookup
            if listing is not None and (last is None or last.listing != listing):
                # The shard's warnings know an adapter only by its folder.
                logger.info(
                    "The adapter %r is at version %s (%s), cached in %s",
                    *(state.adapter_id, listing.version, listing.source, folder),
                )
            if location.address is not None and lookup.serial:
                await self._cache.save_listing(location.address, listing)
        return files

    async def _refresh(self, key: tuple[_State, int]) -> _Lookup:
        """List the location again, and decide whether a changed listing replaces the served version yet."""
        state, location = key[0], key[0].location
        has_fallback = (fallback := await self._fallback(state)) is not None and (
            not location.remote or bool(fallback.listing)
        )
        async with state.lock.slot():
            state.started += not location.remote
            serial = next(self._serials)
            listing = await self._list_files(state, has_fallback)
        served = state.served and self._superseded(state.served)
        last, loaded = served and served.listing, listing and self._loaded.get(listing.location)
        if listing is None or listing == last or (loaded and listing == loaded.listing):
            return self._remember(state, _Lookup(listing, serial), location.ttl)
        # Files are written one by one, so a version counts only once none has changed for a while.
        age = time.time() - listing.written_at
        if served and last and last.target == listing.target:
            # An upload over older files can be slow, so it gets the whole refresh interval.
            overwritten = last.location == listing.location
            rest = max(self._quiet_seconds, location.ttl if overwritten else 0)
            if 0 <= age < rest:
                return self._remember(state, served, min(rest - age, location.ttl))
        if age < self._quiet_seconds:
            await asyncio.sleep(self._quiet_seconds - max(age, 0))  # the source's clock may be ahead
            if await self._list_files(state, has_fallback) != listing:
                raise RewrittenError
        if error := listing.validate():
            state.served = None
            raise error
        return self._remember(state, _Lookup(listing, serial), location.ttl)

    async def _list_files(self, state: _State, has_fallback: bool = False) -> Listing | None:
        location = state.location

        async def list_files() -> Listing | None:
            if not location.remote:
                return await location.list_files()
            async with self._slots.slot():
                if isinstance(location, HubFolder) and not (has_fallback or state.served):
                    return await location.list_new_files()
                return await location.list_files()

        if has_fallback:
            return await with_timeout(list_files(), TIMEOUT_WITH_FALLBACK)
        # A rate limit is left to the caller, which may have a token to try first.
        return await with_retries(
            lambda: with_timeout(list_files()),
            lambda error: location.remote and not isinstance(error, RateLimitError),
        )

    async def _fallback(self, state: _State) -> _Lookup | None:
        """Return the lookup to serve during an outage. A private adapter has none: access needs the hub."""
        address = state.location.address
        if address is None and state.location.remote:
            return None
        fallback = state.served
        if fallback is None and address and (saved := await self._cache.load_listing(address)):
            fallback = _Lookup(saved, 0)
        return None if fallback is None or self._became_private(fallback) else self._superseded(fallback)

    def _fall_back(self, state: _State, fallback: _Lookup, error: OutageError) -> None:
        if fallback.listing is not None:
            logger.warning(
                "The adapter %r is served from the cache, at version %s, as its source can't be asked: %s",
                *(state.adapter_id, fallback.listing.version, str(error).partition(";")[0]),
            )
        state.latest = fallback
        state.expires_at = time.monotonic() + max(state.location.ttl, error.retry_after or 0)

    async def _revoke(self, state: _State) -> None:
        """Forget a location that refused us, so that an outage can't bring a withdrawn adapter back."""
        state.latest = state.served = None
        if state.location.address is not None:
            await self._cache.save_listing(state.location.address, None)

    def _remember(self, state: _State, lookup: _Lookup, seconds: float) -> _Lookup:
        if state.latest is None or state.latest.serial <= lookup.serial or not state.expires_at:
            state.latest = lookup
        state.expires_at = time.monotonic() + seconds
        return lookup

    def _became_private(self, lookup: _Lookup) -> bool:
        """Whether a later load has needed a token for what this lookup found to be public."""
        old, new = lookup.listing, self._superseded(lookup).listing
        return old is not None and new is not None and new.private and not old.private

    def _superseded(self, lookup: _Lookup) -> _Lookup:
        """Return what a later explicit load has found at the same location, or else the lookup itself."""
        if (old := lookup.listing) is not None:
            for key in (old.target, old.location):
                if (loaded := self._loaded.get(key)) and loaded.listing and loaded.serial > lookup.serial:
                    lookup = _Lookup(replace(loaded.listing, target=old.target), loaded.serial)
        return lookup
