"""The disk cache's layout and eviction. Several servers may share the folder, and any may be killed.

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
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import TypeVar

from lorikeet_router.storage.disk import DiskError
from lorikeet_router.storage.location import File, Listing, digest
from lorikeet_router.utils.sizes import format_size

T = TypeVar("T")

FORMAT = "v1"  # another layout takes another folder, so that old and new servers can share a volume
_SPARE_EVERY = 50  # a large cache evicts a fiftieth more than it must, so that it needn't count every time
_SAVED_FIELDS = ("source", "version", "files", "within", "private", "written_at")  # fixed in v1


class FileLock:
    """A `flock` that threads take and close. Closing waits for work in progress, and prevents later work."""

    def __init__(self, path: Path, how: int) -> None:
        self._path = path
        self._how = how
        self._file: FileIO | None = None
        self.closed = False
        self._mutex = threading.Lock()

    def take(self) -> bool:
        """Take the lock without waiting, or confirm it. Return False while another process has it."""
        with self._mutex:
            if self._file is not None and not _is_linked(self._file, self._path):
                self._file.close()
                self._file = None
            if self._file is None and not self.closed:
                if not self._path.parent.is_dir():
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = _lock(self._path, self._how)
            if self._file is not None:
                os.utime(self._file.fileno())  # eviction reads a lease's time as the last use
            return self._file is not None

    def guard(self, call: Callable[[], T]) -> T:
        """Make a call that needs the lock. One that was given up on must not run after the lock has gone."""
        with self._mutex:
            if self.closed:
                raise ValueError("the lock is closed")
            return call()

    def close(self, first: Callable[[], None] | None = None) -> None:
        with self._mutex:
            self.closed = True
            if self._file is not None:
                with self._file:
                    if first is not None:
                        first()
                self._file = None


class DiskCache:
    """The files of the cache. Methods that touch the disk block, but none waits for another process."""

    def __init__(self, folder: Path, budget: int, in_use: Callable[[Path], bool]) -> None:
        self._root = folder / FORMAT
        self._budget = budget
        self._in_use = in_use  # by this process, whether or not its lease could be locked
        self._has_counted = False

    def folder(self, listing: Listing) -> Path:
        return _folder_of(self._root, listing)

    def has(self, listing: Listing) -> bool:
        """Check file by file, since cleaners of temporary folders leave the folders."""
        folder = self.folder(listing)
        return all((folder / file.name).exists() for file in listing.files)

    def claim(self, listing: Listing) -> FileLock:
        """Return the lock, not yet taken, that gives the right to fill a leased entry."""
        return FileLock(self.folder(listing).with_suffix(".writer"), fcntl.LOCK_EX)

    def begin(self, listing: Listing) -> Path | None:
        """Make room for a claimed entry, and return the folder to fill. It counts in full from now on.

        Returns None while another process holds the cache's lock.
        """
        folder = self.folder(listing)
        if (lock := _lock(self._root / "lock", fcntl.LOCK_EX)) is None:
            return None
        with lock:
            _clear(folder)
            disk = shutil.disk_usage(self._root)
            if 0 < disk.total < listing.size:  # some network volumes report no size
                raise DiskError(
                    f"the disk of the server's cache has only {format_size(disk.total)}; "
                    "the operator should give another --adapter-cache"
                )
            if disk.total and disk.free < listing.size:
                self.evict(listing.size - disk.free)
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
        for file in listing.files:
            (folder.with_suffix(".partial") / file.name).stat()  # a cleaner may have been at the draft
        folder.with_suffix(".partial").rename(folder)

    def abandon(self, listing: Listing) -> None:
        shutil.rmtree(self.folder(listing).with_suffix(".partial"), ignore_errors=True)

    def evict(self, size: int) -> int:
        """Free `size` bytes by removing the least recently used idle entries. Return the bytes freed."""
        freed = 0
        for key in sorted(_keys(os.listdir(self._root)), key=self._last_use):  # noqa: PTH208
            if freed >= size:
                break
            folder = self._root / key
            exists = folder.exists() or folder.with_suffix(".partial").exists()
            freed += size_of(folder) if self._remove(key) and exists else 0
        return freed

    def save_listing(self, address: str, listing: Listing | None) -> None:
        """Save an address's listing, to serve it during an outage. None deletes it."""
        path = self._listing_path(address)
        if listing is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(exist_ok=True)
        fields = asdict(listing)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_text(json.dumps({name: fields[name] for name in _SAVED_FIELDS}))
            draft.replace(path)

    def load_listing(self, address: str) -> Listing | None:
        """Return the saved listing, if its files are still here."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads(self._listing_path(address).read_bytes())
            fields["files"] = tuple(File(**file) for file in fields["files"])
            listing = Listing(**fields, target=address, location=address)
            if self.has(listing):
                return listing
        return None

    def _listing_path(self, address: str) -> Path:
        return self._root / "names" / digest([address], 32)

    def _make_room(self, size: int) -> int:
        """Evict until `size` more bytes fit the budget. Return the bytes then taken, `size` included."""
        names = set(os.listdir(self._root))  # noqa: PTH208
        keys = _keys(names)
        # What isn't whole, and nobody leases, was left by a failure or a kill.
        unfinished = {key for key in keys - names if not self._remove(key)}
        whole = keys & names
        counted = whole | {key for key in unfinished if f"{key}.partial" in names}
        total = size + sum(size_of(self._root / key) for key in counted)
        if total > self._budget:
            spare = total // _SPARE_EVERY if len(whole) >= _SPARE_EVERY else 0
            total -= self.evict(total - self._budget + spare)
        if total <= self._budget:
            return total
        raise DiskError(
            f"the disk cache's {format_size(self._budget)} are taken by adapters in use; try again, "
            "or start the server with a larger --adapter-cache-size"
        )

    def _last_use(self, key: str) -> int:
        with suppress(FileNotFoundError):
            return (self._root / f"{key}.lease").stat().st_mtime_ns
        return 0

    def _remove(self, key: str) -> bool:
        """Remove an entry unless someone leases it."""
        folder = self._root / key
        if self._in_use(folder) or (lease := _lock(folder.with_suffix(".lease"), fcntl.LOCK_EX)) is None:
            return False
        with lease:
            _clear(folder)
            for suffix in (".writer", ".lease"):
                folder.with_suffix(suffix).unlink(missing_ok=True)
        return True


@lru_cache(maxsize=1024)  # one Path for each version also makes it quick to hash and to compare
def _folder_of(root: Path, listing: Listing) -> Path:
    return root / f"{digest((listing.source, listing.within, listing.version), 32)}-{listing.size}"


def lease_of(folder: Path) -> FileLock:
    """Return the lock, not yet taken, that keeps an entry from being removed, even before it is filled."""
    return FileLock(folder.with_suffix(".lease"), fcntl.LOCK_SH)


def size_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def _keys(names: Iterable[str]) -> set[str]:
    return {key for name in names if (key := name.partition(".")[0]).partition("-")[2].isdecimal()}


def _lock(path: Path, how: int) -> FileIO | None:
    """Lock without waiting. None if it is taken, or if its last holder has unlinked the file."""
    with ExitStack() as on_failure, suppress(BlockingIOError):
        file = on_failure.enter_context(FileIO(path, "a+"))
        fcntl.flock(file, how | fcntl.LOCK_NB)
        if _is_linked(file, path):
            on_failure.pop_all()
            return file
    return None


def _is_linked(file: FileIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _clear(folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(partial))
