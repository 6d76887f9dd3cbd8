"""Lists and reads objects in S3, or in any store that speaks its protocol."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from lorikeet_router.adapters.place import File, OutageError, RewrittenError
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.s3_address import S3Address

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 256 << 10
# boto3 renews credentials at the latest ten minutes before they end, so none is kept for that long.
_CREDENTIAL_LIFE = timedelta(minutes=9)


class Buckets:
    def __init__(self) -> None:
        self._stores: dict[str, S3Store] = {}

    async def list(self, address: S3Address) -> dict[File, float]:
        """The objects right under the prefix, each with the time at which it was written."""
        with _explained(address):
            found = await (await self._store(address)).list_with_delimiter_async("/".join(address.parts))
        return {
            File(item["path"].rpartition("/")[2], item["size"], item["e_tag"] or ""): (
                item["last_modified"].timestamp()
            )
            for item in found["objects"]
        }

    async def read(self, address: S3Address, file: File) -> AsyncGenerator[bytes, None]:
        with _explained(address):
            store = await self._store(address)
            try:
                key = "/".join((*address.parts, file.name))
                found = await store.get_async(key, options={"if_match": file.stamp} if file.stamp else None)
            except (FileNotFoundError, exceptions.PreconditionError) as error:
                raise RewrittenError from error
            async for chunk in found.stream(_CHUNK_BYTES):
                yield bytes(chunk)

    async def _store(self, address: S3Address) -> S3Store:
        if address.bucket not in self._stores:
            self._stores[address.bucket] = await asyncio.to_thread(_connect, address.bucket)
        return self._stores[address.bucket]


def endpoint() -> str | None:
    """obstore lets nothing override the first. LoRAX's two come next."""
    account = os.environ.get("R2_ACCOUNT_ID")
    named = (
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        os.environ.get("S3_ENDPOINT_URL"),
        account and f"https://{account}.r2.cloudflarestorage.com",
        os.environ.get("AWS_ENDPOINT_URL"),
        os.environ.get("AWS_ENDPOINT"),
    )
    return next(filter(None, named), None)


def _connect(bucket: str) -> S3Store:
    options: dict[str, Any] = {}
    if url := endpoint():
        options["endpoint"] = url.rstrip("/")
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() not in ("true", "1"):
        options["credential_provider"] = _credentials()
    return S3Store(
        bucket,
        # Our callers retry and limit the time. The default would end every transfer after 30 seconds.
        client_options={"allow_http": (url or "").startswith("http://"), "timeout": timedelta(days=1)},
        retry_config={"max_retries": 0},
        **options,
    )


def _credentials() -> object:
    """obstore's own search knows no profiles, so boto3 does it. Its import is slow, and few need it."""
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        return Boto3CredentialProvider(session, ttl=_CREDENTIAL_LIFE)
    except (ValueError, BotoCoreError) as error:
        raise OutageError(
            f"the server finds no AWS credentials ({type(error).__name__}); the operator should give it "
            "keys, a profile or a role, or set AWS_SKIP_SIGNATURE=true for a public bucket"
        ) from error


@contextmanager
def _explained(address: S3Address) -> Iterator[None]:
    try:
        yield
    except exceptions.InvalidPathError as error:
        raise AdapterNotFoundError("its name is not a valid S3 key; check the spelling") from error
    except (exceptions.BaseError, OSError, ValueError) as error:
        # The text has the store's address and can quote a signed request, so only parts of it are passed on.
        text = str(error).partition("\n\nDebug source")[0]
        logger.warning("Reading %s failed: %s", address, text.partition("<")[0][:400])
        # A failed listing has no type of its own.
        denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
        if denied or "403 Forbidden" in text or "401 Unauthorized" in text:
            raise AdapterError(
                "S3 refuses the server's credentials; the operator should check them, "
                "and allow s3:ListBucket and s3:GetObject"
            ) from None
        if "NoSuchBucket" in text:
            raise AdapterNotFoundError("S3 has no such bucket; check its name and the endpoint") from None
        raise OutageError(
            "S3 gave no usable answer; try again, or have the operator check the endpoint and AWS_REGION"
        ) from None
