"""Uploads and deletes the adapters in the upload root: who may, under which ids, and in how much room."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Protocol, Self
from weakref import WeakValueDictionary

from lorikeet_router.adapters.adapter import ResolvedAdapter, explain
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.adapters.roots import MAX_DEPTH, MAX_ID_LENGTH
from lorikeet_router.auth.keys import Caller
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import NamedAdapter, RuntimeConfig
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
)
from lorikeet_router.storage.disk import DiskError
from lorikeet_router.storage.drafts import Draft, UploadDisk, new_draft, sweep
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    UPLOADED_FILES,
    AdapterFiles,
    AdapterSource,
)
from lorikeet_router.storage.folder_store import FolderStore
from lorikeet_router.storage.local import LocalFolder
from lorikeet_router.storage.s3_store import S3Store
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_MAX_PART_BYTES = 240  # file systems allow 255, and a folder that is set aside has a longer name

# Writes an upload's files to the draft. It calls the function with their size so far, which may refuse it.
Receiver = Callable[[Draft, Callable[[int], None]], Awaitable[None]]


class Registry(Protocol):
    """What uploads need of the adapter registry."""

    def lock(self, name: str) -> asyncio.Lock: ...
    async def try_out(self, adapter_id: str, files: AdapterFiles) -> ResolvedAdapter: ...
    async def adopt(self, name: AdapterName, tried: ResolvedAdapter) -> ResolvedAdapter: ...
    def forget(self, name: str) -> None: ...


class Uploads:
    """One model's uploads. `others` are those of the server's other models, which may share its root."""

    def __init__(
        self, config: RuntimeConfig, registry: Registry, resolver: Resolver, names: Mapping[str, NamedAdapter]
    ) -> None:
        self._config = config
        self._registry = registry
        self._resolver = resolver
        self._names = names
        self._disk = UploadDisk()
        self._arriving: Counter[str] = Counter()  # the bytes in drafts, by tenant
        self._tenant_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def tidy(self) -> None:
        """Remove what killed uploads have left on disk."""
        if self._config.sources.adapter_upload_root is not None:
            with suppress(DiskError):
                await self._disk.run(partial(sweep, self._store().drafts))

    async def put(
        self,
        adapter_id: str,
        caller: Caller,
        receive: Receiver,
        others: Sequence[Self],
        base_of: Callable[[AdapterFiles], Awaitable[Self]],
    ) -> ResolvedAdapter:
        """Receive an adapter, run it once on its base, and only then let it replace what the id holds."""
        store, tenant, sharers = self._store(), caller.tenant, self._sharers(others)
        for model in (self, *others):
            model._check_id(adapter_id, caller)
        async with self._changing(adapter_id, None):  # to refuse early; it is all checked again below
            await self._require_free(adapter_id, others)
        room, size = await self._room(adapter_id, tenant), 0

        def has_grown(to: int) -> None:
            nonlocal size
            if tenant is not None:
                self._arriving[tenant.name] += to - size
                size = to
                _require_room(size, room, tenant)
                if self._arriving[tenant.name] > tenant.upload_quota:
                    raise OverloadedError(
                        "this tenant's unfinished uploads fill its quota; try again shortly"
                    )

        with ExitStack() as leases:
            leases.callback(lambda: self._arriving.subtract({caller.tenant_name: size}))
            async with new_draft(store.drafts, self._disk) as draft:
                await receive(draft, has_grown)
                files = await self._cache(adapter_id, draft, leases)
                base = found if (found := await base_of(files)) in sharers else self
                tried = await base._registry.try_out(adapter_id, files)
                async with self._changing(adapter_id, tenant):
                    await self._require_free(adapter_id, others)
                    if tenant is not None:
                        _require_room(size, await self._room(adapter_id, tenant), tenant)
                    await store.put(adapter_id, draft)
                    for model in sharers:
                        if model is not base:
                            await model._look_again(adapter_id, forget=adapter_id not in model._names)
                    base._resolver.forget_upload(adapter_id)
                    return await base._registry.adopt(AdapterName(adapter_id, self._source), tried)

    async def delete(self, adapter_id: str, caller: Caller, others: Sequence[Self]) -> None:
        store, sharers = self._store(), self._sharers(others)
        self._check_id(adapter_id, caller)
        if any(adapter_id == model._config.default_adapter for model in sharers):
            raise ConflictError(
                f"{adapter_id!r} is the server's default adapter (--adapter-id), and must stay"
            )
        async with self._changing(adapter_id, None):
            if not await self._holds_adapter(adapter_id):
                raise AdapterNotFoundError(f"the upload root has no adapter {adapter_id!r}")
            await store.remove(adapter_id)
            for model in sharers:
                named = model._names.get(adapter_id)
                await model._look_again(adapter_id, forget=named is None or model._is_the_upload(named))
        logger.info("The adapter %r is deleted", adapter_id)

    def _sharers(self, others: Sequence[Self]) -> list[Self]:
        """Return the models that have this upload root, with this one first."""
        root = self._config.sources.adapter_upload_root
        return [self, *(one for one in others if one._config.sources.adapter_upload_root == root)]

    async def _look_again(self, adapter_id: str, forget: bool) -> None:
        """Make the model's next request get what the id now holds. With `forget`, unload the id too."""
        self._resolver.forget_upload(adapter_id)
        if forget:
            self._registry.forget(adapter_id)
        with suppress(AdapterError):  # this also replaces what would be served during an outage
            await self._resolver.resolve(AdapterName(adapter_id, self._source), fresh=True)

    @property
    def _source(self) -> AdapterSource:
        return "local" if isinstance(self._config.sources.adapter_upload_root, Path) else "s3"

    def _store(self) -> FolderStore | S3Store:
        if (root := self._config.sources.adapter_upload_root) is None:
            raise ForbiddenError("uploads are off; start the server with --adapter-upload-root")
        if isinstance(root, Path):
            return FolderStore(root, self._disk)
        return S3Store(root, self._resolver.s3, self._resolver.cache_folder / "uploads")

    @asynccontextmanager
    async def _changing(self, adapter_id: str, tenant: Tenant | None) -> AsyncIterator[None]:
        """Hold the id and, if given, the tenant's quota."""
        quota: AbstractAsyncContextManager[None] = nullcontext()
        if tenant is not None:
            quota = self._tenant_locks.setdefault(tenant.name, asyncio.Lock())
        async with quota, self._registry.lock(adapter_id), self._store().locked(adapter_id):
            yield

    def _check_id(self, adapter_id: str, caller: Caller) -> None:
        parts = adapter_id.split("/")
        if not adapter_id.isprintable() or "\ufffd" in adapter_id:
            raise InvalidRequestError("the id must be printable text, in UTF-8")
        if "\\" in adapter_id or any(not part or part[0] == "." or part != part.strip() for part in parts):
            raise InvalidRequestError(
                f"{adapter_id[:200]!r} can't be an id: join its parts with /, as in team/sql, and let none "
                "be empty, start with a dot, or start or end with a space"
            )
        longest = max(len(part.encode()) for part in parts)
        if longest > _MAX_PART_BYTES or len(parts) > MAX_DEPTH or len(adapter_id.encode()) > MAX_ID_LENGTH:
            raise InvalidRequestError(
                f"an id may have {MAX_ID_LENGTH} bytes, in up to {MAX_DEPTH} parts of {_MAX_PART_BYTES} each"
            )
        caller.require_upload(adapter_id)
        if adapter_id_in(adapter_id, self._config) != adapter_id:
            raise ConflictError(f"requests would take {adapter_id!r} for the base model; choose another id")

    async def _require_free(self, adapter_id: str, others: Sequence[Self]) -> None:
        """Refuse an id under which requests wouldn't get the upload, or that overlaps another adapter's."""
        for model in (self, *others):
            if (named := model._names.get(adapter_id)) and (named.frozen or not model._is_the_upload(named)):
                raise ConflictError(
                    f"{adapter_id!r} is a loaded name that would hide the upload; "
                    "unload it, or choose another id"
                )
        if any([await model._resolver.hides_upload(adapter_id) for model in self._sharers(others)]):
            raise ConflictError(f"an --adapter-root has {adapter_id!r}, and comes first; choose another id")
        for parent in map(str, PurePosixPath(adapter_id).parents[:-1]):
            if await self._store().has_adapter(parent):
                raise ConflictError(
                    f"{adapter_id!r} would lie inside the adapter {parent!r}; choose another id"
                )
        await self._holds_adapter(adapter_id)

    def _is_the_upload(self, named: NamedAdapter) -> bool:
        """Whether a loaded name stands for the upload of the same id."""
        if named.folder is not None:
            return str(named.folder) == f"{self._config.sources.adapter_upload_root}/{named.name}"
        return named.target.id == named.name and named.target.source != "hub"

    async def _holds_adapter(self, adapter_id: str) -> bool:
        """Whether the id has an adapter's files. Anything else there is refused, since it would be lost."""
        names = [key.removeprefix(f"{adapter_id}/") for key in await self._store().sizes(f"{adapter_id}/")]
        visible = [name for name in names if not name.startswith(".")]
        if any("/" in name and name not in UPLOADED_FILES for name in visible):
            raise ConflictError(f"{adapter_id!r} is a folder of other adapters; use an id inside it")
        if visible and {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}.isdisjoint(visible):
            raise ConflictError(f"{adapter_id!r} is a folder that holds no adapter; choose another id")
        return bool(names)

    async def _room(self, adapter_id: str, tenant: Tenant | None) -> int:
        """Return what the tenant's quota leaves for this id. The root is measured, so no count can drift."""
        if tenant is None:
            return 0
        sizes: dict[str, int] = {}
        for prefix in tenant.uploads:
            sizes |= await self._store().sizes(
                prefix[:-1] if prefix.endswith("*") else f"{prefix.rstrip('/')}/"
            )
        others = (key for key in sizes if "/." not in f"/{key}" and not key.startswith(f"{adapter_id}/"))
        return tenant.upload_quota - sum(sizes[key] for key in others)

    async def _cache(self, adapter_id: str, draft: Draft, leases: ExitStack) -> AdapterFiles:
        """Copy the draft to the disk cache. A rename keeps its version, so requests will find it there."""
        location = LocalFolder(draft.folder, self._disk)
        try:
            listing = await location.list_files()
            assert listing is not None
            if error := listing.validate():
                raise error
            return AdapterFiles(
                "local", await self._resolver.cache.fetch(location, listing, leases), listing.version
            )
        except AdapterError as error:
            raise explain(error, adapter_id) from error


def _require_room(size: int, room: int, tenant: Tenant) -> None:
    if size > room:
        raise TooLargeError(
            f"the adapter is larger than the {format_size(max(room, 0))} that are left of this tenant's "
            f"upload_quota of {format_size(tenant.upload_quota)}; delete some adapters"
        )
