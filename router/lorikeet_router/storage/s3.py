"""Lists and reads objects in S3, or in any store that speaks its protocol.

boto3 finds the credentials and signs. Its client isn't used, since it blocks a thread that can't be stopped.
"""

import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

import httpx2

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage import http_client as web
from lorikeet_router.storage.disk import Disk
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    adapter_files,
    is_complete_adapter,
    is_gguf,
)
from lorikeet_router.storage.location import File, Listing, OutageError, RewrittenError, version_of
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.storage.transfer import with_timeout

logger = logging.getLogger(__name__)

_MAX_NAMES = 100_000  # right under one adapter's or model's prefix
_MAX_CHECKPOINTS = 16  # that `latest` tries, as each takes a call
_UNUSABLE = "S3 gave no usable answer; try again, or have the operator check the endpoint and AWS_REGION"


@dataclass(slots=True)
class Page:
    """What lies under a prefix. Names are relative to it."""

    files: dict[File, float] = field(default_factory=dict)  # each with the time at which it was written
    folders: list[str] = field(default_factory=list)

    @property
    def by_name(self) -> dict[str, File]:
        return {file.name: file for file in self.files}


class S3Client:
    def __init__(self) -> None:
        self._session: Any = None
        # Finding and renewing credentials reads files and asks services.
        self._threads = Disk(lambda: OutageError("the server's AWS credentials didn't arrive; try again"))

    async def list(self, address: S3Address, wanted: Iterable[str] = ()) -> Page:
        """List what is right under the prefix, and in the subfolders that the `wanted` paths lie in."""
        found = Page()
        async with aclosing(self._pages(address, "", delimiter="/")) as pages:
            async for page in pages:
                found.files |= page.files
                found.folders += page.folders
                if len(found.files) + len(found.folders) >= _MAX_NAMES:
                    break
        for folder in {path.rpartition("/")[0] for path in wanted}.intersection(found.folders):
            async for page in self._pages(address, f"{folder}/", delimiter="/"):
                found.files |= page.files
        return found

    async def list_checkpoint(
        self, address: S3Address, wanted: Iterable[str], is_complete: Callable[[Collection[str]], bool]
    ) -> tuple[S3Address, Page]:
        """List the prefix or, if it is a run's `latest`, the highest complete checkpoint."""
        page = await self.list(address, wanted)
        if not page.files and address.parts[-1:] == (checkpoints.LATEST,):
            run = address.parent
            for name in checkpoints.sort_newest_first((await self.list(run)).folders)[:_MAX_CHECKPOINTS]:
                if is_complete((found := await self.list(run / name, wanted)).by_name):
                    return run / name, found
        return address, page

    async def keys(self, address: S3Address, starting_with: str = "") -> AsyncGenerator[str, None]:
        """Yield every key below the prefix, relative to it. The caller decides when it has enough."""
        async with aclosing(self._pages(address, starting_with)) as pages:
            async for page in pages:
                for file in page.files:
                    yield file.name

    async def read(self, address: S3Address, file: File) -> AsyncGenerator[bytes, None]:
        key = quote("/".join((*address.parts, file.name)))
        async with self._request(
            address, f"/{key}", {"If-Match": file.stamp} if file.stamp else {}
        ) as response:
            async for chunk in response.aiter_raw(web.CHUNK_BYTES):
                yield chunk

    async def _pages(
        self, address: S3Address, starting_with: str, **query: str
    ) -> AsyncGenerator[Page, None]:
        prefix = "".join(f"{part}/" for part in address.parts)
        # XML can't hold every character of a key, so the keys are asked for URL-encoded.
        query |= {"list-type": "2", "prefix": prefix + starting_with, "encoding-type": "url"}

        async def next_page() -> tuple[Page, str | None]:
            async with self._request(address, f"?{urlencode(query, quote_via=quote)}", {}) as response:
                body = await response.aread()
            try:
                return _read_page(body, prefix)
            except (ElementTree.ParseError, ValueError):
                raise OutageError(_UNUSABLE) from None

        while True:
            page, following = await with_timeout(next_page())
            yield page
            if not following:
                return
            query["continuation-token"] = following

    @asynccontextmanager
    async def _request(
        self, address: S3Address, path: str, headers: dict[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        url, signed = await self._threads.run(partial(self._sign, address.bucket, path, headers))
        async with web.request("S3", "GET", url, signed | {"Accept-Encoding": "identity"}) as response:
            if not response.is_success:
                # The body can quote a signed request, so only its code is passed on.
                found = re.search(rb"<Code>(\w{1,64})</Code>", await response.aread())
                raise _error_for(address, response, found[1].decode() if found else "")
            yield response

    def _sign(self, bucket: str, path: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers of a GET."""
        # These imports are slow, and few servers need them.
        import boto3
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        if _is_set("AWS_REQUEST_PAYER"):
            headers = headers | {"x-amz-request-payer": "requester"}
        try:
            session = self._session or boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            region = session.region_name or "us-east-1"
            request = AWSRequest("GET", _bucket_url(bucket, region) + path, headers)
            if not _is_set("AWS_SKIP_SIGNATURE"):
                if (credentials := session.get_credentials()) is None:
                    raise NoCredentialsError
                S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
        except (ValueError, OSError, BotoCoreError, ClientError) as error:
            raise OutageError(
                f"the server finds no AWS credentials ({type(error).__name__}); the operator should give it "
                "keys, a profile or a role, or set AWS_SKIP_SIGNATURE=true for a public bucket"
            ) from error
        self._session = session
        return request.url, dict(request.headers)


@dataclass(frozen=True, slots=True)
class S3Folder:
    """An adapter's location in S3."""

    prefix: S3Address
    ttl: float
    client: S3Client
    remote = True

    @property
    def address(self) -> str:
        return f"{self.prefix} at {endpoint()}"

    async def list_files(self) -> Listing | None:
        prefix, page = await self.client.list_checkpoint(self.prefix, ADAPTER_FILES, is_complete_adapter)
        if not page.files and not checkpoints.sort_newest_first(page.folders):
            return Listing("s3", "", (), other_names=prefix.parts[-1:]) if is_gguf(str(prefix)) else None
        found, location = page.by_name, f"{prefix} at {endpoint()}"
        files = tuple(found[name] for name in adapter_files(found))
        return Listing(
            *("s3", version_of(files), files, location),
            written_at=max((page.files[file] for file in files), default=0.0),
            target=self.address,
            location=location,
            other_names=() if ADAPTER_CONFIG in found else (*found, *page.folders),
        )

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        return self.client.read(S3Address.parse(listing.within.removesuffix(f" at {endpoint()}")), file)


def endpoint() -> str | None:
    """Return the store's URL, or None for AWS. The second and third variables are LoRAX's."""
    account = os.environ.get("R2_ACCOUNT_ID")
    named = (
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        os.environ.get("S3_ENDPOINT_URL"),
        account and f"https://{account}.r2.cloudflarestorage.com",
        os.environ.get("AWS_ENDPOINT_URL"),
        os.environ.get("AWS_ENDPOINT"),
    )
    return next(filter(None, named), None)


def _bucket_url(bucket: str, region: str) -> str:
    url = (endpoint() or "").rstrip("/")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    if _is_set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # an endpoint then has the bucket in its host name
        return url or f"https://{bucket}.s3.{region}.{domain}"
    return f"{url or f'https://s3.{region}.{domain}'}/{bucket}"


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1", "yes", "on")


def _read_page(body: bytes, prefix: str) -> tuple[Page, str | None]:
    """Parse a ListObjectsV2 reply into its page, and the token for the next one if there is more."""
    page, reply = Page(), ElementTree.fromstring(body)
    if not reply.tag.endswith("ListBucketResult"):
        raise ValueError
    is_encoded = reply.findtext("{*}EncodingType") == "url"

    def name(item: ElementTree.Element, tag: str) -> str:
        key = item.findtext(tag, "")
        return (unquote_plus(key) if is_encoded else key).removeprefix(prefix)

    for item in reply.iterfind("{*}Contents"):
        if key := name(item, "{*}Key"):  # consoles mark a folder with an object of the folder's name
            file = File(key, int(item.findtext("{*}Size", "")), item.findtext("{*}ETag", ""))
            page.files[file] = datetime.fromisoformat(item.findtext("{*}LastModified", "")).timestamp()
    folders = (name(item, "{*}Prefix").rstrip("/") for item in reply.iterfind("{*}CommonPrefixes"))
    page.folders += filter(None, folders)  # a key with `//` makes a folder without a name
    return page, reply.findtext("{*}NextContinuationToken")


def _error_for(address: S3Address, response: httpx2.Response, code: str) -> AdapterError:
    status = response.status_code
    logger.warning("Reading %s failed: S3 answered %d %s", address, status, code)
    if status in (401, 403):
        return AdapterError(
            "S3 refuses the server's credentials; the operator should check them, "
            "and allow s3:ListBucket and s3:GetObject"
        )
    if code == "NoSuchBucket":
        return AdapterNotFoundError("S3 has no such bucket; check its name and the endpoint")
    if code == "KeyTooLongError":
        return AdapterNotFoundError("its name is not a valid S3 key; check the spelling")
    if status in (404, 412) and not response.url.query:
        return RewrittenError()
    if web.retry_after(response.headers):
        return web.outage("S3", status, response.headers)
    return OutageError(_UNUSABLE)
