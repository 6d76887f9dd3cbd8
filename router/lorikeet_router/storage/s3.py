"""Adapters under a prefix in S3."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.buckets import Buckets, Page, endpoint
from lorikeet_router.storage.files import ALL_FILES, CONFIG, is_gguf, wanted_files
from lorikeet_router.storage.location import File, Listing, version_of
from lorikeet_router.storage.s3_address import S3Address

_MOST_TRIED = 16  # checkpoints, each of which takes a call


@dataclass(frozen=True, slots=True)
class S3Folder:
    prefix: S3Address
    trusted_seconds: float
    buckets: Buckets
    remote = True

    @property
    def address(self) -> str:
        return _address(self.prefix)

    async def look(self) -> Listing | None:
        page = await self.buckets.list(self.prefix, ALL_FILES)
        if page.files or checkpoints.among(page.folders):
            return _listing(self.prefix, page)
        name = "".join(self.prefix.parts[-1:])
        if is_gguf(name):
            return Listing("s3", "", (), instead=(name,))
        if name == checkpoints.LATEST:
            run = self.prefix.parent
            for checkpoint in checkpoints.among((await self.buckets.list(run)).folders)[:_MOST_TRIED]:
                listing = _listing(run / checkpoint, await self.buckets.list(run / checkpoint, ALL_FILES))
                if not listing.lack():
                    return replace(listing, target=self.address)
        return None

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        return self.buckets.read(S3Address.parse(listing.within.removesuffix(f" at {endpoint()}")), file)


def _address(prefix: S3Address) -> str:
    return f"{prefix} at {endpoint()}"


def _listing(prefix: S3Address, page: Page) -> Listing:
    found, address = {file.name: file for file in page.files}, _address(prefix)
    files = tuple(found[name] for name in wanted_files(found))
    return Listing(
        *("s3", version_of(files), files, address),
        written_at=max((page.files[file] for file in files), default=0.0),
        target=address,
        location=address,
        instead=() if CONFIG in found else (*found, *page.folders),
    )
