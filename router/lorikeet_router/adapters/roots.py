"""Lists the adapters under the adapter roots, from scans that run in the background."""

import asyncio
import heapq
import logging
import os
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterError
from lorikeet_router.storage.disk import in_background
from lorikeet_router.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSource, is_complete_adapter
from lorikeet_router.storage.s3 import S3Client
from lorikeet_router.storage.s3_address import S3Address

logger = logging.getLogger(__name__)

MAX_FOLDERS = 500_000  # that one scan visits; in S3, keys
MAX_DEPTH = 12
MAX_ID_LENGTH = 1024  # the longest that a request can send
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 10, 60.0  # so that scanning takes about a tenth of the time
_MIN_S3_PAUSE_SECONDS = 10.0  # S3 charges for each listing
_PROGRESS_SECONDS = 0.5  # how often a first scan publishes what it has found so far


class Available(NamedTuple):
    """An adapter that a root holds. Its files have not been read."""

    id: str
    source: AdapterSource


class RootIndex:
    """The ids under the roots that a request reaches without naming a source."""

    def __init__(self, config: SourceConfig, s3: S3Client) -> None:
        searched = {None: ("local", "s3"), "local": ("local", "s3"), "s3": ("s3",), "hub": ()}
        usable = set(searched[config.default_adapter_source]).intersection(config.allowed_adapter_sources)
        scanners = (_Scanner(root, s3) for root in config.adapter_root)
        self._scanners = [scanner for scanner in scanners if scanner.source in usable]

    @property
    def complete(self) -> bool:
        return all(scanner.complete for scanner in self._scanners)

    async def refresh(self, timeout: float, tenant_prefixes: Collection[str] = ()) -> None:
        """Start the scans that are due, and wait until each has ended or is `timeout` seconds old."""
        for task, started_at in [scanner.start(tenant_prefixes) for scanner in self._scanners]:
            if not task.done() and (left := started_at + timeout - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=left)

    def expire(self) -> None:
        """Make the next listing scan again, after an upload or a deletion."""
        for scanner in self._scanners:
            scanner.due_at = 0.0

    def starting_with(self, prefixes: Iterable[str]) -> Iterator[Available]:
        """Yield the ids that have one of the prefixes, sorted, without reading the others."""
        ranges = [scanner.starting_with(prefix) for prefix in prefixes for scanner in self._scanners]
        merged = heapq.merge(*ranges, key=lambda one: one.id)  # stable, so the first root wins
        return (next(same) for _, same in groupby(merged, lambda one: one.id))

    def around(self, adapter_id: str, count: int) -> Iterator[str]:
        """Yield the ids that sort next to this one: `count` on each side, in each root."""
        for scanner in self._scanners:
            index = bisect_left(ids := scanner.ids, adapter_id)
            yield from ids[max(0, index - count) : index + count]


class _Scanner:
    """Scans one root, one scan at a time, so that a stalled root costs one thread and no more."""

    def __init__(self, root: Path | S3Address, s3: S3Client) -> None:
        self.source: AdapterSource = "local" if isinstance(root, Path) else "s3"
        self.ids: list[str] = []  # sorted; replaced, and never changed in place
        self.complete = False
        self._root = root
        self._s3 = s3
        self._tenant_prefixes: set[str] = set()  # of the tenants that have asked for a listing
        self._scan: tuple[asyncio.Task[None], float] | None = None
        self.due_at = 0.0
        self._found: list[str] = []  # by the running scan
        self._publish_at = 0.0

    def start(self, tenant_prefixes: Collection[str]) -> tuple[asyncio.Task[None], float]:
        """Start a scan if one is due. Return the latest scan, and the time at which it began."""
        now = time.monotonic()
        if new := {prefix.removesuffix("*") for prefix in tenant_prefixes} - self._tenant_prefixes - {""}:
            self._tenant_prefixes |= new
            if not self.complete:
                self.due_at = now
        if self._scan is None or (self._scan[0].done() and now >= self.due_at):
            self._scan = asyncio.create_task(self._run(now)), now
        return self._scan

    def starting_with(self, prefix: str) -> Iterator[Available]:
        ids = self.ids
        onward = (ids[index] for index in range(bisect_left(ids, prefix), len(ids)))
        return (Available(one, self.source) for one in takewhile(lambda one: one.startswith(prefix), onward))

    async def _run(self, started_at: float) -> None:
        self._found = []
        self._publish_at = float("inf") if self.ids else started_at + _PROGRESS_SECONDS
        try:
            if isinstance(self._root, Path):
                await asyncio.wrap_future(in_background(partial(self._scan_folder, self._root)))
            else:
                await self._scan_bucket(self._root)
        except (OSError, AdapterError) as error:
            logger.warning("The adapters in %s can't be listed: %s", self._root, error)
            self.complete = False
        finally:
            now, least = time.monotonic(), _MIN_S3_PAUSE_SECONDS if self.source == "s3" else 0
            self.due_at = now + max(least, min(_PAUSE_FACTOR * (now - started_at), _MAX_PAUSE_SECONDS))

    def _scan_folder(self, root: Path) -> None:
        folders = _walk(root)
        for folder in islice(folders, MAX_FOLDERS):
            self._add(*folder)
        self._publish(complete=next(folders, None) is None)

    async def _scan_bucket(self, root: S3Address) -> None:
        async def scan(stem: str) -> bool:
            files = defaultdict[str, set[str]](set)
            async with aclosing(self._s3.keys(root, stem)) as keys:
                for _count in range(MAX_FOLDERS):
                    if (key := await anext(keys, None)) is None:
                        return True
                    folder, _, name = key.rpartition("/")
                    if name == ADAPTER_CONFIG or name in ADAPTER_WEIGHTS:
                        files[folder].add(name)
                        if is_complete_adapter(files[folder]):
                            self._add(folder, files.pop(folder))
            return False

        if not (complete := await scan("")):
            # Keys come sorted, so the limit would always cut off the same tenants.
            scanned: set[str] = set()
            while left := self._tenant_prefixes - scanned:
                scanned.add(stem := left.pop())
                await scan(stem)
        self._publish(complete)

    def _add(self, folder: str, files: Collection[str]) -> None:
        if is_complete_adapter(files) and _is_listed(folder):
            self._found.append(folder)
        if time.monotonic() > self._publish_at:
            self._publish(complete=False)
            self._publish_at = time.monotonic() + _PROGRESS_SECONDS

    def _publish(self, complete: bool) -> None:
        self._found.sort()
        self.ids, self.complete = list(dict.fromkeys(self._found)), complete


def _is_listed(adapter_id: str) -> bool:
    """Whether a request can spell the id, and none of its folders is hidden."""
    plain = all(part and part[0] != "." for part in adapter_id.split("/"))
    return plain and adapter_id.isprintable() and len(adapter_id) <= MAX_ID_LENGTH


def _walk(root: Path) -> Iterator[tuple[str, Collection[str]]]:
    """Yield each folder's id and its files' names. Raises OSError only if the root itself can't be read.

    Folders are visited round-robin, one subfolder at a time, so that a huge one can't use up the scan.
    """
    # A row has a folder's id and a slash, the real paths from the root to it, and its unvisited subfolders.
    queue: deque[tuple[str, tuple[str, ...], list[tuple[str, bool]]]] = deque()
    with suppress(FileNotFoundError):  # a trainer may create the root later
        queue.append(("", (os.path.realpath(root),), _read_folder(str(root))[1]))
    while queue:
        prefix, trail, subfolders = row = queue.popleft()
        if not subfolders:
            continue
        queue.append(row)
        name, is_link = subfolders.pop()
        path = f"{trail[-1]}/{name}"
        with suppress(OSError):  # it is closed to the server, or has just been removed
            if is_link:
                path = os.path.realpath(path)
                if any(Path(above).is_relative_to(path) for above in trail):
                    continue  # the link leads back up, so following it would never end
            files, below = _read_folder(path)
            yield prefix + name, files
            if below and len(trail) < MAX_DEPTH:
                queue.append((f"{prefix}{name}/", (*trail, path), below))


def _read_folder(path: str) -> tuple[list[str], list[tuple[str, bool]]]:
    """Return a folder's adapter files, and its visible subfolders, each with whether it is a link."""
    files, subfolders = [], []
    with os.scandir(path) as entries:
        for entry in entries:
            with suppress(OSError):  # such as a link to itself
                if entry.name == ADAPTER_CONFIG or entry.name in ADAPTER_WEIGHTS:
                    files += [entry.name] if entry.is_file() else []
                elif entry.name[0] != "." and entry.is_dir():
                    subfolders.append((entry.name, entry.is_symlink()))
    return files, subfolders
