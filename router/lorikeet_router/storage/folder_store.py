"""An upload root that is a folder. A new version takes the old one's place by a rename."""

import asyncio
import ctypes
import fcntl
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from lorikeet_router.errors import ConflictError
from lorikeet_router.storage.disk import Disk, DiskError
from lorikeet_router.storage.disk_cache import FileLock
from lorikeet_router.storage.drafts import Draft, new_draft
from lorikeet_router.storage.files import ADAPTER_CONFIG
from lorikeet_router.storage.local import set_aside

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LOCK_SECONDS, _POLL_SECONDS = 30.0, 0.01


class FolderStore:
    def __init__(self, root: Path, disk: Disk) -> None:
        self.drafts = root / ".uploads"  # a rename can't leave its volume
        self._root = root
        self._disk = disk

    async def sizes(self, stem: str) -> dict[str, int]:
        """Return the size of each file whose path in the root starts with the stem."""
        return await self._disk.run(partial(self._sizes, stem))

    async def has_adapter(self, adapter_id: str) -> bool:
        return await self._disk.run((self._root / adapter_id / ADAPTER_CONFIG).exists)

    @asynccontextmanager
    async def locked(self, adapter_id: str) -> AsyncIterator[None]:
        """Keep all servers from changing the root, and make the id's place ready for a change."""
        lock = FileLock(path := self.drafts / "lock", fcntl.LOCK_EX)
        try:
            for _ in range(round(_LOCK_SECONDS / _POLL_SECONDS)):
                if await self._disk.run(lock.take):
                    break
                await asyncio.sleep(_POLL_SECONDS)
            else:
                raise DiskError("another server keeps the upload root locked; try again")
            await self._disk.run(partial(self._prepare, adapter_id))
            yield
        finally:
            with suppress(DiskError):
                await self._disk.run(partial(lock.close, path.unlink))

    async def put(self, adapter_id: str, draft: Draft) -> None:
        """Move the draft to the id. The version that it replaces ends up in the draft's place."""
        await draft.run(partial(_replace, self._root / adapter_id, draft.folder))

    async def remove(self, adapter_id: str) -> None:
        def move(to: Path) -> None:
            (self._root / adapter_id).rename(to)
            with suppress(OSError):  # the first parent that isn't empty
                for parent in Path(adapter_id).parents[:-1]:
                    (self._root / parent).rmdir()

        async with new_draft(self.drafts, self._disk) as draft:
            await draft.run(partial(move, draft.folder))

    def _sizes(self, stem: str) -> dict[str, int]:
        found, top = {}, self._root / stem.rpartition("/")[0]
        for folder, subfolders, names in os.walk(top):
            here = Path(folder).relative_to(self._root)
            subfolders[:] = [name for name in subfolders if f"{here / name}/".startswith(stem)]
            for path in (str(here / name) for name in names):
                with suppress(FileNotFoundError):
                    if path.startswith(stem):
                        found[path] = (self._root / path).lstat().st_size
        return found

    def _prepare(self, adapter_id: str) -> None:
        for part in (Path(adapter_id), *Path(adapter_id).parents[:-1]):
            if (path := self._root / part).is_symlink() or (path.exists() and not path.is_dir()):
                raise ConflictError(
                    f"{str(part)!r} is a link or a file in the upload root; choose another id"
                )
        if (
            aside := set_aside(folder := self._root / adapter_id)
        ).exists():  # a server was killed in `_replace`
            if folder.exists():
                shutil.rmtree(aside)
            else:
                aside.rename(folder)


def _replace(folder: Path, draft: Path) -> None:
    _sync(draft)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not folder.exists():
        draft.rename(folder)
    elif not _exchange(folder, draft):
        # Between the first two renames, and after a kill there, servers read the folder that is set aside.
        aside = folder.rename(set_aside(folder))
        draft.rename(folder)
        aside.rename(draft)
    _sync(folder.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. Return False where that can't be done, as on NFS and on macOS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
