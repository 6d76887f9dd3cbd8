"""Resolves an adapter id to its current version on disk, by searching the roots, S3 and the hub in order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from lorikeet_router.adapters.hub_access import HubAccess
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.versions import Versions
from lorikeet_router.config import NamedAdapter, SourceConfig
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.adapter_cache import AdapterCache
from lorikeet_router.storage.disk import Disk
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.hub import HubFolder, cache_root
from lorikeet_router.storage.local import LocalFolder, stalled
from lorikeet_router.storage.location import Location, MissingError
from lorikeet_router.storage.s3 import S3Client, S3Folder
from lorikeet_router.storage.s3_address import SCHEME, S3Address

_NO_ROOT = "no adapter root (--adapter-root) has it"
_NO_HUB_ID = "it is not a hub id of the form org/name[/subfolder][@revision]"
_NO_OBJECTS = "S3 has no objects right under that prefix; name the folder that the trainer saved"
_PRUNED = f"; if its trainer has pruned that checkpoint, name the run's /{checkpoints.LATEST}"


class Resolver:
    """Every request asks the resolver, which is also how access to a private adapter is checked.

    Returned files stay on disk until `leases` is closed. A request passes the stack that ends with it,
    since a shard may load its adapter at any time until then. Errors don't repeat the adapter's id.

    `fresh` is for explicit loads. It returns what the source holds at this moment or fails, and no later
    request gets an older version.
    """

    def __init__(self, config: SourceConfig, is_resident: Callable[[Path], bool] = lambda _: False) -> None:
        self.s3 = S3Client()
        self.cache_folder = config.adapter_cache or cache_root() / "adapters"
        self.cache = AdapterCache(
            self.cache_folder,
            budget=config.adapter_cache_size,
            max_adapter_size=config.max_adapter_size,
            max_downloads=config.max_concurrent_downloads,
            download_timeout=config.adapter_download_timeout,
            is_resident=is_resident,
        )
        self._config = config
        self._versions = Versions(self.cache, config.quiet_seconds)
        self._hub = HubAccess(self._versions, config.hub_token)
        # Each root has its own threads, so that a stalled root holds up no other.
        self._disk: Callable[[Path], Disk] = cache(lambda _: Disk(stalled))
        s3_roots = (root for root in config.adapter_root if isinstance(root, S3Address))
        self._allowed_prefixes = (*config.allowed_s3_buckets, *s3_roots)

    async def resolve(
        self, name: AdapterName, leases: ExitStack | None = None, fresh: bool = False
    ) -> AdapterFiles:
        """Return the current version of an id that a caller has sent."""
        if name.source is None:
            source = "s3" if name.id.startswith(SCHEME) else self._config.default_adapter_source
            name = replace(name, source=source)
        with self._lookup(name.id) as own_leases:
            return await self._search(name, leases or own_leases, fresh)

    async def resolve_named(
        self,
        named: NamedAdapter,
        token: str | None = None,
        leases: ExitStack | None = None,
        fresh: bool = False,
    ) -> AdapterFiles:
        """Return the current version of a name's target. An operator's folder may lie outside the roots."""
        if (folder := named.folder) is None:
            if named.published:
                return replace(await self.resolve(named.target, leases, fresh), private=False)
            return await self.resolve(replace(named.target, token=token), leases, fresh)
        location = (
            LocalFolder(folder, self._disk(folder)) if isinstance(folder, Path) else self._in_s3(folder)
        )
        with self._lookup(str(folder)) as own_leases:
            if files := await self._versions.current(str(folder), location, leases or own_leases, fresh):
                return files
            raise MissingError(_NO_OBJECTS if location.remote else "its folder is gone; put it back")

    async def in_a_root(self, adapter_id: str) -> bool:
        """Whether a root has the id. A broken adapter counts, and so does a root that can't be reached."""
        is_local = "local" in self._config.allowed_adapter_sources
        try:
            await self.resolve(AdapterName(adapter_id, "local" if is_local else "s3"))
        except AdapterError as error:
            return not isinstance(error, AdapterNotFoundError)
        return True

    async def same_files(self, one: AdapterName, other: AdapterName) -> bool:
        with suppress(AdapterNotFoundError):
            first, second = [await self.resolve(name, fresh=True) for name in (one, other)]
            return first.folder == second.folder
        return False

    def invalidate(self, adapter_id: str) -> None:
        """Ask the id's source again next time, since its owner may have repaired it."""
        self._versions.invalidate(adapter_id)

    async def hides_upload(self, adapter_id: str) -> bool:
        """Whether a root that is searched before the upload root has the id."""
        own = self._upload_location(adapter_id)
        earlier = takewhile(lambda location: location != own, self._locations(AdapterName(adapter_id)))
        return any([await location.list_files() for location in earlier])

    def forget_upload(self, adapter_id: str) -> None:
        """Drop the cached listings of an id that has just been written or deleted."""
        self._versions.forget(self._upload_location(adapter_id))

    def _upload_location(self, adapter_id: str) -> Location:
        if isinstance(root := self._config.adapter_upload_root, Path):
            return LocalFolder(root / adapter_id, self._disk(root))
        return self._in_s3(S3Address.parse(f"{root}/{adapter_id}"))

    @contextmanager
    def _lookup(self, adapter_id: str) -> Iterator[ExitStack]:
        with ExitStack() as leases:
            try:
                yield leases
            except AdapterNotFoundError:
                self._versions.invalidate(adapter_id, only_misses=True)  # so that an upload is found at once
                raise

    async def _search(self, name: AdapterName, leases: ExitStack, fresh: bool) -> AdapterFiles:
        source, allowed = name.source, self._config.allowed_adapter_sources
        if source is not None and source not in allowed:
            raise AdapterNotFoundError(
                f"the source {source!r} is turned off (--allowed-adapter-sources); use {' or '.join(allowed)}"
            )
        for location in self._locations(name) if source != "hub" else ():
            if files := await self._versions.current(name.id, location, leases, fresh):
                return files
        if source == "s3":
            raise MissingError(self._why_not_in_s3(name.id))
        pruned = _PRUNED if checkpoints.is_checkpoint(Path(name.id).name) else ""
        if source == "local" or "hub" not in allowed:
            raise MissingError(_NO_ROOT + pruned)
        if (folder := HubFolder.parse(name.id, self._config.adapter_refresh_interval)) is None:
            raise MissingError(_NO_HUB_ID if source else f"{_NO_ROOT}, and {_NO_HUB_ID}{pruned}")
        try:
            return await self._hub.current(name, folder, leases, fresh)
        except AdapterNotFoundError as error:
            if source or not self._config.adapter_root:
                raise
            # An id such as run/checkpoint-2 only looks like a hub id, so the roots are named first.
            reason = f"{str(error).partition(';')[0]}{pruned}" if pruned else error
            raise AdapterNotFoundError(f"{_NO_ROOT}, and {reason}") from error

    def _locations(self, name: AdapterName) -> Iterator[Location]:
        """Yield the folders and S3 prefixes that the id can mean, in the order of the roots."""
        allowed = self._config.allowed_adapter_sources
        if self._config.any_folder and name.id.startswith("/"):
            yield LocalFolder(Path(name.id), self._disk(Path("/")))
        for root in () if name.id.startswith(SCHEME) else self._config.adapter_root:
            if isinstance(root, S3Address):
                if "s3" in allowed and (prefix := self._allowed_prefix(f"{root}/{name.id}")):
                    yield self._in_s3(prefix)
            elif name.source != "s3" and "local" in allowed:
                yield from filter(None, [LocalFolder.under(root, name.id, self._disk(root))])
        if name.source == "s3" and (prefix := self._allowed_prefix(name.id)):
            yield self._in_s3(prefix)

    def _in_s3(self, prefix: S3Address) -> S3Folder:
        return S3Folder(prefix, self._config.adapter_refresh_interval, self.s3)

    def _allowed_prefix(self, text: str) -> S3Address | None:
        with suppress(ValueError):
            prefix = S3Address.parse(text)
            if any(allowed.contains(prefix) for allowed in self._allowed_prefixes):
                return prefix
        return None

    def _why_not_in_s3(self, adapter_id: str) -> str:
        if not self._allowed_prefixes:
            return "S3 is off until the operator names a bucket with --allowed-s3-buckets or --adapter-root"
        if self._allowed_prefix(adapter_id):
            return _NO_OBJECTS
        return f"{_NO_ROOT}, and it is not an {SCHEME}bucket/prefix that --allowed-s3-buckets opens"
