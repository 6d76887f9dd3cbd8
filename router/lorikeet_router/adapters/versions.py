"""Which version a place serves right now: after a change, during a rewrite, and in an outage."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage.downloads import Downloads
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.location import Listing, Location, OutageError, RateLimitError, RewrittenError
from lorikeet_router.storage.transfer import in_time, retried
from lorikeet_router.utils.fair_share import FairSemaphore
from lorikeet_router.utils.single_flight import SingleFlight

logger = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

PATIENCE_WITH_A_COPY = 3.0  # seconds that a look may take when there is a copy to serve instead
_REMEMBERED = 16384  # about a kilobyte each; a forgotten one is only looked up again
_LOOKS_AT_ONCE = 32  # at the hub and S3
_TRIES = 4  # to find the files at rest


class _Answer(NamedTuple):
    listing: Listing | None
    order: int  # a look that started later has a higher one


@dataclass(slots=True, eq=False)
class _State:
    """What is known about one place."""

    place: Location
    adapter_id: str
    seen: _Answer | None = None  # the version to serve
    expires_at: float = 0.0  # of `seen`, by the monotonic clock
    served: _Answer | None = None  # the last one whose files reached the cache
    looks: int = 0  # at a folder, counted as they start
    looking: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))


class Versions:
    def __init__(self, downloads: Downloads, quiet_seconds: float) -> None:
        self._downloads = downloads
        self._quiet_seconds = quiet_seconds
        self._states: OrderedDict[tuple[str, Location], _State] = OrderedDict()
        self._loaded: OrderedDict[str, _Answer] = OrderedDict()  # by target and by location
        self._order = itertools.count(1)
        self._looks = FairSemaphore(_LOOKS_AT_ONCE)
        self._refreshing = SingleFlight(self._refresh, capacity=0)

    async def current(
        self, adapter_id: str, place: Location, held: ExitStack, fresh: bool = False
    ) -> AdapterFiles | None:
        """Return the place's version, in the disk cache. None if there is nothing at the place."""
        state = self._states.get((adapter_id, place)) or _State(place, adapter_id)
        remember(self._states, (adapter_id, place), state)
        try:
            return await (self._load(state, held) if fresh else self._request(state, held))
        except AdapterNotFoundError as error:
            if not isinstance(error, OutageError):
                await self._close(state)
            raise

    def knows(self, adapter_id: str, place: Location) -> bool:
        """Whether the place's last answer is still trusted."""
        state = self._states.get((adapter_id, place))
        return state is not None and state.seen is not None and time.monotonic() < state.expires_at

    def forget(self, adapter_id: str, only_misses: bool = False) -> None:
        for key, state in [item for item in self._states.items() if item[0][0] == adapter_id]:
            if not (only_misses and state.seen and state.seen.listing):
                del self._states[key]

    async def _load(self, state: _State, held: ExitStack) -> AdapterFiles | None:
        """Serve what the place holds at this moment, or fail."""
        order = next(self._order)
        answer = _Answer(listing := await self._look(state.place), order)
        if listing is not None:
            if lack := listing.lack():
                raise lack
            if listing.cut_short:
                raise RewrittenError("its files are only partly written; try again when they are whole")
            await self._downloads.fetch(state.place, listing, held)
            if listing.source != "hub" and await self._look(state.place) != listing:  # a commit can't change
                raise RewrittenError
            for key in (listing.target, listing.location):
                if key not in self._loaded or self._loaded[key].order < order:
                    remember(self._loaded, key, answer)
        self._trust(state, answer, state.place.trusted_seconds)
        return await self._serve(state, answer, held)

    async def _request(self, state: _State, held: ExitStack) -> AdapterFiles | None:
        for _ in range(_TRIES):
            with suppress(RewrittenError):
                try:
                    if not self._outdated(answer := await self._answer(state)):
                        return await self._serve(state, self._updated(answer), held)
                except OutageError as error:
                    if (copy := await self._copy(state)) is None:
                        raise
                    self._fall_back(state, copy, error)
                    return await self._serve(state, copy, held)
        raise RewrittenError

    async def _answer(self, state: _State) -> _Answer:
        if state.seen and time.monotonic() < state.expires_at and not self._outdated(state.seen):
            return state.seen
        # Requests share only a look at a folder that is yet to start, as a running one may miss a moved link.
        return await self._refreshing.get((state, state.looks))

    async def _serve(self, state: _State, answer: _Answer, held: ExitStack) -> AdapterFiles | None:
        place, listing, files = state.place, answer.listing, None
        if listing is not None:
            try:
                with ExitStack() as attempt:
                    folder = await self._downloads.fetch(place, listing, attempt)
                    held.push(attempt.pop_all())
            except RewrittenError:
                state.expires_at = 0.0
                if state.served is not None and self._updated(state.served).listing == listing:
                    state.served = None  # it has left both the cache and its source
                raise
            files = AdapterFiles(listing.source, folder, listing.version, listing.private)
        last = state.served
        if last is None or last.order < answer.order:
            state.served = answer
            if listing is not None and (last is None or last.listing != listing):
                logger.info(
                    "The adapter %r is at version %s (%s)", state.adapter_id, listing.version, listing.source
                )
            if place.address is not None and answer.order:
                await self._downloads.note(place.address, listing)
        return files

    async def _refresh(self, key: tuple[_State, int]) -> _Answer:
        state, place = key[0], key[0].place
        has_copy = (copy := await self._copy(state)) is not None and (not place.remote or bool(copy.listing))
        async with state.looking.slot():
            state.looks += not place.remote
            order = next(self._order)
            listing = await self._look(place, has_copy)
        served = state.served and self._updated(state.served)
        last, loaded = served and served.listing, listing and self._loaded.get(listing.location)
        if listing is None or listing == last or (loaded and listing == loaded.listing):
            return self._trust(state, _Answer(listing, order), place.trusted_seconds)
        # Files are written one by one, so a version counts only once they have all been at rest for a while.
        age = time.time() - listing.written_at
        if served and last and last.target == listing.target:
            # An upload over older files can be slow, and all of the promised time can go to that.
            overwritten = last.location == listing.location
            rest = max(self._quiet_seconds, place.trusted_seconds if overwritten else 0)
            if 0 <= age < rest:
                return self._trust(state, served, min(rest - age, place.trusted_seconds))
        if age < self._quiet_seconds:
            await asyncio.sleep(self._quiet_seconds - max(age, 0))  # the source's clock may be ahead
            if await self._look(place, has_copy) != listing:
                raise RewrittenError
        if lack := listing.lack():
            state.served = None
            raise lack
        return self._trust(state, _Answer(listing, order), place.trusted_seconds)

    async def _look(self, place: Location, has_copy: bool = False) -> Listing | None:
        async def look() -> Listing | None:
            if not place.remote:
                return await place.look()
            async with self._looks.slot():
                return await place.look()

        if has_copy:
            return await in_time(look(), PATIENCE_WITH_A_COPY)
        # A rate limit is left to the caller, which may have a token to try first.
        return await retried(
            lambda: in_time(look()), lambda error: place.remote and not isinstance(error, RateLimitError)
        )

    async def _copy(self, state: _State) -> _Answer | None:
        """Return the answer that stands in an outage. What took a token has none."""
        address = state.place.address
        if address is None and state.place.remote:
            return None
        copy = state.served
        if copy is None and address and (noted := await self._downloads.recall(address)):
            copy = _Answer(noted, 0)
        return None if copy is None or self._outdated(copy) else self._updated(copy)

    def _fall_back(self, state: _State, copy: _Answer, error: OutageError) -> None:
        if copy.listing is not None:
            logger.warning(
                "The adapter %r is served from the cache, at version %s, as its source can't be asked: %s",
                *(state.adapter_id, copy.listing.version, str(error).partition(";")[0]),
            )
        state.seen = copy
        state.expires_at = time.monotonic() + max(state.place.trusted_seconds, error.retry_after or 0)

    async def _close(self, state: _State) -> None:
        """Forget a refused place, as an outage must not reopen what its owner has closed."""
        state.seen = state.served = None
        if state.place.address is not None:
            await self._downloads.note(state.place.address, None)

    def _trust(self, state: _State, answer: _Answer, seconds: float) -> _Answer:
        if state.seen is None or state.seen.order <= answer.order or not state.expires_at:
            state.seen = answer
        state.expires_at = time.monotonic() + seconds
        return answer

    def _outdated(self, answer: _Answer) -> bool:
        """Whether a load has since needed a token for what this answer took to be public."""
        old, new = answer.listing, self._updated(answer).listing
        return old is not None and new is not None and new.private and not old.private

    def _updated(self, answer: _Answer) -> _Answer:
        """Return the answer, or else what an explicit load has since found at the same place."""
        if (old := answer.listing) is not None:
            for key in (old.target, old.location):
                if (loaded := self._loaded.get(key)) and loaded.listing and loaded.order > answer.order:
                    answer = _Answer(replace(loaded.listing, target=old.target), loaded.order)
        return answer


def remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    """Store a value as the newest in a bounded map."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
