"""From an adapter's name to its files on disk: where to look, and in which order."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lorikeet_router.adapters.hub_access import HubAccess
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.versions import Versions
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.buckets import Buckets
from lorikeet_router.storage.disk import Disk
from lorikeet_router.storage.downloads import Downloads
from lorikeet_router.storage.files import AdapterFiles, AdapterSource
from lorikeet_router.storage.hub import HubFolder
from lorikeet_router.storage.local import LocalFolder
from lorikeet_router.storage.location import Location, MissingError, OutageError
from lorikeet_router.storage.s3 import S3Folder
from lorikeet_router.storage.s3_address import SCHEME, S3Address

_NO_ROOT = "no adapter root (--adapter-root) has it"
_NO_HUB_ID = "it is not a hub id of the form org/name[/subfolder][@revision]"
_NO_OBJECTS = "S3 has no objects right under that prefix; name the folder that the trainer saved"
_PRUNED = f"if its trainer has pruned that checkpoint, name the run's /{checkpoints.LATEST}"


class Resolver:
    def __init__(self, config: SourceConfig, is_resident: Callable[[Path], bool] = lambda _: False) -> None:
        """`is_resident` says whether the pool holds the adapter of a folder in the disk cache."""
        self.buckets = Buckets()
        self._config = config
        self._downloads = Downloads(config, is_resident)
        self._versions = Versions(self._downloads, config.quiet_seconds)
        self._hub = HubAccess(self._versions, config.hub_token)
        self._disks: defaultdict[Path, Disk] = defaultdict(lambda: Disk(_stalled))
        self._open_prefixes = (*config.buckets, *(r for r in config.roots if isinstance(r, S3Address)))

    async def find(
        self, name: AdapterName, held: ExitStack | None = None, fresh: bool = False
    ) -> AdapterFiles:
        """Return the current version, if this caller may have it. Every request must ask.

        The files stay on disk until `held` is closed: a request passes the stack that ends with it, as its
        adapter may be loaded at any time until then. Raises AdapterError, which doesn't repeat the name.

        `fresh` is for an explicit load. It gets what the source holds at this moment or fails, and no later
        request gets an older version.
        """
        source = name.source or ("s3" if name.id.startswith(SCHEME) else self._config.default_source)
        with self._finding(name.id) as briefly:
            return await self._search(name, source, held or briefly, fresh)

    async def find_folder(
        self, folder: Path | S3Address, held: ExitStack | None = None, fresh: bool = False
    ) -> AdapterFiles:
        """Like `find`, for a folder that the operator has named. No root or bucket need open it."""
        is_local = isinstance(folder, Path)
        place = LocalFolder(folder, self.disk(folder)) if isinstance(folder, Path) else self._in_s3(folder)
        with self._finding(str(folder)) as briefly:
            if files := await self._versions.current(str(folder), place, held or briefly, fresh):
                return files
            raise MissingError("its folder is gone; put it back" if is_local else _NO_OBJECTS)

    def keep(self, files: AdapterFiles) -> Callable[[], None]:
        """Keep a version that is still held in the disk cache, and return the function that ends that."""
        return self._downloads.leases.keep(files.folder)

    def disk(self, root: Path) -> Disk:
        """Return the threads for blocking calls under a root, so that a stalled root holds up no other."""
        return self._disks[root]

    def invalidate(self, adapter_id: str) -> None:
        """Ask its source again the next time, as after a refusal that its owner may have repaired."""
        self._versions.forget(adapter_id)

    @contextmanager
    def _finding(self, adapter_id: str) -> Iterator[ExitStack]:
        with ExitStack() as briefly:
            try:
                yield briefly
            except AdapterNotFoundError:
                self._versions.forget(adapter_id, only_misses=True)  # so that an upload is found at once
                raise

    async def _search(
        self, name: AdapterName, source: AdapterSource | None, held: ExitStack, fresh: bool
    ) -> AdapterFiles:
        allowed = self._config.allowed
        if source is not None and source not in allowed:
            raise AdapterNotFoundError(
                f"the source {source!r} is turned off (--allowed-adapter-sources); use {' or '.join(allowed)}"
            )
        for place in self._places(name.id, source):
            if files := await self._versions.current(name.id, place, held, fresh):
                return files
        if source == "s3":
            raise MissingError(self._not_in_s3(name.id))
        pruned = f"; {_PRUNED}" if checkpoints.is_checkpoint(Path(name.id).name) else ""
        if source == "local" or "hub" not in allowed:
            raise MissingError(_NO_ROOT + pruned)
        if (folder := HubFolder.parse(name.id, self._config.refresh_seconds)) is None:
            raise MissingError(_NO_HUB_ID if source else f"{_NO_ROOT}, and {_NO_HUB_ID}{pruned}")
        try:
            return await self._hub.find(name, folder, held, fresh)
        except AdapterNotFoundError as error:
            if source or not self._config.roots:
                raise
            # An id such as run/checkpoint-2 only looks like a hub id, so the roots are named first.
            reason = f"{str(error).partition(';')[0]}{pruned}" if pruned else error
            raise AdapterNotFoundError(f"{_NO_ROOT}, and {reason}") from error

    def _places(self, adapter_id: str, source: AdapterSource | None) -> Iterator[Location]:
        """Yield all but the hub, which is asked last."""
        if source == "hub":
            return
        allowed = self._config.allowed
        for root in () if adapter_id.startswith(SCHEME) else self._config.roots:
            if isinstance(root, S3Address):
                if "s3" in allowed and (prefix := self._open_prefix(f"{root}/{adapter_id}")):
                    yield self._in_s3(prefix)
            elif source != "s3" and "local" in allowed:
                yield from filter(None, [LocalFolder.under(root, adapter_id, self.disk(root))])
        if source == "s3" and (prefix := self._open_prefix(adapter_id)):
            yield self._in_s3(prefix)

    def _in_s3(self, prefix: S3Address) -> S3Folder:
        return S3Folder(prefix, self._config.refresh_seconds, self.buckets)

    def _open_prefix(self, text: str) -> S3Address | None:
        with suppress(ValueError):
            prefix = S3Address.parse(text)
            if any(opened.contains(prefix) for opened in self._open_prefixes):
                return prefix
        return None

    def _not_in_s3(self, adapter_id: str) -> str:
        if not self._open_prefixes:
            return "S3 is off until the operator names a bucket with --allowed-s3-buckets or --adapter-root"
        if self._open_prefix(adapter_id):
            return _NO_OBJECTS
        return f"{_NO_ROOT}, and it is not an {SCHEME}bucket/prefix that --allowed-s3-buckets opens"


def _stalled() -> OutageError:
    return OutageError(
        "the disk of its folder doesn't answer; try again, or have the operator check the volume"
    )
