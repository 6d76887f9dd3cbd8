"""With whose token the hub is asked, and which of its refusals are remembered to spare its rate limit."""

import re
import time
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.versions import Versions, remember
from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.hub import DeniedError, HubFolder, UnknownTokenError
from lorikeet_router.storage.location import OutageError, RateLimitError
from lorikeet_router.storage.transfer import retried

_VERDICT_SECONDS = 30.0  # the longest that an approval or a refusal counts without asking the hub again
_TOKEN = re.compile(r"[!-~]{1,4096}")  # anything else can't be a header's value, so it opens nothing


class _Refusal(NamedTuple):
    kind: type[AdapterNotFoundError]
    message: str
    expires_at: float  # by the monotonic clock


class HubAccess:
    def __init__(self, versions: Versions, own_token: str | None) -> None:
        self._versions = versions
        self._own_token = own_token
        self._refusals: OrderedDict[HubFolder, _Refusal] = OrderedDict()

    async def find(self, name: AdapterName, public: HubFolder, held: ExitStack, fresh: bool) -> AdapterFiles:
        """Ask without a token first, so that a junk token does no harm, unless that has been refused."""
        seconds = min(public.trusted_seconds, _VERDICT_SECONDS)
        tokens = [token for token in (name.token, self._own_token) if token and _TOKEN.fullmatch(token)]
        folders = [
            public,
            *(replace(public, token=one, trusted_seconds=seconds) for one in dict.fromkeys(tokens)),
        ]

        async def with_each_token() -> AdapterFiles:
            errors: dict[HubFolder, DeniedError | RateLimitError] = {}
            order = sorted(
                folders, key=lambda one: (not self._versions.knows(name.id, one), one in self._refusals)
            )
            for folder in order:
                try:
                    return await self._ask(name.id, folder, held, fresh)
                except (DeniedError, RateLimitError) as error:
                    errors[folder] = error
            raise _most_telling([errors[folder] for folder in folders])

        files = await retried(with_each_token, lambda error: isinstance(error, RateLimitError))
        if fresh:  # the upload may be what other ids and tokens were refused for
            for folder in [folder for folder in self._refusals if folder.repo == public.repo]:
                self._refusals[folder] = self._refusals[folder]._replace(expires_at=0.0)
        if not files.private:
            self._refusals.pop(public, None)
        return files

    async def _ask(self, adapter_id: str, folder: HubFolder, held: ExitStack, fresh: bool) -> AdapterFiles:
        last = self._refusals.get(folder)
        if last is not None and not fresh and time.monotonic() < last.expires_at:
            raise last.kind(last.message)
        try:
            files = await self._versions.current(adapter_id, folder, held, fresh)
        except AdapterNotFoundError as error:
            if not isinstance(error, OutageError):
                # A first refusal doesn't count yet, so that trying, uploading and trying again works.
                seconds = min(folder.trusted_seconds, _VERDICT_SECONDS) if last else 0.0
                remember(
                    self._refusals, folder, _Refusal(type(error), str(error), time.monotonic() + seconds)
                )
            raise
        assert files is not None  # the hub refuses instead
        self._refusals.pop(folder, None)
        return files


def _most_telling(errors: list[DeniedError | RateLimitError]) -> DeniedError | RateLimitError:
    """Choose among the failures without a token, which is the first, and with each token."""
    anonymous, *with_tokens = errors
    if limits := [error for error in with_tokens if isinstance(error, RateLimitError)]:
        return min(limits, key=lambda error: error.wait)
    if isinstance(anonymous, RateLimitError) and all(isinstance(e, UnknownTokenError) for e in with_tokens):
        return anonymous  # the repository may well be public
    return errors[-1]
