"""The adapter registry: finds each request's adapter, and loads, pins and unloads adapters by name.

A name is registered by a flag or by vLLM's load route, and points to a target: an id or a folder. It follows
the target's new versions unless it is frozen, and keeps the last good one in case the target disappears.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

from lorikeet_router.adapters.adapter import AdapterValidator, ResolvedAdapter, explain
from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.listing import Listings
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.adapters.roots import RootIndex
from lorikeet_router.adapters.uploads import Uploads
from lorikeet_router.adapters.usage import UsageTable
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import NamedAdapter, RuntimeConfig
from lorikeet_router.engine.interface import AdapterRef, Job, TokenEngine
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    GenerationError,
    InvalidRequestError,
    NameRefusedError,
    RequestError,
)
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.location import MissingError, NoWeightsError
from lorikeet_router.storage.transfer import waiting_out_rate_limits
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.fair_share import current_tenant

logger = logging.getLogger(__name__)

_MAX_NAMES = 4096


@dataclass(slots=True)
class _Loaded:
    """A name's last good version."""

    files: AdapterFiles
    release: Callable[[], None]  # lets the disk cache evict the files
    pin: AdapterRef | None
    reloading: bool = False  # a load is in progress, and this version is served until it succeeds
    rejected: set[str] = field(default_factory=set)  # versions that failed to load
    target_is_broken: bool = False  # the target has vanished, or failed to load
    logged_fault: str = ""  # why the target isn't served, as last written to the log


class AdapterRegistry:
    def __init__(self, config: RuntimeConfig, engine: TokenEngine, tokenizer: Tokenizer) -> None:
        self._config = config
        self._engine = engine
        self._resolver = Resolver(config.sources, self._is_resident)
        self._validator = AdapterValidator(engine, tokenizer)
        self._from_flags = {named.name: named for named in config.named_adapters}
        self._names = dict(self._from_flags)
        self._loaded: dict[str, _Loaded] = {}  # a flag's name is missing until `preload` reaches it
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._roots = RootIndex(config.sources, self._resolver.s3)
        self.usage = UsageTable(engine, self._names)
        self.listings = Listings(config, self._names, self.usage, self._roots, self.opens)
        self.uploads = Uploads(config, self, self._resolver, self._names)

    async def fetch(
        self, name: AdapterName | BlendName, caller: Caller, leases: ExitStack
    ) -> ResolvedAdapter | None:
        """Return a request's adapter, or None for the base model. `leases` keeps its files on disk."""
        if isinstance(name, AdapterName):
            name = await self._listed_blend(name, caller) or name
        asked = name.members if isinstance(name, BlendName) else (name,)
        names = tuple(filter(None, [await self._unalias(one, caller) for one in asked]))
        if isinstance(name, BlendName):
            if len(names) < len(asked):
                raise InvalidRequestError(
                    "`merged_adapters` names the base model in `ids`; leave it out, as every blend has it"
                )
            caller.require_use(replace(name, members=names))
            try:
                # A task group stops the others after a failure, or they would add to closed `leases`.
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._get(one, leases, caller)) for one in names]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            adapter = await self._validator.validate_blend(name, tuple(task.result() for task in tasks))
        elif names:
            caller.require_use(names[0])
            adapter = await self._get(names[0], leases, caller)
        else:
            return None
        for one, found in zip(names, adapter.members or [adapter], strict=True):
            if self._differs_from_loaded(found) and not self.lock(found.id).locked():
                await self._follow_target(one)
        return adapter

    def has_name(self, name: str) -> bool:
        return name in self._names

    def count_request(self, name: AdapterName | BlendName, adapter: ResolvedAdapter) -> None:
        # A request that a load or an unload has overtaken must not bring the old state back.
        named = [one for one in adapter.members or [adapter] if one.named]
        if not any(one.id not in self._names or self._differs_from_loaded(one) for one in named):
            entry = self.usage.record(name, adapter)
            entry.requests += 1
            entry.last_used = int(time.time())

    def invalidate(self, adapter: ResolvedAdapter) -> None:
        """Ask the source again next time. Faults such as NaN weights show only in use, and get repaired."""
        for member in adapter.members or [adapter]:
            self._invalidate(member.id)

    async def opens(self, *names: AdapterName) -> bool:
        """Whether all of these adapters exist, and their tokens may read them."""
        with suppress(AdapterError), ExitStack() as leases:
            for name in names:
                await self._resolve(name, leases)
            return True
        return False

    async def preload(self) -> int:
        """Load the adapters that the flags name, and return the bytes that they take together."""
        await self._roots.refresh(timeout=0)
        await self.uploads.tidy()
        refs = set()
        for named in self._from_flags.values():
            with waiting_out_rate_limits(), ExitStack() as leases:
                name = replace(named.target, id=named.name)
                adapter = await self._get(name, leases)
                try:
                    await self._install(named, adapter)
                except NameRefusedError as error:
                    raise adapter.explain(AdapterError(error)) from error
            self.usage.record(name, adapter)
            refs.add(adapter.ref)
        return sum(ref.size_bytes for ref in refs)

    async def load(
        self, name: str, target: AdapterName, *, in_place: bool, pinned: bool, frozen: bool = False
    ) -> ResolvedAdapter:
        """Register a name for what the target holds at this moment. A failure leaves the name as it was."""
        # Loads of one name read their files in the order of arrival, so the last one's are the newest.
        async with self.lock(name):
            with ExitStack() as leases:
                if old := self._loaded.get(name):
                    old.reloading = True
                    leases.callback(setattr, old, "reloading", False)
                if await self._spells_out(name, target):
                    target = replace(target, id=name)
                await self._require_available(name, target, in_place)
                named = self._flag_for(name, target) or self._registered(target)
                if named and named.target.id != target.id:  # the target is itself a name
                    named = self._off_the_hub(named)
                named = named or NamedAdapter(name, replace(target, token=None))
                copies_frozen = named.frozen and named.name != name
                named, files = replace(named, name=name, pinned=pinned, frozen=frozen or copies_frozen), None
                try:
                    try:
                        files = await (
                            self._resolve(target, leases)
                            if copies_frozen
                            else self._resolver.resolve_named(named, target.token, leases, fresh=True)
                        )
                    except AdapterError as error:
                        raise explain(error, target.id) from error
                    adapter = await self._validate(target.id, files)
                    await self._install(named, adapter)
                except RequestError:
                    if old:
                        old.target_is_broken = True
                        old.rejected.update([files.version] if files else [])
                    raise
            adapter = replace(adapter, id=name)
            self.usage.drop(name, but=adapter.ref)
            self.usage.record(target, adapter)
        return adapter

    async def unload(self, name: AdapterName, caller: Caller) -> None:
        """Unregister a name, or forget an id's usage. The memory is freed as its running requests end."""
        async with self.lock(name.id):
            if named := self._names.get(name.id):
                known = await self._may_change(named, name.token)
            else:
                used = await self.listings.used(replace(caller, hub_token=name.token or ""))
                known = any(entry.id == name.id for entry in used) or await self._resolver.in_a_root(name.id)
            if not known:
                raise AdapterNotFoundError(f"no adapter is loaded as {name.id!r}; GET /adapters lists them")
            self.forget(name.id)

    def forget(self, name: str) -> None:
        self._names.pop(name, None)
        if loaded := self._loaded.pop(name, None):
            loaded.release()
            if loaded.pin:
                self._engine.unpin_adapter(loaded.pin)
        self.usage.drop(name)
        self._roots.expire()

    async def try_out(self, adapter_id: str, files: AdapterFiles) -> ResolvedAdapter:
        """Check an upload's files as a load would, without letting any request see them."""
        adapter = await self._validate(adapter_id, files)
        with self._blamed_on(adapter):
            await self._run_one_token(adapter)
        return adapter

    async def adopt(self, name: AdapterName, tried: ResolvedAdapter) -> ResolvedAdapter:
        """Serve the upload that has just been stored under an id, and free the version that it replaces."""
        self._roots.expire()
        with ExitStack() as leases:
            adapter = await self._validate(name.id, await self._resolver.resolve(name, leases, fresh=True))
        if adapter.ref != tried.ref:  # S3 gives the files a version of its own
            self._engine.unload_adapter(tried.ref)
        if name.id not in self._names:  # a name moves, with its pin, on its next request
            self.usage.record(AdapterName(name.id), adapter)
        return adapter

    # Finding a request's adapter

    async def _listed_blend(self, name: AdapterName, caller: Caller) -> BlendName | None:
        """Return the blend that an id such as "a,b" means, if it can mean nothing else."""
        if "," not in name.id or name.id in self._names:
            return None
        if len(blends := self.listings.blends(name, caller)) != 1:
            return None
        return None if caller.may_use(name.id) and await self._resolver.in_a_root(name.id) else blends[0]

    async def _unalias(self, name: AdapterName, caller: Caller) -> AdapterName | None:
        """Read the base model's own names as `model` does, unless a root has an adapter of that name."""
        config = self._config
        if name.id != config.model.model_id and name.id not in config.model.served_model_name:
            return name
        if caller.may_use(name.id) and await self._resolver.in_a_root(name.id):
            return name
        default = None if adapter_id_in(name.id, config) is None else config.default_adapter
        return replace(name, id=default) if default else None

    async def _get(
        self, name: AdapterName, leases: ExitStack, caller: Caller | None = None
    ) -> ResolvedAdapter:
        """Resolve and validate one adapter."""
        is_named = self._registered(name) is not None
        files = await self.files(name, caller, leases)
        return replace(await self._validate(name.id, files), named=is_named)

    async def files(
        self, name: AdapterName, caller: Caller | None, leases: ExitStack, fresh: bool = False
    ) -> AdapterFiles:
        """Find an adapter's files, unvalidated. With a caller, "not found" suggests similar names."""
        try:
            return await self._resolve(name, leases, fresh)
        except AdapterError as error:
            hint = ""
            if caller and isinstance(error, AdapterNotFoundError):
                self.usage.drop_missing(name)
                hint = await self.listings.hint(name, caller)
            raise explain(error, name.id, hint=hint) from error

    async def _resolve(self, name: AdapterName, leases: ExitStack, fresh: bool = False) -> AdapterFiles:
        """Return the files for an id or a registered name. A name can fall back on its last good version."""
        if (named := self._registered(name)) is None:
            return await self._resolver.resolve(name, leases, fresh)
        if (loaded := self._loaded.get(name.id)) is None:
            return await self._resolver.resolve_named(named, name.token, leases)
        leases.callback(self._resolver.cache.retain(loaded.files))
        if (source := loaded.files.source) != "hub" and named.frozen:
            return loaded.files
        try:
            files = await self._resolver.resolve_named(self._off_the_hub(named), name.token, leases)
        except AdapterError as error:
            is_pruned = isinstance(error, MissingError | NoWeightsError)
            if source == "hub" or not (is_pruned or loaded.target_is_broken):
                raise  # on the hub, "not found" is also how an owner withdraws an adapter
            if (fault := "its files are gone" if is_pruned else str(error)) != loaded.logged_fault:
                logger.warning("The name %r stays at version %s, as %s", name.id, loaded.files.version, fault)
            loaded.target_is_broken, loaded.logged_fault = True, fault
            return loaded.files
        # The hub is asked even for a frozen name, since it decides who may use the adapter.
        if named.frozen or loaded.reloading or files.version in loaded.rejected:
            return replace(loaded.files, private=files.private)
        return files

    def _off_the_hub(self, named: NamedAdapter) -> NamedAdapter:
        """Keep a name to its source: a pruned "run/checkpoint-2" must not become the hub's repository."""
        if (loaded := self._loaded.get(named.name)) is None or loaded.files.source == "hub":
            return named
        return replace(named, target=replace(named.target, source=named.target.source or loaded.files.source))

    async def _validate(self, adapter_id: str, files: AdapterFiles) -> ResolvedAdapter:
        try:
            return await self._validator.validate(adapter_id, files)
        except AdapterError as error:
            self._invalidate(adapter_id)
            raise explain(error, adapter_id, files) from error

    def _registered(self, name: AdapterName) -> NamedAdapter | None:
        """Return the registered name that a request means, if any."""
        named, loaded = self._names.get(name.id), self._loaded.get(name.id)
        is_plain_id = named and named.target.id == name.id and named.folder is None and not named.published
        # An id that was loaded under its own name keeps its meaning in the other sources.
        return None if is_plain_id and name.source not in (None, loaded and loaded.files.source) else named

    def _invalidate(self, adapter_id: str) -> None:
        named = self._names.get(adapter_id)
        self._resolver.invalidate(adapter_id if named is None else str(named.folder or named.target.id))

    def _is_resident(self, folder: Path) -> bool:
        """Whether the pool holds the adapter in this folder of the disk cache, or a blend with it."""
        refs = self._engine.resident_adapters
        return any(folder in (ref.blend.folders if ref.blend else (ref.folder,)) for ref in refs)

    # Changing a name's version

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _differs_from_loaded(self, adapter: ResolvedAdapter) -> bool:
        loaded = self._loaded.get(adapter.id) if adapter.named else None
        return loaded is not None and loaded.files.folder != adapter.ref.folder

    async def _follow_target(self, name: AdapterName) -> None:
        """Move a name and its pin to its target's new version."""
        async with self.lock(name.id):
            # After a failure the calling request goes on, and the next request tries again.
            with suppress(RequestError), ExitStack() as leases:
                adapter = await self._get(name, leases)
                if not self._differs_from_loaded(adapter):
                    return
                named = self._names[name.id]
                try:
                    await self._commit(named, adapter, pin=named.pinned)
                except NameRefusedError as error:
                    logger.warning("The adapter %r is not pinned at its new version: %s", name.id, error)
                    await self._commit(named, adapter, pin=False)
                self.usage.record(name, adapter)

    async def _install(self, named: NamedAdapter, adapter: ResolvedAdapter) -> None:
        with self._blamed_on(adapter):
            await self._run_one_token(adapter)
            await self._commit(replace(named, private=adapter.private), adapter, pin=named.pinned)

    async def _run_one_token(self, adapter: ResolvedAdapter) -> None:
        """This shows faults that validation can't, such as weights that overflow."""
        ref = adapter.ref
        job = Job(ref.invocation or (0,), 1, adapter=ref, tenant=current_tenant.get(), is_probe=True)
        if adapter.traits.labels:
            await self._engine.pool(job, "classify")
        else:
            with closing(self._engine.submit(job)) as stream:
                await anext(stream)

    @contextmanager
    def _blamed_on(self, adapter: ResolvedAdapter) -> Iterator[None]:
        """Report a healthy engine's failure as the adapter's fault."""
        try:
            yield
        except (AdapterError, GenerationError) as error:
            if not self._engine.healthy:
                raise
            self.invalidate(adapter)
            raise adapter.explain(
                error if isinstance(error, AdapterError) else AdapterError(error)
            ) from error

    async def _commit(self, named: NamedAdapter, adapter: ResolvedAdapter, *, pin: bool) -> None:
        """Make this the name's version. If the pin is refused, nothing changes."""
        old = self._loaded.get(named.name)
        if pin:
            try:
                await self._engine.pin_adapter(adapter.ref, replaces=old.pin if old else None)
            except InvalidRequestError as error:
                raise NameRefusedError(str(error)) from error
        elif old and old.pin:
            self._engine.unpin_adapter(old.pin)
        release = self._resolver.cache.retain(adapter.files)
        self._names[named.name] = named
        self._loaded[named.name] = _Loaded(adapter.files, release, adapter.ref if pin else None)
        if old:
            old.release()

    # Which names a load may take

    async def _require_available(self, name: str, target: AdapterName, in_place: bool) -> None:
        if await self._could_shadow(name, target):
            raise NameRefusedError(
                f"{name!r} could be another adapter's id; choose a name that has no slash, and no root has"
            )
        if named := self._names.get(name):
            if not (in_place and await self._may_change(named, target.token)):
                raise NameRefusedError(
                    f"the name {name!r} is taken; choose another, or replace yours with `load_inplace`"
                )
        elif len(self._names) >= _MAX_NAMES:
            raise NameRefusedError(f"the server holds at most {_MAX_NAMES} names; unload some")

    async def _could_shadow(self, name: str, target: AdapterName) -> bool:
        """Whether the target would then answer the requests that are meant for another adapter."""
        named = self._names.get(name)
        if name == target.id:
            if target.source is None or self._registered(target):
                return False
            return not await self._resolver.same_files(replace(target, source=None), target)
        if (named and named.target.id != name) or self._flag_for(name, target):
            return False  # it is a name already, and no adapter's own id
        return "/" in name or await self._resolver.in_a_root(name)

    async def _spells_out(self, name: str, target: AdapterName) -> bool:
        """Whether the target is only the full path of the name, as /srv/adapters/sql is for sql."""
        named, roots = self._names.get(name), self._config.sources.adapter_root
        if self._flag_for(name, target) or (named and named.target.id != name):
            return False
        if not any(target.id.rstrip("/") == f"{root}/{name}" for root in roots):
            return False
        return len(roots) == 1 or await self._resolver.same_files(AdapterName(name), target)

    def _flag_for(self, name: str, target: AdapterName) -> NamedAdapter | None:
        """Return the flag that gave this folder the name. A load may then use it, even outside the roots."""
        if (flag := self._from_flags.get(name)) is None or flag.folder is None:
            return None
        return flag if target.id.rstrip("/") in (flag.target.id.rstrip("/"), str(flag.folder)) else None

    async def _may_change(self, named: NamedAdapter, token: str | None) -> bool:
        return not named.private or await self.opens(AdapterName(named.name, token=token))
