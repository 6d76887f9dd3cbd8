"""An upload root in S3, which can change only one object at a time.

A new version is first written whole to a *stage* inside the adapter's prefix. A stage's name ends with its
number of files, so its last file commits it: from then on, servers read the newest complete stage instead of
the prefix. The files are then copied into place, and the stage is deleted, which leaves a plain PEFT folder.
A kill at any point leaves one whole version to serve, and the id's next upload or deletion tidies up.
"""

import logging
import secrets
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path

from lorikeet_router.errors import AdapterError, ConflictError
from lorikeet_router.storage.drafts import Draft
from lorikeet_router.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, UPLOADED_FILES
from lorikeet_router.storage.s3 import STAGE, S3Client
from lorikeet_router.storage.s3_address import S3Address

logger = logging.getLogger(__name__)


class S3Store:
    def __init__(self, root: S3Address, client: S3Client, drafts: Path) -> None:
        self.drafts = drafts
        self._root = root
        self._client = client

    async def sizes(self, stem: str) -> dict[str, int]:
        """Return the size of each object whose key in the root starts with the stem."""
        pages = self._client.pages(self._root, stem)
        return {file.name: file.size async for page in pages for file in page.files}

    async def has_adapter(self, adapter_id: str) -> bool:
        return (key := f"{adapter_id}/{ADAPTER_CONFIG}") in await self.sizes(key)

    def locked(self, adapter_id: str) -> AbstractAsyncContextManager[None]:
        """S3 has no lock that a kill would release. Instead, `put` lets the newest stage win."""
        return nullcontext()

    async def put(self, adapter_id: str, draft: Draft) -> None:
        place = self._place(adapter_id)
        paths = {name: draft.folder / name for name in UPLOADED_FILES}
        sizes = await draft.run(
            lambda: {name: one.stat().st_size for name, one in paths.items() if one.exists()}
        )
        stages = filter(None, map(STAGE.fullmatch, (await self._client.list(place)).folders))
        number = 1 + max((int(stage["number"]) for stage in stages), default=0)
        stage = place / f".upload-{number:09}-{secrets.token_hex(8)}-{len(sizes)}"
        try:
            for name, size in sizes.items():
                await self._client.write(stage / name, paths[name], size)
            if (await self._client.list_current(place, ()))[0] != stage:
                raise ConflictError("another server was changing this id at the same time; try again")
        except (AdapterError, ConflictError):
            with suppress(AdapterError):
                await self._delete(stage, sizes)
            raise
        try:
            await self._unstage(adapter_id, stage, sizes)
        except AdapterError as error:
            logger.warning(
                "The adapter %r is served from %s until its next upload: %s", adapter_id, stage, error
            )

    async def remove(self, adapter_id: str) -> None:
        # The weights go first, so that no part of an adapter can pass for the whole. The config goes last,
        # so that what a failure leaves can be deleted again.
        names = await self._names(adapter_id)
        names.sort(key=lambda name: (name not in ADAPTER_WEIGHTS, name == ADAPTER_CONFIG))
        await self._delete(self._place(adapter_id), names)

    async def _unstage(self, adapter_id: str, stage: S3Address, sizes: dict[str, int]) -> None:
        place, names = stage.parent, await self._names(adapter_id)
        # Older stages go first, which makes the remaining copies of their servers fail.
        await self._delete(place, [one for one in names if STAGE.match(one) and one < stage.parts[-1]])
        # Subfolders are spared, since an adapter may just have been uploaded into one.
        own = [one for one in names if "/" not in one or one in UPLOADED_FILES]
        await self._delete(place, [one for one in own if one not in sizes])
        stamps = {}
        for name in sorted(sizes, key=lambda name: (name in ADAPTER_WEIGHTS, name != ADAPTER_CONFIG)):
            stamps[name] = await self._client.write(place / name, stage / name, sizes[name])
        found = (await self._client.list(place, UPLOADED_FILES)).files
        if {file.name: file.stamp.strip('"') for file in found} != stamps:
            raise AdapterError("another server has written to its prefix")
        await self._delete(stage, sizes)

    def _place(self, adapter_id: str) -> S3Address:
        return S3Address.parse(f"{self._root}/{adapter_id}")

    async def _names(self, adapter_id: str) -> list[str]:
        return [key.removeprefix(f"{adapter_id}/") for key in await self.sizes(f"{adapter_id}/")]

    async def _delete(self, prefix: S3Address, names: Iterable[str]) -> None:
        for name in names:
            await self._client.delete(prefix / name)
