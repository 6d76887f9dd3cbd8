"""Copies of adapters on disk, within a budget. Several servers may share the folder, and any may be killed.

    v1/KEY/          one version's files, whole: the folder gets this name by a rename
    v1/KEY.partial/  the same while it is written or removed
    v1/KEY.lease     locked, shared, by all who need the entry, and exclusively by whoever removes it
    v1/KEY.writer    locked by whoever fills the entry
    v1/names/        for each address, the listing last served from it
    v1/lock          locked while room is made; it holds a count of bytes that the entries don't exceed

A KEY ends with the entry's size. The kernel drops a dead process's locks, so nothing needs repair.
"""

import fcntl
import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path

from lorikeet_router.adapters.place import File, Listing, digest
from lorikeet_router.errors import AdapterError
from lorikeet_router.sizes import format_size

FORMAT = "v1"  # another layout takes another folder, so that old and new servers can share a volume
_SPARE_EVERY = 50


class DiskCache:
    """Every method blocks. A lock lasts until the file that is returned for it is closed."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._root = folder / FORMAT
        self._budget = budget
        self._has_counted = False

    def folder(self, listing: Listing) -> Path:
        return self._root / f"{digest((listing.source, listing.within, listing.version), 32)}-{listing.size}"

    def has(self, listing: Listing) -> bool:
        """File by file, since cleaners of temporary folders leave the folders."""
        folder = self.folder(listing)
        return all((folder / file.name).exists() for file in listing.files)

    def lease(self, listing: Listing) -> FileIO:
        """Keep the entry from being removed, even before it is filled, and mark it as just used."""
        self._root.mkdir(parents=True, exist_ok=True)
        while (lease := _lock(self.folder(listing).with_suffix(".lease"), fcntl.LOCK_SH)) is None:
            pass  # it was removed while we waited
        os.utime(lease.fileno())
        return lease

    def claim(self, listing: Listing) -> FileIO | None:
        """The right to fill a leased entry. None while another has it."""
        return _lock(self.folder(listing).with_suffix(".writer"), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def begin(self, listing: Listing) -> Path:
        """Make room for a claimed entry, and return the folder to fill. It counts in full from now on."""
        if listing.size > self._budget:
            raise AdapterError(
                f"it has {format_size(listing.size)}, and the disk cache {format_size(self._budget)}; "
                "start the server with a larger --adapter-cache-size"
            )
        folder = self.folder(listing)
        with (self._root / "lock").open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _clear(folder)
            # Counting takes as long as there are entries, so it is done only when room may be short.
            lock.seek(0)
            known = noted if self._has_counted and (noted := lock.read()).isdigit() else None
            lock.truncate(0)
            if known is None or (total := int(known) + listing.size) > self._budget:
                total, self._has_counted = self._make_room(listing.size), True
            lock.write(b"%d" % total)
            folder.with_suffix(".partial").mkdir()
        return folder.with_suffix(".partial")

    def finish(self, listing: Listing) -> None:
        folder = self.folder(listing)
        folder.with_suffix(".partial").rename(folder)

    def abandon(self, listing: Listing) -> None:
        shutil.rmtree(self.folder(listing).with_suffix(".partial"), ignore_errors=True)

    def note(self, address: str, listing: Listing | None) -> None:
        """Keep what the address stood for, for when its source can't be asked. None forgets it."""
        path = self._note_path(address)
        if listing is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_text(json.dumps(asdict(listing)))
            draft.replace(path)

    def recall(self, address: str) -> Listing | None:
        """What was noted, if its files are still here."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads(self._note_path(address).read_bytes())
            listing = Listing(**fields | {"files": tuple(File(**file) for file in fields["files"])})
            if self.has(listing):
                return listing
        return None

    def _note_path(self, address: str) -> Path:
        return self._root / "names" / digest([address], 32)

    def _make_room(self, size: int) -> int:
        """Returns the bytes that are then taken, `size` included."""
        names = set(os.listdir(self._root))  # noqa: PTH208
        keys = {key for name in names if (key := name.partition(".")[0]).partition("-")[2].isdecimal()}
        # What isn't whole, and nobody leases, was left by a failure or a kill.
        unfinished = {key for key in keys - names if not _remove(self._root / key)}
        whole = keys & names
        counted = whole | {key for key in unfinished if f"{key}.partial" in names}
        total = size + sum(map(_size, counted))
        if total > self._budget:
            spare = len(whole) // _SPARE_EVERY  # so that the next ones find room without counting
            for key in sorted(whole, key=self._last_use):
                if total <= self._budget and (spare := spare - 1) < 0:
                    break
                total -= _size(key) if _remove(self._root / key) else 0
        if total <= self._budget:
            return total
        raise AdapterError(
            f"the disk cache's {format_size(self._budget)} are taken by adapters in use; try again, "
            "or start the server with a larger --adapter-cache-size"
        )

    def _last_use(self, key: str) -> int:
        with suppress(FileNotFoundError):
            return (self._root / f"{key}.lease").stat().st_mtime_ns
        return 0


def _size(key: str) -> int:
    return int(key.partition("-")[2])


def _lock(path: Path, how: int) -> FileIO | None:
    """None if it is taken, or if its last holder has unlinked the file, which then guards nothing."""
    file = FileIO(path, "a+")
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, how)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    return None


def _remove(folder: Path) -> bool:
    """Unless someone leases it."""
    if (lease := _lock(folder.with_suffix(".lease"), fcntl.LOCK_EX | fcntl.LOCK_NB)) is None:
        return False
    with lease:
        _clear(folder)
        for suffix in (".writer", ".lease"):
            folder.with_suffix(suffix).unlink(missing_ok=True)
    return True


def _clear(folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(partial))
