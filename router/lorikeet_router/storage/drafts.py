"""Folders that uploads are written to before anyone may see them. Several servers may share their parent.

    TOKEN/       an upload's files, or the version that it has replaced
    TOKEN.draft  locked by the server that owns the folder

The kernel drops a dead process's locks, so an unlocked draft was left by a kill, and is removed.
"""

import fcntl
import logging
import secrets
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from lorikeet_router.storage.disk import Disk, DiskError
from lorikeet_router.storage.disk_cache import FileLock

logger = logging.getLogger(__name__)

T = TypeVar("T")


class UploadDisk(Disk):
    """The volume that uploads are written to. Its faults raise DiskError."""

    def __init__(self) -> None:
        super().__init__(lambda: DiskError("the server's disk for uploads doesn't answer; try again"))

    async def run(self, call: Callable[[], T], extra_seconds: float = 0.0) -> T:
        try:
            return await super().run(call, extra_seconds)
        except OSError as error:
            logger.warning("An upload can't be written: %s", error)  # only the log gets the path
            raise DiskError(
                f"the server can't write the upload ({error.strerror}); the operator should make room, "
                "or check the volume"
            ) from error


@dataclass(frozen=True, slots=True)
class Draft:
    folder: Path
    _lock: FileLock
    _disk: Disk

    async def run(self, call: Callable[[], T], extra_seconds: float = 0.0) -> T:
        """Make a blocking call on the folder. One that has timed out can't run after the folder's removal."""
        return await self._disk.run(partial(self._lock.guard, call), extra_seconds)


@asynccontextmanager
async def new_draft(parent: Path, disk: Disk) -> AsyncIterator[Draft]:
    """Yield an empty folder. Whatever is at its path when the block ends is removed."""
    folder = parent / secrets.token_hex(16)
    lock = _lock_of(folder)

    def create() -> None:
        sweep(parent)
        while not (lock.take() or lock.closed):  # another server's sweep may get to the lock first
            pass
        lock.guard(folder.mkdir)

    try:
        await disk.run(create)
        yield Draft(folder, lock, disk)
    finally:
        with suppress(DiskError):
            await disk.run(partial(lock.close, partial(_remove, folder)))


def sweep(parent: Path) -> None:
    """Remove the drafts of servers that were killed."""
    for path in parent.glob("*.draft"):
        if (lock := _lock_of(folder := path.with_suffix(""))).take():
            lock.close(partial(_remove, folder))


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".draft"), fcntl.LOCK_EX)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".draft").unlink(missing_ok=True)
