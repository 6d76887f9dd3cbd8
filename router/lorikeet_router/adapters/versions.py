"""Which version a place serves right now: after a change, during a rewrite, and in an outage."""

import asyncio
import logging
import time
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from lorikeet_router.adapters.cache import DiskCache
from lorikeet_router.adapters.downloads import Downloads
from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.once import Once
from lorikeet_router.adapters.place import Listing, OutageError, Place, RewrittenError
from lorikeet_router.adapters.transfer import in_time, retried
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterError, AdapterNotFoundError

logger = logging.getLogger(__name__)

_REMEMBERED = 16384  # about a kilobyte each; a forgotten one is only looked up again
_PATIENCE_WITH_A_COPY = 3.0  # seconds that a look may take when there is a copy to serve instead
_TRIES = 4  # to find the files at rest


@dataclass(frozen=True, slots=True)
class Question:
    adapter_id: str
    place: Place


class _Answer(NamedTuple):
    listing: Listing | None
    expires_at: float  # by the monotonic clock


class Versions:
    def __init__(self, config: SourceConfig) -> None:
        self._quiet_seconds = config.quiet_seconds
        self._cache = DiskCache(config.cache_folder, config.cache_bytes)
        self._downloads = Downloads(config, self._cache)
        self._answers: OrderedDict[Question, _Answer] = OrderedDict()
        self._refreshing = Once(self._refresh, capacity=0)

    async def current(self, question: Question, held: ExitStack) -> AdapterFiles | None:
        for _ in range(_TRIES):
            try:
                answer = self._fresh(question) or await self._refreshing.get(question)
                if (listing := answer.listing) is None:
                    return None
                folder = await self._downloads.fetch(question.place, listing, held)
                return AdapterFiles(listing.source, folder, listing.version, listing.private)
            except RewrittenError:
                # The last version goes on while the new one is written, unless it has left the cache.
                last = self._answers.get(question)
                if last and last.listing and not await asyncio.to_thread(self._cache.has, last.listing):
                    self._answers.pop(question, None)
        raise RewrittenError

    def knows(self, question: Question) -> bool:
        return self._fresh(question) is not None

    def forget(self, adapter_id: str) -> None:
        for question in [question for question in self._answers if question.adapter_id == adapter_id]:
            del self._answers[question]

    def _fresh(self, question: Question) -> _Answer | None:
        answer = self._answers.get(question)
        return answer if answer and time.monotonic() < answer.expires_at else None

    async def _refresh(self, question: Question) -> _Answer:
        address = question.place.address
        copy = await asyncio.to_thread(self._cache.recall, address) if address else None
        try:
            answer = await self._ask(question, has_copy=copy is not None)
        except OutageError as error:
            if copy is None:
                raise
            logger.warning(
                "The adapter %r is served from the cache, at version %s, as its source can't be asked: %s",
                question.adapter_id,
                copy.version,
                str(error).partition(";")[0],
            )
            answer = _Answer(copy, time.monotonic() + max(question.place.trusted_seconds, error.retry_after))
        except RewrittenError:
            raise
        except AdapterError as error:
            self._answers.pop(question, None)
            if copy is not None and isinstance(error, AdapterNotFoundError):
                await self._note(address, None)  # an outage must not reopen what its owner has closed
            raise
        if answer.listing != copy:
            await self._note(address, answer.listing)
        self._answers[question] = answer
        self._answers.move_to_end(question)
        if len(self._answers) > _REMEMBERED:
            self._answers.popitem(last=False)
        return answer

    async def _ask(self, question: Question, has_copy: bool) -> _Answer:
        place = question.place

        async def look() -> Listing | None:
            if has_copy:
                return await in_time(place.look(), _PATIENCE_WITH_A_COPY)
            return await retried(lambda: in_time(place.look()))

        last = self._answers[question].listing if question in self._answers else None
        listing = await look()
        answer = _Answer(listing, time.monotonic() + place.trusted_seconds)
        if listing is None or listing == last:
            return answer
        # Files are written one by one, so a version counts only once they have all been at rest for a while.
        # An upload can be slow, and with an older version to serve, all of the promised time can go to that.
        age = time.time() - listing.written_at
        rest = max(self._quiet_seconds, place.trusted_seconds)
        if last is not None and 0 <= age < rest:
            return _Answer(last, time.monotonic() + min(rest - age, place.trusted_seconds))
        if age < self._quiet_seconds:
            await asyncio.sleep(self._quiet_seconds - max(age, 0))  # the source's clock may be ahead
            if await look() != listing:
                raise RewrittenError
        if lack := listing.lack():
            raise lack
        with ExitStack() as held:
            await self._downloads.fetch(place, listing, held)
        logger.info(
            "The adapter %r is at version %s (%s)", question.adapter_id, listing.version, listing.source
        )
        return answer

    async def _note(self, address: str | None, listing: Listing | None) -> None:
        if address is not None:
            try:
                await asyncio.to_thread(self._cache.note, address, listing)
            except OSError as error:  # the request has what it needs
                logger.warning("The adapter cache can't note a version for outages: %s", error)
