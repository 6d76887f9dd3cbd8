"""Which adapters the shard holds, within the pool's budget, and which requests wait for theirs."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from lorikeet_router.jobs import AdapterRef
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload
from lorikeet_router.scheduling.wishes import Wishes

# How long requests for resident adapters may pass one whose adapter finds no room, in seconds. Making room
# costs them a reload, so it is not done for a wait that ends by itself.
PATIENCE = 2.0
_LOOKAHEAD = 32  # wishes that one plan looks at, so that it costs the same however many wait


@dataclass(eq=False, slots=True)
class PoolEntry:
    """An adapter with room in the pool. It stays while it has users."""

    number: int
    ref: AdapterRef
    users: set[int]  # sequences
    digest: bytes | None = None  # known once it is loaded


class AdapterPool:
    def __init__(self, budget: int, pins: Counter[AdapterRef] | None = None) -> None:
        self.pins = pins or Counter[AdapterRef]()
        self._budget = self._free = budget
        self._numbers = itertools.count()
        self._residents: dict[AdapterRef, PoolEntry] = {}
        self._idle: OrderedDict[AdapterRef, None] = OrderedDict()  # loaded and unused, the longest first
        self._idle_bytes = 0
        self._wishes = Wishes()
        # These take no new users, so that the first adapter in line gets their room.
        self._draining: set[AdapterRef] = set()
        self._drained_for: AdapterRef | None = None
        self._ready: dict[int, PoolEntry] = {}
        self._retired: set[AdapterRef] = set()  # unloaded as soon as they are idle

    @property
    def refs(self) -> frozenset[AdapterRef]:
        return frozenset(self._residents)

    @property
    def used_bytes(self) -> int:
        return self._budget - self._free

    def acquire(self, sequence: int, ref: AdapterRef, now: float, tenant: str = "") -> None:
        """The sequence comes out of `take_ready` once its adapter is loaded."""
        if ref in self._residents and ref not in self._draining:
            self._join(self._residents[ref], {sequence})
        else:
            self._wishes.add(sequence, ref, tenant, now)

    def release(self, sequence: int, ref: AdapterRef) -> None:
        self._ready.pop(sequence, None)
        if not self._wishes.withdraw(sequence, ref):
            self._residents[ref].users.remove(sequence)
            self._note_use(self._residents[ref])

    def set_pins(self, pins: Counter[AdapterRef]) -> None:
        changed, self.pins = self.pins.keys() ^ pins.keys(), pins
        for ref in changed & self._residents.keys():
            self._note_use(self._residents[ref])
        self._stop_draining()

    def retire(self, ref: AdapterRef) -> None:
        if ref in self._residents or ref in self._wishes:
            self._retired.add(ref)

    def count_users(self, ref: AdapterRef) -> int | None:
        """None unless it is loaded."""
        resident = self._residents.get(ref)
        return None if resident is None or resident.digest is None else len(resident.users)

    def awaiting_loads(self) -> Iterator[int]:
        return (user for held in self._residents.values() if held.digest is None for user in held.users)

    def has_abandoned_load(self) -> bool:
        return any(held.digest is None and not held.users for held in self._residents.values())

    def take_ready(self) -> list[tuple[int, PoolEntry]]:
        ready, self._ready = self._ready, {}
        return sorted(ready.items())

    def loaded(self, ref: AdapterRef, digest: bytes) -> None:
        resident = self._residents[ref]
        resident.digest = digest
        self._ready |= dict.fromkeys(resident.users, resident)
        self._note_use(resident)

    def failed(self, ref: AdapterRef) -> set[int]:
        """Return the sequences that were waiting for the load. They hold nothing any more."""
        return self._remove(ref).users

    def plan(self, now: float) -> list[AdapterLoad | AdapterUnload]:
        moves: list[AdapterLoad | AdapterUnload] = list(self._unload_retired()) if self._retired else []
        while self._wishes or self._draining:
            if self._drained_for not in self._wishes:
                self._stop_draining()
            drained_for = self._drained_for
            moves += self._grant_wishes(now)
            if drained_for is None or drained_for in self._wishes:
                break
        return moves

    def _unload_retired(self) -> Iterator[AdapterUnload]:
        for ref in [each for each in self._retired if each not in self._wishes]:
            if ref not in self._residents:
                self._retired.remove(ref)
            elif ref in self._idle:
                self._retired.remove(ref)
                yield AdapterUnload(self._remove(ref).number)

    def _grant_wishes(self, now: float) -> Iterator[AdapterLoad | AdapterUnload]:
        room, first_in_line = self._free + self._idle_bytes, True
        wishes = (each for each in self._wishes if each.ref not in self._draining)
        for wish in list(itertools.islice(wishes, _LOOKAHEAD)):
            ref = wish.ref
            if ref.size_bytes > room:
                if first_in_line and now - wish.since >= PATIENCE:
                    room -= self._drain_for(ref, room)
                first_in_line = False
                continue
            room -= ref.size_bytes
            while self._free < ref.size_bytes:
                yield AdapterUnload(self._remove(next(iter(self._idle))).number)
            self._free -= ref.size_bytes
            resident = PoolEntry(next(self._numbers), ref, self._wishes.take(ref))
            self._residents[ref] = resident
            yield AdapterLoad(resident.number, ref)

    def _drain_for(self, ref: AdapterRef, room: int) -> int:
        """Drain enough adapters, and return how much of the present room has to be kept for `ref` too."""
        self._drained_for = ref
        coming = sum(other.size_bytes for other in self._draining if other not in self._idle)
        if room + coming < ref.size_bytes:
            busy = self._residents.keys() - self._idle.keys() - self._draining - self.pins.keys()
            # Of those with few users, the last is likely to end soon.
            for held in sorted(
                map(self._residents.__getitem__, busy), key=lambda e: (len(e.users), e.number)
            ):
                if room + coming < ref.size_bytes:
                    self._draining.add(held.ref)
                    coming += held.ref.size_bytes
        return max(0, ref.size_bytes - coming)

    def _stop_draining(self) -> None:
        for ref in self._draining:
            if sequences := self._wishes.take(ref):
                self._join(self._residents[ref], sequences)
        self._draining.clear()
        self._drained_for = None

    def _join(self, resident: PoolEntry, sequences: set[int]) -> None:
        resident.users |= sequences
        if resident.digest is not None:
            self._ready |= dict.fromkeys(sequences, resident)
        self._note_use(resident)

    def _note_use(self, resident: PoolEntry) -> None:
        self._end_idleness(resident.ref)
        if not resident.users and resident.digest is not None and resident.ref not in self.pins:
            self._idle[resident.ref] = None
            self._idle_bytes += resident.ref.size_bytes

    def _end_idleness(self, ref: AdapterRef) -> None:
        if self._idle.pop(ref, True) is None:
            self._idle_bytes -= ref.size_bytes

    def _remove(self, ref: AdapterRef) -> PoolEntry:
        self._end_idleness(ref)
        self._draining.discard(ref)
        self._free += ref.size_bytes
        return self._residents.pop(ref)
