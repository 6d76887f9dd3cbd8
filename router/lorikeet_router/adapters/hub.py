"""Adapters on the Hugging Face hub.

The hub's own client blocks a thread that can't be stopped, retries as it sees fit, and trusts its cache
whoever asks. So only its settings are used here: HF_ENDPOINT and HF_HUB_OFFLINE.
"""

import asyncio
import hashlib
import re
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx2
from huggingface_hub import constants

from lorikeet_router.adapters.files import CONFIG, wanted_files
from lorikeet_router.adapters.place import File, Listing, OutageError
from lorikeet_router.errors import AdapterError, AdapterNotFoundError

_PART = r"\w[\w.+=-]*"
_HUB_ID = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)((?:/{_PART})*)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_CHUNK_BYTES = 256 << 10


class DeniedError(AdapterNotFoundError):
    """The hub doesn't show the repository to this caller. It doesn't say whether there is one."""


class OfflineError(OutageError, AdapterNotFoundError):
    pass


@dataclass(frozen=True, slots=True)
class HubFolder:
    repo: str
    subfolder: str  # empty, or with a closing slash
    revision: str
    trusted_seconds: float
    token: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, adapter_id: str, trusted_seconds: float) -> "HubFolder | None":
        """From `org/name[/subfolder][@revision]`."""
        found = _HUB_ID.fullmatch(adapter_id)
        if found is None or "--" in found[1] or ".." in adapter_id:
            return None
        return cls(found[1], f"{found[2]}/"[1:], found[3] or "main", trusted_seconds)

    @property
    def address(self) -> str | None:
        return None if self.token else f"{self._within}@{self.revision}"

    async def look(self) -> Listing:
        path = f"api/models/{self.repo}/revision/{quote(self.revision, safe='')}?blobs=true"
        async with self._ask("GET", path) as response:
            await response.aread()
        try:
            info = response.json()
            listing = self._listing(info)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OutageError(
                "the hub's answer lacks a commit or the files' sizes; the operator should check HF_ENDPOINT"
            ) from None
        if info.get("gated") and not listing.lack():  # anyone may list it, so only a file tells who may read
            async with self._ask("HEAD", self._path(listing, CONFIG)):
                pass
        return listing

    async def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        checksum = hashlib.sha256()
        async with self._ask("GET", self._path(listing, file.name)) as response:
            async for chunk in response.aiter_bytes(_CHUNK_BYTES):
                checksum.update(chunk)
                yield chunk
        if file.stamp and checksum.hexdigest() != file.stamp:
            raise OutageError(f"its {file.name} arrived damaged; try again")

    @property
    def _within(self) -> str:
        return f"{constants.ENDPOINT}/{self.repo}/{self.subfolder}"

    def _path(self, listing: Listing, name: str) -> str:
        return f"{self.repo}/resolve/{listing.version}/{self.subfolder}{name}"

    def _listing(self, info: Mapping[str, Any]) -> Listing:
        if not re.fullmatch(r"[0-9a-f]{40}", info["sha"]):
            raise ValueError
        found = {
            file["rfilename"].removeprefix(self.subfolder): file
            for file in info["siblings"]
            if file["rfilename"].startswith(self.subfolder)
        }
        # Only files in large-file storage have a checksum of their content.
        files = tuple(
            File(name, int(found[name]["size"]), (found[name].get("lfs") or {}).get("sha256", ""))
            for name in wanted_files(found)
        )
        return Listing("hub", info["sha"], files, self._within, private=self.token is not None)

    @asynccontextmanager
    async def _ask(self, method: str, path: str) -> AsyncIterator[httpx2.Response]:
        if constants.HF_HUB_OFFLINE:
            raise OfflineError("the server is offline; put a copy under an adapter root")
        headers = {"authorization": f"Bearer {self.token}"} if self.token else {}
        # The client drops the token when it is redirected to another host. Our callers limit the time.
        tls = await asyncio.to_thread(_tls_context)
        try:
            async with (
                httpx2.AsyncClient(verify=tls, follow_redirects=True, timeout=None) as client,
                client.stream(method, f"{constants.ENDPOINT}/{path}", headers=headers) as response,
            ):
                if not response.is_success:
                    raise self._refusal(response.status_code, response.headers)
                yield response
        except httpx2.HTTPError as error:
            # Its text can hold a signed address or a header, so not even the log gets it.
            raise OutageError(
                f"the connection to the hub failed ({type(error).__name__}); try again"
            ) from None

    def _refusal(self, status: int, headers: Mapping[str, str]) -> AdapterError:
        code = headers.get("x-error-code")
        if code == "RevisionNotFound":
            return AdapterNotFoundError(
                "its repository has no such branch, tag or commit; check the spelling"
            )
        if code == "GatedRepo":
            return DeniedError("it is gated on the hub; accept its terms, and send your token as `api_token`")
        if status not in (401, 403, 404):
            wait = _retry_after(headers)
            when = f" in {wait:.0f} seconds" if wait else ""
            return OutageError(f"the hub answered {status}; try again{when}", wait)
        if self.token:
            return DeniedError(
                "the hub has no public repository of that name, nor one that the token may read; "
                "check the spelling and the token"
            )
        return DeniedError(
            "the hub has no public repository of that name; check the spelling, "
            "or send a token for a private one as `api_token`"
        )


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("retry-after", "")
    if date := parsedate_tz(text):
        return max(mktime_tz(date) - time.time(), 0)
    # The hub's own limiter says it in a header that comes with every answer.
    spent = re.search(r"\br=0;\s*t=(\d{1,9})", headers.get("ratelimit", ""))
    return float(text) if re.fullmatch(r"[0-9]{1,9}", text) else float(spent[1]) if spent else 0.0
