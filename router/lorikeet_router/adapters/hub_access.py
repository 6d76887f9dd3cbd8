"""Chooses the token for each hub lookup, and caches the hub's refusals to spare its rate limit."""

import re
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache
from huggingface_hub import constants

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.versions import MAX_CACHED, Versions
from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.hub import DeniedError, HubFolder, LookupQuota, UnknownTokenError
from lorikeet_router.storage.location import OutageError, RateLimitError
from lorikeet_router.storage.transfer import with_retries

_ACCESS_TTL = 30.0  # seconds for which a token's access, or a refusal, is cached at most
_TOKEN = re.compile(r"[!-~]{1,4096}")  # anything else can't be a header's value, so it isn't sent
# The hub counts by address and token, so all of a server's models draw on the same quotas.
_QUOTAS: WeakValueDictionary[tuple[str, str | None], LookupQuota] = WeakValueDictionary()


class _Refusal(NamedTuple):
    kind: type[AdapterNotFoundError]
    message: str
    expires_at: float  # by the monotonic clock


class HubAccess:
    def __init__(self, versions: Versions, own_token: str | None) -> None:
        self._versions = versions
        self._own_token = own_token
        self._refusals: LRUCache[HubFolder, _Refusal] = LRUCache(MAX_CACHED)
        # All tenants share two of the hub's rate limits: the anonymous one, and that of the server's token.
        self._quotas = {
            token: _QUOTAS.setdefault((constants.ENDPOINT, token), LookupQuota())
            for token in (None, own_token)
        }

    async def current(
        self, name: AdapterName, public: HubFolder, leases: ExitStack, fresh: bool
    ) -> AdapterFiles:
        """Try without a token, so that a junk token does no harm, then with the caller's and the server's."""
        seconds = min(public.ttl, _ACCESS_TTL)
        tokens = [token for token in (name.token, self._own_token) if token and _TOKEN.fullmatch(token)]
        folders = [
            replace(public, token=one, ttl=seconds if one else public.ttl, quota=self._quotas.get(one))
            for one in dict.fromkeys([None, *tokens])
        ]

        async def with_each_token() -> AdapterFiles:
            errors: dict[HubFolder, DeniedError | RateLimitError] = {}
            # A token that has just worked goes first, and one that was refused goes last.
            order = sorted(
                folders, key=lambda one: (not self._versions.is_cached(name.id, one), one in self._refusals)
            )
            for folder in order:
                try:
                    return await self._try(name.id, folder, leases, fresh)
                except (DeniedError, RateLimitError) as error:
                    errors[folder] = error
            raise _most_informative([errors[folder] for folder in folders])

        files = await with_retries(with_each_token, lambda error: isinstance(error, RateLimitError))
        if fresh:  # a load follows an upload, which may have repaired what was refused
            for folder in [folder for folder in self._refusals if folder.repo == public.repo]:
                self._refusals[folder] = self._refusals[folder]._replace(expires_at=0.0)
        if not files.private:
            self._refusals.pop(public, None)
        return files

    async def _try(self, adapter_id: str, folder: HubFolder, leases: ExitStack, fresh: bool) -> AdapterFiles:
        last = self._refusals.get(folder)
        if last is not None and not fresh and time.monotonic() < last.expires_at:
            raise last.kind(last.message)
        try:
            files = await self._versions.current(adapter_id, folder, leases, fresh)
        except AdapterNotFoundError as error:
            if not isinstance(error, OutageError):
                # A first refusal expires at once, so that trying, uploading and trying again works.
                seconds = min(folder.ttl, _ACCESS_TTL) if last else 0.0
                self._refusals[folder] = _Refusal(type(error), str(error), time.monotonic() + seconds)
            raise
        assert files is not None  # the hub refuses instead
        self._refusals.pop(folder, None)
        return files


def _most_informative(errors: list[DeniedError | RateLimitError]) -> DeniedError | RateLimitError:
    """Choose the error to report. The first is the anonymous lookup's, and the rest are the tokens'."""
    anonymous, *with_tokens = errors
    if limits := [error for error in with_tokens if isinstance(error, RateLimitError)]:
        return min(limits, key=lambda error: error.wait)
    if isinstance(anonymous, RateLimitError) and all(isinstance(e, UnknownTokenError) for e in with_tokens):
        return anonymous  # the repository may well be public
    return errors[-1]
