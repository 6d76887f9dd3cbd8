"""Adapters in folders under the operator's roots."""

# Unlike Path's methods, os.path's take an overlong name for a missing one.
# ruff: noqa: PTH112, PTH113, PTH208

import os
import stat
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePath

from lorikeet_router.errors import AdapterError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.disk import Disk, in_background
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    adapter_files,
    is_gguf,
    is_truncated,
)
from lorikeet_router.storage.location import File, Listing, OutageError, RewrittenError, version_of

_CHUNK_BYTES = 8 << 20  # chunks of 1 MiB made a load no cheaper


@dataclass(frozen=True, slots=True)
class LocalFolder:
    path: Path
    disk: Disk = field(compare=False)
    root: Path | None = None  # set for an absolute id, which must lie under this root's real path
    remote = False
    address = None
    ttl = 0.0

    @classmethod
    def under(cls, root: Path, adapter_id: str, disk: Disk) -> "LocalFolder | None":
        """Return an id's folder, or None if it has `..`. The operator's symlinks are followed."""
        name = PurePath(adapter_id)
        if ".." in name.parts or "\0" in adapter_id:
            return None
        path = root / name
        return cls(path, disk, None if path.is_relative_to(root) else root)

    async def list_files(self) -> Listing | None:
        return await self.disk.run(self._list_files)

    async def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        with _explained(file.name):
            opened = await self.disk.run(lambda: Path(listing.location, file.name).open("rb"))  # noqa: SIM115
            try:
                while chunk := await self.disk.run(
                    lambda: opened.read(min(_CHUNK_BYTES, file.size - opened.tell()))
                ):
                    yield chunk
                if _stamp(await self.disk.run(lambda: os.fstat(opened.fileno()))) != file.stamp:
                    raise RewrittenError
            finally:
                in_background(opened.close)

    def _list_files(self) -> Listing | None:
        if self.root is not None and not self.path.is_relative_to(os.path.realpath(self.root)):
            return None
        if is_gguf(self.path.name) and os.path.isfile(self.path):
            return Listing("local", "", (), other_names=(self.path.name,))
        if not checkpoints.is_folder(self.path):
            if os.path.isdir(aside := set_aside(self.path)):
                return replace(_list(aside), target=os.path.realpath(self.path))
            if not os.path.isdir(self.path):  # the upload may have ended since the first look
                return None
        target = Path(os.path.realpath(self.path))
        listing = _latest(target.parent) if checkpoints.means_latest(target) else _list(target)
        if listing and target != self.path and _linked_at(self.path) >= listing.written_at:
            listing = replace(listing, written_at=0.0)  # a link made after the last write publishes the files
        return listing and replace(listing, target=str(target))


def set_aside(folder: Path) -> Path:
    """Return where an upload keeps the old version, on a volume that can't swap two folders in one step."""
    return folder.parent / f".{folder.name}.replaced"


def stalled() -> OutageError:
    return OutageError(
        "the disk of its folder doesn't answer; try again, or have the operator check the volume"
    )


def _latest(run: Path) -> Listing | None:
    """List the highest complete checkpoint. Without one, list the highest, so that its fault is reported."""
    highest = None
    for name in checkpoints.in_folder(run):
        with suppress(RewrittenError):  # it is being pruned
            if os.path.isdir(run / name):
                listing = _list(Path(os.path.realpath(run / name)))
                if not listing.validate() and not listing.truncated:
                    return listing
                highest = highest or listing
    return highest


def _list(folder: Path) -> Listing:
    found = {}
    for name in _candidates(folder):
        with _explained(name), suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((status := (folder / name).stat()).st_mode):
                found[name] = status
    files = tuple(File(name, found[name].st_size, _stamp(found[name])) for name in adapter_files(found))
    truncated = any(
        _is_truncated(folder, file) for file in files if file.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    )
    listing = Listing("local", version_of(files), files, location=str(folder), truncated=truncated)
    times = [found[file.name].st_ctime for file in files]
    if listing.validate():  # perhaps a file has just been removed, to be written again
        with _explained("folder"):
            times.append(folder.stat().st_ctime)
            listing = replace(listing, other_names=tuple(os.listdir(folder)))
    elif _moved_at(folder) > max(times):
        times = [0.0]  # a folder that was moved here after the last write, as by an upload, is whole
    return replace(listing, written_at=max(times))


def _candidates(folder: Path) -> Sequence[str]:
    """The adapter's files that may exist. Each request lists its folder, and most of them are missing."""
    try:
        names = set(map(str.lower, os.listdir(folder)))  # some file systems ignore the case
    except OSError:  # its files may be readable all the same
        return ADAPTER_FILES
    return [name for name in ADAPTER_FILES if name.partition("/")[0] in names]


@lru_cache(maxsize=4096)
def _is_truncated(folder: Path, file: File) -> bool:
    """Read each version's header only once. The file's stamp is a part of the key."""
    return is_truncated(folder / file.name)


def _moved_at(folder: Path) -> float:
    """Return when the folder was renamed, or zero if its entries have changed since."""
    with _explained("folder"):
        status = folder.stat()
    return status.st_ctime if status.st_ctime > status.st_mtime else 0.0


def _linked_at(path: Path) -> float:
    """Return when the newest symbolic link in the path was made."""
    with _explained("folder"):
        return max((one.lstat().st_ctime for one in (path, *path.parents) if one.is_symlink()), default=0.0)


def _stamp(status: os.stat_result) -> str:
    # The change time catches a copy that keeps the size and the modification time, as `cp -p` may.
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:  # it was there a moment ago
        raise RewrittenError from error
    except OSError as error:
        raise AdapterError(
            f"the server can't read its {name} ({error.strerror}); check its permissions and its volume"
        ) from error
