"""Adapters in folders under the operator's roots."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from lorikeet_router.adapters.files import ALL_FILES, wanted_files
from lorikeet_router.adapters.place import File, Listing, RewrittenError, version_of
from lorikeet_router.errors import AdapterError

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class LocalFolder:
    path: Path
    address = None
    trusted_seconds = 0.0

    @classmethod
    def under(cls, root: Path, adapter_id: str) -> "LocalFolder | None":
        """The id is confined by its spelling. Links in a root are the operator's own, and are followed."""
        name = PurePath(adapter_id)
        if ".." in name.parts or (name.is_absolute() and not name.is_relative_to(root)):
            return None
        return cls(root / name)

    async def look(self) -> Listing | None:
        # Even a stat goes to a thread: on a network volume it can take long enough to stall every stream.
        return await asyncio.to_thread(self._look)

    async def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        with _explained(file.name), await asyncio.to_thread((self.path / file.name).open, "rb") as opened:
            while chunk := await asyncio.to_thread(opened.read, min(_CHUNK_BYTES, file.size - opened.tell())):
                yield chunk
            if _stamp(await asyncio.to_thread(os.fstat, opened.fileno())) != file.stamp:
                raise RewrittenError

    def _look(self) -> Listing | None:
        # Unlike Path.is_dir, this takes an overlong name for a missing one.
        if not os.path.isdir(self.path):  # noqa: PTH112
            return None
        found = {}
        for name in ALL_FILES:
            with _explained(name):
                if (path := self.path / name).exists() and stat.S_ISREG((status := path.stat()).st_mode):
                    found[name] = status
        files = tuple(File(name, found[name].st_size, _stamp(found[name])) for name in wanted_files(found))
        listing = Listing("local", version_of(files), files)
        times = [found[file.name].st_ctime for file in files]
        if listing.lack():  # perhaps a file has just been removed, to be written again
            with _explained("folder"):
                times.append(self.path.stat().st_ctime)
        return replace(listing, written_at=max(times))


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
