"""Lists, reads and writes objects in S3, or in any store that speaks its protocol.

boto3 finds the credentials and signs. Its client isn't used, since it blocks a thread that can't be stopped.
"""

import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

import httpx2

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage import http_client as web
from lorikeet_router.storage.disk import Disk, in_background
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    adapter_files,
    is_complete_adapter,
    is_gguf,
)
from lorikeet_router.storage.location import (
    File,
    Listing,
    OutageError,
    RewrittenError,
    StoreError,
    version_of,
)
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.storage.transfer import IDLE_TIMEOUT_SECONDS, with_retries, with_timeout

logger = logging.getLogger(__name__)

# The subfolder in which an upload is staged; see s3_store.py. The names sort by age.
STAGE = re.compile(r"\.upload-(?P<number>[0-9]{9})-[0-9a-f]{16}-(?P<files>[0-9]{1,3})")
_SLOWEST_WRITE = 1 << 20  # bytes per second; a slower store counts as gone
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
        async with aclosing(self.pages(address, "", delimiter="/")) as pages:
            async for page in pages:
                found.files |= page.files
                found.folders += page.folders
                if len(found.files) + len(found.folders) >= _MAX_NAMES:
                    break
        for folder in {path.rpartition("/")[0] for path in wanted}.intersection(found.folders):
            async for page in self.pages(address, f"{folder}/", delimiter="/"):
                found.files |= page.files
        return found

    async def list_current(self, address: S3Address, wanted: Iterable[str]) -> tuple[S3Address, Page]:
        """List the prefix or, while an upload is being copied into it, that upload's stage."""
        page = await self.list(address, wanted)
        stages = list(filter(None, map(STAGE.fullmatch, sorted(page.folders, reverse=True))))
        for stage in stages:
            # Everything changes at once here, so the times of writing don't count.
            files = {file: 0.0 async for found in self.pages(address / stage[0]) for file in found.files}
            if len(files) == int(stage["files"]):
                return address / stage[0], Page(files)
        # A stage's copying may have just ended, and the first listing have seen only half of it.
        return address, await self.list(address, wanted) if stages else page

    async def list_checkpoint(
        self, address: S3Address, wanted: Iterable[str], is_complete: Callable[[Collection[str]], bool]
    ) -> tuple[S3Address, Page]:
        """List the prefix or, if it is a run's `latest`, the highest complete checkpoint."""
        address, page = await self.list_current(address, wanted)
        if not page.files and address.parts[-1:] == (checkpoints.LATEST,):
            run = address.parent
            for name in checkpoints.sort_newest_first((await self.list(run)).folders)[:_MAX_CHECKPOINTS]:
                found = await self.list_current(run / name, wanted)
                if is_complete(found[1].by_name):
                    return found
        return address, page

    async def keys(self, address: S3Address, starting_with: str = "") -> AsyncGenerator[str, None]:
        """Yield every key below the prefix, relative to it. The caller decides when it has enough."""
        async with aclosing(self.pages(address, starting_with)) as pages:
            async for page in pages:
                for file in page.files:
                    yield file.name

    async def read(self, address: S3Address, file: File) -> AsyncGenerator[bytes, None]:
        headers = {"If-Match": file.stamp} if file.stamp else {}
        async with self._request(address, _path_of(address / file.name), headers) as response:
            async for chunk in response.aiter_raw(web.CHUNK_BYTES):
                yield chunk

    async def write(self, key: S3Address, source: Path | S3Address, size: int) -> str:
        """Upload a file or copy an object, and return the new ETag without its quotes."""
        seconds = IDLE_TIMEOUT_SECONDS + size / _SLOWEST_WRITE
        if isinstance(source, Path):
            headers, body = {"Content-Length": str(size)}, source
        else:
            headers, body = {"x-amz-copy-source": quote("/".join(("", source.bucket, *source.parts)))}, None

        async def attempt() -> str:
            async with self._request(key, _path_of(key), headers, "PUT", body, seconds) as response:
                # A copy has its ETag in the body. One that fails midway has status 200, and an error there.
                copied = re.search(rb"<ETag>(?:&quot;|&#34;|\")?([^<&\"]+)", await response.aread())
            if not (stamp := response.headers.get("etag", "") if body else copied and copied[1].decode()):
                raise OutageError(_UNUSABLE)
            return stamp.strip('"')

        return await with_retries(lambda: with_timeout(attempt(), seconds))

    async def delete(self, key: S3Address) -> None:
        async def attempt() -> None:
            async with self._request(key, _path_of(key), {}, "DELETE"):
                pass

        await with_retries(lambda: with_timeout(attempt()))

    async def pages(
        self, address: S3Address, starting_with: str = "", **query: str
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
        self,
        address: S3Address,
        path: str,
        headers: dict[str, str],
        method: str = "GET",
        body: Path | None = None,
        seconds: float = 0.0,
    ) -> AsyncIterator[httpx2.Response]:
        sign = partial(self._sign, method, address.bucket, path, headers, body)
        url, signed = await self._threads.run(sign, seconds)
        signed["Accept-Encoding"] = "identity"
        content = self._chunks(body) if body else None
        async with web.request("S3", method, url, signed, content=content) as response:
            if not response.is_success:
                # The body can quote a signed request, so only its code is passed on.
                found = re.search(rb"<Code>(\w{1,64})</Code>", await response.aread())
                raise _error_for(address, response, found[1].decode() if found else "")
            yield response

    async def _chunks(self, path: Path) -> AsyncGenerator[bytes, None]:
        file = await self._threads.run(partial(FileIO, path))
        try:
            while chunk := await self._threads.run(partial(file.read, web.CHUNK_BYTES)):
                yield chunk
        finally:
            in_background(file.close)

    def _sign(
        self, method: str, bucket: str, path: str, headers: dict[str, str], body: Path | None
    ) -> tuple[str, dict[str, str]]:
        """Return a request's URL and headers. They include the body's hash, which S3 verifies."""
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
            request = AWSRequest(method, _bucket_url(bucket, region) + path, headers)
            if not _is_set("AWS_SKIP_SIGNATURE"):
                if (credentials := session.get_credentials()) is None:
                    raise NoCredentialsError
                with body.open("rb") if body else nullcontext() as request.data:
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


def _path_of(key: S3Address) -> str:
    return quote("/".join(("", *key.parts)))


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
    is_read = response.request.method == "GET"
    logger.warning(
        "%s %s failed: S3 answered %d %s", "Reading" if is_read else "Writing", address, status, code
    )
    if status in (401, 403):
        needed = "s3:ListBucket and s3:GetObject" if is_read else "s3:PutObject and s3:DeleteObject"
        return StoreError(
            f"S3 refuses the server's credentials; the operator should check them, and allow {needed}"
        )
    if code == "EntityTooLarge":
        return StoreError("S3 takes at most 5 GiB in one request; copy so large an adapter with `aws s3 cp`")
    if code == "NoSuchBucket":
        return AdapterNotFoundError("S3 has no such bucket; check its name and the endpoint")
    if code == "KeyTooLongError":
        return AdapterNotFoundError("its name is not a valid S3 key; check the spelling")
    if status in (404, 412) and not response.url.query:
        return RewrittenError()
    if web.retry_after(response.headers):
        return web.outage("S3", status, response.headers)
    return OutageError(_UNUSABLE)
