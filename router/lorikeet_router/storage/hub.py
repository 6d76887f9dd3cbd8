"""Adapters on the Hugging Face hub.

The hub's own client blocks a thread that can't be stopped, retries as it sees fit, and trusts its cache
whoever asks. So only its settings are used here: HF_ENDPOINT and HF_HUB_OFFLINE.
"""

import hashlib
import re
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from huggingface_hub import constants

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage import http_client as web
from lorikeet_router.storage.files import ADAPTER_CONFIG, adapter_files, is_complete_adapter, is_gguf
from lorikeet_router.storage.location import File, Listing, OutageError, RateLimitError
from lorikeet_router.storage.transfer import RATE_WINDOW_SECONDS
from lorikeet_router.utils.fair_share import current_tenant

MAX_POINTS = 800  # in one window, in which the hub allows an address 500 anonymous calls
_PART = r"\w[\w.+=-]*"
_HUB_ID = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)((?:/{_PART})*)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_DISABLED = "the hub has disabled its repository; ask its owner, or choose another adapter"


class DeniedError(AdapterNotFoundError):
    """The hub doesn't show the repository to this caller. It doesn't say whether there is one."""


class UnknownTokenError(DeniedError):
    """The hub doesn't know the token, which says nothing about the repository."""


class OfflineError(OutageError, AdapterNotFoundError):
    """HF_HUB_OFFLINE is set. A cached copy is served, and anything else is not found."""


class LookupQuota:
    """Shares one of the hub's rate limits among tenants, by counting their lookups of new adapters.

    A lookup costs a point, and two if it finds no adapter. A tenant may spend as many points as are left:
    400 if it is alone, and the next tenant 200.
    """

    def __init__(self) -> None:
        self._expiries = defaultdict[str, deque[float]](deque)  # by tenant, when each point stops counting

    def check(self) -> None:
        now = time.monotonic()
        for expiries in self._expiries.values():
            while expiries and expiries[0] <= now:
                expiries.popleft()
        own, left = self._expiries[current_tenant.get()], MAX_POINTS - sum(map(len, self._expiries.values()))
        if current_tenant.get() and own and len(own) >= left:
            raise RateLimitError(
                "you have looked up many ids on the hub, and the rest of its rate limit "
                "is kept for other tenants; check your adapter ids, send a token as `api_token`, "
                f"or try again in {own[0] - now:.0f} seconds",
                own[0] - now,
            )

    def charge(self, found: bool) -> None:
        self._expiries[current_tenant.get()] += [time.monotonic() + RATE_WINDOW_SECONDS] * (1 if found else 2)


def cache_root() -> Path:
    """Return Lorikeet's folder inside the hub's cache, which deployments already put on a volume."""
    return Path(constants.HF_HUB_CACHE).absolute() / "lorikeet"


@dataclass(frozen=True, slots=True)
class HubFolder:
    repo: str
    subfolder: str  # empty, or with a closing slash
    revision: str
    ttl: float
    token: str | None = field(default=None, repr=False)
    quota: LookupQuota | None = field(default=None, compare=False)  # if tenants share this token's rate limit
    remote = True

    @classmethod
    def parse(cls, adapter_id: str, ttl: float) -> "HubFolder | None":
        """Parse `org/name[/subfolder][@revision]`."""
        found = _HUB_ID.fullmatch(adapter_id)
        if found is None or "--" in found[1] or ".." in adapter_id:
            return None
        return cls(found[1], f"{found[2]}/"[1:], found[3] or "main", ttl)

    @property
    def address(self) -> str | None:
        return None if self.token else self._address(self.subfolder)

    async def list_files(self) -> Listing:
        path = f"api/models/{self.repo}/revision/{quote(self.revision, safe='')}?blobs=true"
        async with self._request("GET", path) as response:
            await response.aread()
        try:
            info = response.json()
            listing = self._listing(info)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OutageError(
                "the hub's answer lacks a commit or the files' sizes; the operator should check HF_ENDPOINT"
            ) from None
        if info.get("disabled"):
            raise AdapterNotFoundError(_DISABLED)
        if (
            info.get("gated") and not listing.validate()
        ):  # anyone may list it, so only a file tells who may read
            async with self._request("HEAD", self._path(listing, ADAPTER_CONFIG)):
                pass
        return listing

    async def list_new_files(self) -> Listing:
        """List an adapter that has not been served yet, within the tenant's quota."""
        if self.quota is None:
            return await self.list_files()
        self.quota.check()
        try:
            listing = await self.list_files()
        except AdapterNotFoundError as error:
            if not isinstance(error, OfflineError):
                self.quota.charge(found=False)
            raise
        self.quota.charge(found=not listing.validate())
        return listing

    async def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        checksum = hashlib.sha256()
        async with self._request("GET", self._path(listing, file.name)) as response:
            async for chunk in response.aiter_bytes(web.CHUNK_BYTES):
                checksum.update(chunk)
                yield chunk
        if file.stamp and checksum.hexdigest() != file.stamp:
            raise OutageError(f"its {file.name} arrived damaged; try again")

    def _within(self, subfolder: str) -> str:
        return f"{constants.ENDPOINT}/{self.repo}/{subfolder}"

    def _address(self, subfolder: str) -> str:
        return f"{self._within(subfolder)}@{self.revision}"

    def _path(self, listing: Listing, name: str) -> str:
        return f"{self.repo}/resolve/{listing.version}/{listing.within.removeprefix(self._within(''))}{name}"

    def _listing(self, info: Mapping[str, Any]) -> Listing:
        if not re.fullmatch(r"[0-9a-f]{40}", info["sha"]):
            raise ValueError
        siblings = {file["rfilename"]: file for file in info["siblings"]}
        is_public = self.token is None or (info.get("private") is False and not info.get("gated"))

        subfolder = checkpoints.select(siblings, self.subfolder, is_complete_adapter)
        found = {name: siblings[subfolder + name] for name in checkpoints.under(siblings, subfolder)}
        if is_gguf(path := subfolder.rstrip("/")) and path in siblings:
            found = {path: siblings[path]}
        # Only files in large-file storage have a checksum of their content.
        files = tuple(
            File(name, int(found[name]["size"]), (found[name].get("lfs") or {}).get("sha256", ""))
            for name in adapter_files(found)
        )
        return Listing(
            *("hub", info["sha"], files, self._within(subfolder), not is_public),
            target=self._address(self.subfolder),
            location=self._address(subfolder),
            other_names=() if ADAPTER_CONFIG in found else tuple(found),
        )

    @asynccontextmanager
    async def _request(self, method: str, path: str) -> AsyncIterator[httpx2.Response]:
        if constants.HF_HUB_OFFLINE:
            raise OfflineError(
                "the hub isn't asked, as HF_HUB_OFFLINE is set; put a copy under an adapter root"
            )
        headers = {"authorization": f"Bearer {self.token}"} if self.token else {}
        # The client drops the token when it is redirected to another host.
        url = f"{constants.ENDPOINT}/{path}"
        async with web.request("the hub", method, url, headers, follow_redirects=True) as response:
            if not response.is_success:
                raise self._error_for(response.status_code, response.headers)
            yield response

    def _error_for(self, status: int, headers: Mapping[str, str]) -> AdapterError:
        code, message = headers.get("x-error-code"), headers.get("x-error-message", "")
        if code == "RevisionNotFound":
            return AdapterNotFoundError(
                "its repository has no such branch, tag or commit; check the spelling"
            )
        if code == "GatedRepo":
            return DeniedError("it is gated on the hub; accept its terms, and send your token as `api_token`")
        if status in (410, 451) or (status == 403 and "disabled" in message.lower()):
            return AdapterNotFoundError(_DISABLED)
        # The hub explains its own refusals, so a bare 403 without a token comes from something in between.
        if status not in (401, 404) and not (status == 403 and (self.token or code or message)):
            return web.outage("the hub", status, headers, RateLimitError if status == 429 else OutageError)
        if self.token:
            return (UnknownTokenError if status == 401 else DeniedError)(
                "the hub has no public repository of that name, nor one that the token may read; "
                "check the spelling and the token"
            )
        return DeniedError(
            "the hub has no public repository of that name; check the spelling, "
            "or send a token for a private one as `api_token`"
        )
