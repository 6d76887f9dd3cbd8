"""The way from a caller to an adapter, and loading, pinning and unloading adapters by name."""

import asyncio
import logging
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.listing import Listings
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.store import Adapter, AdapterStore, blaming
from lorikeet_router.adapters.usage import UsageTable
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import NamedAdapter, RouterConfig
from lorikeet_router.engine.interface import AdapterRef, Job, TokenEngine
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    GenerationError,
    InvalidRequestError,
    NameRefusedError,
    RequestError,
)
from lorikeet_router.storage.transfer import waiting_out_rate_limits

logger = logging.getLogger(__name__)

_MAX_NAMES = 4096


class AdapterRegistry:
    def __init__(self, config: RouterConfig, names: Names, store: AdapterStore, engine: TokenEngine) -> None:
        self._config = config
        self._names = names
        self._store = store
        self._engine = engine
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._pins: dict[str, AdapterRef] = {}  # by name
        self.usage = UsageTable(engine, names.given)
        self.listings = Listings(config, names, self.usage)

    async def fetch(self, name: AdapterName | BlendName, caller: Caller, held: ExitStack) -> Adapter | None:
        """Return a request's adapter, or None for the base model. Its files stay until `held` is closed."""

        async def on_missing(missing: AdapterName) -> str:
            self.usage.drop_missing(missing)
            return await self.listings.hint(missing, caller)

        if isinstance(name, BlendName):
            members = [await self._meant_by(member, caller) for member in name.members]
            if not all(members):
                raise InvalidRequestError(
                    "`merged_adapters` names the base model in `ids`; leave it out, as every blend has it"
                )
            name = replace(name, members=tuple(filter(None, members)))
        elif meant := await self._meant_by(name, caller):
            name = meant
        else:
            return None
        caller.require_use(name)
        adapter = await self._store.fetch(name, held, on_missing)
        asked = name.members if isinstance(name, BlendName) else (name,)
        for member, found in zip(asked, adapter.members or [adapter], strict=True):
            if self._is_new(found) and not self._lock(found.id).locked():
                await self._follow(member)
        return adapter

    def count_request(self, name: AdapterName | BlendName, adapter: Adapter) -> None:
        # A request that a load or an unload has overtaken must not bring the old state back.
        parts = adapter.members or [adapter]
        if not any(one.named and (one.id not in self._names.given or self._is_new(one)) for one in parts):
            entry = self.usage.note(name, adapter)
            entry.requests += 1
            entry.last_used = int(time.time())

    async def opens(self, name: AdapterName) -> bool:
        """Whether a source has the adapter, for the name's token."""
        return await self._names.opens((name,), name.token)

    async def preload(self) -> int:
        """Load the adapters that the flags name, and return the bytes that they take together."""
        await self.listings.roots.refresh(patience=0)
        sizes = {}
        for named in list(self._names.given.values()):
            with waiting_out_rate_limits(), ExitStack() as held:
                name = replace(named.target, id=named.name)
                adapter = await self._store.fetch(name, held)
                try:
                    await self._install(named, adapter)
                except NameRefusedError as error:
                    raise adapter.blame(AdapterError(error)) from error
            self.usage.note(name, adapter)
            sizes[adapter.ref] = adapter.ref.size_bytes
        return sum(sizes.values())

    async def load(self, name: str, target: AdapterName, *, in_place: bool, pinned: bool) -> Adapter:
        """Give a name to what the source has at this moment. After a failure, the name is as it was."""
        # Loads of one name read their files in the order of arrival, so the last one's are the newest.
        async with self._lock(name):
            with self._names.reloading(name) as refuse, ExitStack() as held:
                if await self._names.is_path_of(name, target):
                    target = replace(target, id=name)
                await self._require_free(name, target, in_place)
                named, files = replace(self._names.resolve(name, target), pinned=pinned), None
                try:
                    with blaming(target.id):
                        files = await self._names.find_target(named, target.token, held, fresh=True)
                    adapter = await self._store.check(target.id, files)
                    await self._install(named, adapter)
                except RequestError:
                    refuse(files)
                    raise
            adapter = replace(adapter, id=name)
            self.usage.drop(name, but=adapter.ref)
            self.usage.note(target, adapter)
        return adapter

    async def unload(self, name: AdapterName, caller: Caller) -> None:
        """Forget a name, or an id's use. The memory is freed as its running requests end."""
        async with self._lock(name.id):
            if named := self._names.given.get(name.id):
                known = await self._may_change(named, name.token)
            else:
                used = await self.listings.used(replace(caller, hub_token=name.token or ""))
                known = any(entry.id == name.id for entry in used) or await self._names.is_in_a_root(name.id)
            if not known:
                raise AdapterNotFoundError(f"no adapter is loaded as {name.id!r}; GET /adapters lists them")
            self._names.forget(name.id)
            self._unpin(name.id)
            self.usage.drop(name.id)

    async def _meant_by(self, name: AdapterName, caller: Caller) -> AdapterName | None:
        """Read the model's own names as `model` does, unless a root has an adapter of that name."""
        config = self._config
        if name.id != config.model_id and name.id not in config.served_names:
            return name
        if caller.may_use(name.id) and await self._names.is_in_a_root(name.id):
            return name
        default = None if adapter_id_in(name.id, config) is None else config.default_adapter
        return replace(name, id=default) if default else None

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _is_new(self, adapter: Adapter) -> bool:
        """Whether it was fetched by a given name, and is not the version that the name keeps."""
        kept = self._names.kept_files(adapter.id) if adapter.named else None
        return kept is not None and kept.folder != adapter.ref.folder

    async def _follow(self, name: AdapterName) -> None:
        """Move a name's kept files and its pin to the source's new version."""
        async with self._lock(name.id):
            # The request that got here meets a failure by itself, and the next one tries again.
            with suppress(RequestError), ExitStack() as held:
                adapter = await self._store.fetch(name, held)
                if not self._is_new(adapter):
                    return
                named = self._names.given[name.id]
                try:
                    await self._repin(named, adapter.ref)
                except NameRefusedError as error:
                    logger.warning("The adapter %r is not pinned at its new version: %s", name.id, error)
                    self._unpin(name.id)
                self._names.keep(named, adapter.files)
                self.usage.note(name, adapter)

    async def _install(self, named: NamedAdapter, adapter: Adapter) -> None:
        """Try the adapter out and pin it. Only if both work does the name get it."""
        # A job of one token waits for room like any other, and shows faults that a check can't.
        job = Job(adapter.ref.invocation or (0,), max_new_tokens=1, adapter=adapter.ref)
        try:
            if adapter.traits.labels:
                await self._engine.pool(job, "classify")
            else:
                with closing(self._engine.submit(job)) as stream:
                    await anext(stream)
            await self._repin(named, adapter.ref)
        except (AdapterError, GenerationError) as error:
            if not self._engine.healthy:
                raise
            self._store.failed(adapter)
            raise adapter.blame(error if isinstance(error, AdapterError) else AdapterError(error)) from error
        self._names.keep(replace(named, private=adapter.private), adapter.files)

    async def _repin(self, named: NamedAdapter, ref: AdapterRef) -> None:
        if not named.pinned:
            self._unpin(named.name)
            return
        try:
            await self._engine.pin_adapter(ref, replaces=self._pins.get(named.name))
        except InvalidRequestError as error:
            raise NameRefusedError(str(error)) from error
        self._pins[named.name] = ref

    def _unpin(self, name: str) -> None:
        if ref := self._pins.pop(name, None):
            self._engine.unpin_adapter(ref)

    async def _require_free(self, name: str, target: AdapterName, in_place: bool) -> None:
        if await self._could_hide(name, target):
            raise NameRefusedError(
                f"{name!r} could be another adapter's id; choose a name that has no slash, and no root has"
            )
        if named := self._names.given.get(name):
            if not (in_place and await self._may_change(named, target.token)):
                raise NameRefusedError(
                    f"the name {name!r} is taken; choose another, or replace yours with `load_inplace`"
                )
        elif len(self._names.given) >= _MAX_NAMES:
            raise NameRefusedError(f"the server holds at most {_MAX_NAMES} names; unload some")

    async def _could_hide(self, name: str, target: AdapterName) -> bool:
        """Whether one caller would then answer in the place of another's adapter."""
        if name == target.id:
            return target.source is not None and not await self._names.is_default_source(target)
        if (named := self._names.given.get(name)) and named.target.id != name:
            return False  # it is a name already, and not an id that was only loaded
        if self._names.is_flags_folder(name, target):
            return False
        return "/" in name or await self._names.is_in_a_root(name)

    async def _may_change(self, named: NamedAdapter, token: str | None) -> bool:
        return not named.private or await self._names.opens((AdapterName(named.name),), token)
