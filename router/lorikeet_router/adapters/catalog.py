"""The adapters that the server has met: their use, and loading and unloading them by name."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.store import Adapter, AdapterStore
from lorikeet_router.config import NamedAdapter
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, GenerationError, NameRefusedError
from lorikeet_router.jobs import AdapterRef, AdapterTraits, Blend, Job, TokenEngine
from lorikeet_router.request import AdapterName, AdapterSource, BlendName

_MOST_ENTRIES = 16384  # under a kilobyte each; the longest unused is forgotten
_MOST_NAMES = 4096


class _Key(NamedTuple):
    id: str
    source: AdapterSource
    holder: bytes  # the hash of the token for a private one, so that each holder has an entry
    recipe: Blend | None  # without its folders, which change with its members' versions


@dataclass(slots=True, weakref_slot=True)
class Entry:
    """An id's latest version. It holds no tokenizer, so that those can be forgotten."""

    id: str
    source: AdapterSource
    ref: AdapterRef
    traits: AdapterTraits
    members: tuple[AdapterName, ...]  # itself, unless it is a blend; without tokens
    requests: int = 0
    last_used: int | None = None  # Unix time


class Catalog:
    def __init__(self, names: Names, store: AdapterStore, engine: TokenEngine) -> None:
        self._names = names
        self._store = store
        self._engine = engine
        self._entries: OrderedDict[_Key, Entry] = OrderedDict()
        self._public: WeakValueDictionary[AdapterRef, Entry] = WeakValueDictionary()

    def count_request(self, name: AdapterName | BlendName, adapter: Adapter) -> None:
        entry = self._note(name, adapter)
        entry.requests += 1
        entry.last_used = int(time.time())

    async def shown_to(self, token: str | None) -> list[Entry]:
        """The public ones, and the private ones that this token has opened and still opens."""
        holder = _hashed(token)
        public = [entry for key, entry in self._entries.items() if not key.holder]
        own = [entry for key, entry in self._entries.items() if holder and key.holder == holder]
        verdicts = await asyncio.gather(*(self._opens(entry.members, token) for entry in own))
        return public + [entry for entry, opens in zip(own, verdicts, strict=True) if opens]

    def public_id(self, ref: AdapterRef) -> str | None:
        """What its latest request called it, unless it is private or a blend."""
        return entry.id if (entry := self._public.get(ref)) else None

    def public_names(self) -> list[NamedAdapter]:
        return [named for named in self._names.given.values() if not named.private]

    async def opens(self, name: AdapterName) -> bool:
        """Whether a source has the adapter, for the name's token."""
        return await self._opens((name,), name.token)

    async def preload(self) -> int:
        """Load the adapters that the flags name, and return the bytes that they take together."""
        sizes = {}
        for named in list(self._names.given.values()):
            name = replace(named.target, id=named.name)
            adapter = await self._load(name)
            self._note(name, adapter)
            self._names.given[named.name] = replace(named, private=adapter.private)
            sizes[adapter.ref] = adapter.ref.size_bytes
        return sum(sizes.values())

    async def load(self, name: str, target: AdapterName, *, in_place: bool) -> None:
        """Give an adapter a name. Its callers still need their own tokens."""
        await self._require_free(name, target, in_place)
        adapter = await self._load(target)
        await self._require_free(name, target, in_place)  # another call may have been quicker
        self._drop(name, but=adapter.ref)
        named = self._names.resolve(target)
        self._names.given[name] = replace(named, name=name, private=adapter.private)
        self._note(replace(target, id=name), replace(adapter, id=name))

    async def unload(self, name: AdapterName) -> None:
        """Forget a name, or an id's use. The memory is freed as its running requests end."""
        named = self._names.given.get(name.id)
        if named is None:
            known = any(entry.id == name.id for entry in await self.shown_to(name.token))
        else:
            known = await self._may_change(named, name.token)
        if not known:
            raise AdapterNotFoundError(f"no adapter is loaded as {name.id!r}; GET /adapters lists them")
        self._names.given.pop(name.id, None)
        self._drop(name.id)

    async def _load(self, name: AdapterName) -> Adapter:
        """A job of one token waits for room like any other, and shows faults that a check can't."""
        with ExitStack() as held:
            adapter = await self._store.fetch(name, held)
            job = Job(adapter.ref.invocation or (0,), max_new_tokens=1, adapter=adapter.ref)
            try:
                if adapter.traits.labels:
                    await self._engine.pool(job, "classify")
                else:
                    await anext(held.enter_context(closing(self._engine.submit(job))))
            except (AdapterError, GenerationError) as error:
                if not self._engine.healthy:
                    raise
                self._store.failed(adapter)
                raise adapter.blame(AdapterError(error)) from error
        return adapter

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
        elif len(self._names.given) >= _MOST_NAMES:
            raise NameRefusedError(f"the server holds at most {_MOST_NAMES} names; unload some")

    async def _could_hide(self, name: str, target: AdapterName) -> bool:
        """Whether one caller would then answer in the place of another's adapter."""
        if name == target.id:
            return target.source is not None and not await self._names.is_default_source(target)
        if (named := self._names.given.get(name)) and named.target.id != name:
            return False  # it is a name already, and not an id that was only loaded
        return "/" in name or await self._names.is_in_a_root(name)

    async def _may_change(self, named: NamedAdapter, token: str | None) -> bool:
        return not named.private or await self._opens((AdapterName(named.name),), token)

    async def _opens(self, names: tuple[AdapterName, ...], token: str | None) -> bool:
        with suppress(AdapterError):
            for name in names:
                await self._names.find(replace(name, token=token))
            return True
        return False

    def _note(self, name: AdapterName | BlendName, adapter: Adapter) -> Entry:
        members = name.members if isinstance(name, BlendName) else (name,)
        holder, blend = _hashed(members[0].token) if adapter.private else b"", adapter.ref.blend
        key = _Key(adapter.id, adapter.source, holder, blend and replace(blend, folders=()))
        if (entry := self._entries.get(key)) is None:
            anonymous = tuple(replace(member, token=None) for member in members)
            entry = self._entries[key] = Entry(
                adapter.id, adapter.source, adapter.ref, adapter.traits, anonymous
            )
            if len(self._entries) > _MOST_ENTRIES:
                self._entries.popitem(last=False)
        elif entry.ref != adapter.ref:
            self._engine.unload_adapter(entry.ref)
            self._public.pop(entry.ref, None)
            entry.ref, entry.traits = adapter.ref, adapter.traits
        if not adapter.private and blend is None:
            self._public[adapter.ref] = entry
        self._entries.move_to_end(key)
        return entry

    def _drop(self, adapter_id: str, but: AdapterRef | None = None) -> None:
        for key, entry in list(self._entries.items()):
            if entry.id == adapter_id or any(member.id == adapter_id for member in entry.members):
                del self._entries[key]
                if entry.ref != but:
                    self._engine.unload_adapter(entry.ref)


def _hashed(token: str | None) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest() if token else b""
