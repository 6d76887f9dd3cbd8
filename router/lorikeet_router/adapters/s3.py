"""Adapters under a prefix in S3."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from lorikeet_router.adapters.buckets import Buckets, endpoint
from lorikeet_router.adapters.files import wanted_files
from lorikeet_router.adapters.place import File, Listing, version_of
from lorikeet_router.s3_address import S3Address


@dataclass(frozen=True, slots=True)
class S3Folder:
    prefix: S3Address
    trusted_seconds: float
    buckets: Buckets

    @property
    def address(self) -> str:
        return f"{self.prefix} at {endpoint()}"

    async def look(self) -> Listing | None:
        times = await self.buckets.list(self.prefix)
        if not times:
            return None
        found = {file.name: file for file in times}
        files = tuple(found[name] for name in wanted_files(found))
        written_at = max((times[file] for file in files), default=0.0)
        return Listing("s3", version_of(files), files, self.address, written_at=written_at)

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        return self.buckets.read(self.prefix, file)
