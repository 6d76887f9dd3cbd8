"""The adapters and blends that have been used or loaded, with their latest versions and request counts."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import NamedTuple, get_args

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.engine.interface import AdapterRef, AdapterTraits, Blend, TokenEngine
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.utils.fair_share import current_tenant

MAX_ENTRIES = 16384  # under a kilobyte each


class _Key(NamedTuple):
    id: str
    source: AdapterSource
    owner: bytes  # for a private adapter, the hash of the token, so that each token has its own entry
    recipe: Blend | None  # without its folders, which change with its members' versions


@dataclass(slots=True)
class Entry:
    """An id's latest version. It holds no tokenizer, so that tokenizers can be evicted."""

    id: str
    source: AdapterSource
    ref: AdapterRef
    traits: AdapterTraits
    members: tuple[AdapterName, ...]  # itself, unless it is a blend; without tokens
    tenant: str  # the one that used it first, and is charged for it
    requests: int = 0
    last_used: int | None = None  # Unix time


class UsageTable:
    """A bounded table. When it is full, the tenant with the most entries loses its least recently used."""

    def __init__(self, engine: TokenEngine, registered: Container[str]) -> None:
        self._engine = engine
        self._registered = registered
        self._entries: dict[_Key, Entry] = {}  # least recently used first, which is the order of listings
        self._evictable: defaultdict[str, dict[_Key, None]] = defaultdict(
            dict
        )  # by tenant, in the same order
        self._public: dict[AdapterRef, dict[_Key, Entry]] = {}

    def entries(self, token: str | None) -> list[Entry]:
        """Return the private entries that this token has opened or, for None, the public entries."""
        owner = _hashed(token)
        return [entry for key, entry in self._entries.items() if key.owner == owner]

    def public_ids(self, refs: Iterable[AdapterRef]) -> Iterator[str]:
        """Yield every public name of these adapters. Tenants alternate, so that a cut-off list is fair."""
        by_tenant: dict[str, dict[AdapterRef, list[str]]] = {}
        for ref in refs:
            for entry in self._public.get(ref, {}).values():
                by_tenant.setdefault(entry.tenant, {}).setdefault(ref, []).append(entry.id)
        return _round_robin(_round_robin(by_ref.values()) for by_ref in by_tenant.values())

    def record(self, name: AdapterName | BlendName, adapter: ResolvedAdapter) -> Entry:
        """Record the version that a name stands for now, and free the one that it replaces."""
        asked = name.members[0] if isinstance(name, BlendName) else name  # members share source and token
        owner, blend = _hashed(asked.token) if adapter.private else b"", adapter.ref.blend
        key = _Key(adapter.id, adapter.source, owner, blend and replace(blend, folders=()))
        if (entry := self._entries.pop(key, None)) is None:
            self._make_room()
            members = tuple(AdapterName(one.id, asked.source) for one in adapter.members or [adapter])
            entry = Entry(
                adapter.id, adapter.source, adapter.ref, adapter.traits, members, current_tenant.get()
            )
        elif entry.ref != adapter.ref:
            self._engine.unload_adapter(entry.ref)
            self._unindex(key, entry)
            entry.ref, entry.traits = adapter.ref, adapter.traits
        self._entries[key] = entry
        if not owner and blend is None:
            self._public.setdefault(adapter.ref, {})[key] = entry
        if owner or blend is not None or adapter.id not in self._registered:
            own = self._evictable[entry.tenant]
            own[key] = own.pop(key, None)  # moves it to the end
        return entry

    def drop(self, adapter_id: str, but: AdapterRef | None = None) -> None:
        """Forget an id and its blends, and free their memory."""
        for key, entry in list(self._entries.items()):
            if entry.id == adapter_id or any(member.id == adapter_id for member in entry.members):
                self._remove(key)
                if entry.ref != but:
                    self._engine.unload_adapter(entry.ref)

    def drop_missing(self, name: AdapterName) -> None:
        """Stop listing a public adapter that its source no longer has."""
        for source in get_args(AdapterSource):
            entry = self._entries.get(key := _Key(name.id, source, b"", None))
            if entry and entry.members[0].source == name.source and name.id not in self._registered:
                self._remove(key)

    def _make_room(self) -> None:
        if sum(map(len, self._evictable.values())) >= MAX_ENTRIES:
            largest = max(self._evictable.values(), key=len)
            self._remove(next(iter(largest)))

    def _remove(self, key: _Key) -> None:
        entry = self._entries.pop(key)
        self._evictable[entry.tenant].pop(key, None)
        self._unindex(key, entry)

    def _unindex(self, key: _Key, entry: Entry) -> None:
        if self._public.get(entry.ref, {}).pop(key, None) and not self._public[entry.ref]:
            del self._public[entry.ref]


def _round_robin(queues: Iterable[Iterable[str]]) -> Iterator[str]:
    return filter(None, chain.from_iterable(zip_longest(*queues)))


def _hashed(token: str | None) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest() if token else b""
