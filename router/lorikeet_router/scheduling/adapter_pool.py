"""Decides which adapters the shard holds, within the pool's budget of bytes.

Idle adapters are evicted in LRU order. If that leaves a load waiting for too long, adapters in use are
evicted too, starting with the tenant that holds the most. time_slices.py has the timing.
"""

import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from lorikeet_router.engine.interface import AdapterRef
from lorikeet_router.errors import AdapterError, InvalidRequestError
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload
from lorikeet_router.scheduling.sequence import Sequence
from lorikeet_router.scheduling.time_slices import (
    PATIENCE,
    REVIEW_INTERVAL,
    TIME_SLICE,
    PreemptionHistory,
)
from lorikeet_router.utils.sizes import format_size

# Each load takes one of the shard's threads, and processor time from its steps.
LOADS_AT_ONCE = 3
LOADS_PER_TENANT = 2
_LOOKAHEAD = 32  # pending loads that one plan looks at, so that it costs the same however many wait

_BY_AGE = attrgetter("id")
_QueueKey = tuple[str, bool]  # the tenant, and whether the sequences have lost their adapter before


@dataclass(eq=False, slots=True)
class PoolEntry:
    """An adapter that has room in the pool."""

    number: int  # its id on the shard
    ref: AdapterRef
    granted_at: float
    users: set[Sequence]  # ended and preempted sequences stay here until the shard has released them
    digest: bytes | None = None  # None while it is loading
    loaded_at: float = math.inf
    _protected_user: Sequence | None = None

    def protected_until(self, claimant: str, running_tenants: set[str]) -> float:
        """When tenant `claimant` may evict the adapter although it is in use: after one user's time slice.

        That user is chosen once, or a busy adapter's new requests would protect it for ever.
        """
        user = self._protected_user
        if user is None or (user in self.users and not user.has_started):
            started = (each for each in self.users if each.has_started)
            user = self._protected_user = min(started, key=_BY_AGE, default=None)
        if user is not None:
            return user.protected_until if user in self.users else self.loaded_at + TIME_SLICE
        # No user has run yet. That can take any time if they wait for a grammar, or behind their own tenant.
        busy = running_tenants - {claimant}
        stuck = all(each.lacks_mask or each.job.tenant in busy for each in self.users)
        return self.loaded_at + 2 * TIME_SLICE if stuck else math.inf


@dataclass(eq=False, slots=True)
class _PendingLoad:
    """The sequences of one queue that wait for one adapter. It has none once it is granted or abandoned."""

    ref: AdapterRef
    tenant: str
    overdue_at: float
    sequences: set[Sequence] = field(default_factory=set)


class _PendingLoads:
    """First-come queues of loads, served round robin.

    Each tenant has one queue for new requests and one for preempted ones, so that neither starves the other.
    """

    def __init__(self) -> None:
        self.queues: OrderedDict[_QueueKey, OrderedDict[AdapterRef, _PendingLoad]] = OrderedDict()
        self._keys: dict[AdapterRef, dict[_QueueKey, None]] = {}  # the queues that each adapter is in

    def __contains__(self, ref: AdapterRef) -> bool:
        return ref in self._keys

    def upcoming(self) -> list[_PendingLoad]:
        """The first few loads, taking one from each queue in turn."""
        queues = [queue.values() for queue in itertools.islice(self.queues.values(), _LOOKAHEAD)]
        interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))
        return list(itertools.islice(interleaved, _LOOKAHEAD))

    def add(self, sequence: Sequence, ref: AdapterRef) -> None:
        key = _queue_key(sequence)
        self._keys.setdefault(ref, {})[key] = None
        queue = self.queues.setdefault(key, OrderedDict())
        load = queue.setdefault(ref, _PendingLoad(ref, sequence.job.tenant, sequence.overdue_at))
        load.sequences.add(sequence)

    def withdraw(self, sequence: Sequence, ref: AdapterRef) -> bool:
        """Return whether the sequence was waiting here."""
        key = _queue_key(sequence)
        if key not in self._keys.get(ref, ()) or sequence not in (load := self.queues[key][ref]).sequences:
            return False
        load.sequences.remove(sequence)
        if not load.sequences:
            self._remove(key, ref)
        return True

    def take(self, ref: AdapterRef) -> set[Sequence]:
        """Remove and return all sequences that wait for the adapter. Their queues go to the back."""
        sequences: set[Sequence] = set()
        for key in list(self._keys.get(ref, ())):
            self.queues.move_to_end(key)
            sequences |= self.queues[key][ref].sequences
            self._remove(key, ref)
        return sequences

    def _remove(self, key: _QueueKey, ref: AdapterRef) -> None:
        self.queues[key].pop(ref).sequences.clear()
        del self._keys[ref][key]
        if not self.queues[key]:
            del self.queues[key]
        if not self._keys[ref]:
            del self._keys[ref]


def _queue_key(sequence: Sequence) -> _QueueKey:
    return sequence.job.tenant, sequence.group is not None


class AdapterPool:
    def __init__(self, budget: int, pins: Counter[AdapterRef] | None = None) -> None:
        self.pins = pins or Counter[AdapterRef]()
        self._budget = self._free = budget
        self._numbers = itertools.count()
        self._entries: dict[AdapterRef, PoolEntry] = {}
        self._idle: OrderedDict[AdapterRef, None] = OrderedDict()  # evictable, least recently used first
        self._idle_bytes = 0
        self._loading: dict[AdapterRef, str] = {}  # the tenant that each load is charged to
        self._pending = _PendingLoads()
        self._ready: dict[Sequence, PoolEntry] = {}
        self._retired: set[AdapterRef] = set()  # unloaded as soon as they are idle

        self._claimant: _PendingLoad | None = None  # the overdue load that gets the victims' room
        self._victims: list[PoolEntry] = []
        self._evicting = False  # the victims' users have been preempted, and the victims take no new ones
        self._next_review = 0.0
        self._history = PreemptionHistory()

    @property
    def refs(self) -> frozenset[AdapterRef]:
        return frozenset(self._entries)

    @property
    def used_bytes(self) -> int:
        return self._budget - self._free

    @property
    def has_pending(self) -> bool:
        return bool(self._pending.queues)

    def count_users(self, ref: AdapterRef) -> int | None:
        """The number of sequences that use the adapter, or None unless it is loaded."""
        entry = self._entries.get(ref)
        return None if entry is None or entry.digest is None else len(entry.users)

    def awaiting_loads(self) -> set[Sequence]:
        """The sequences whose adapters the shard is loading now."""
        return {user for ref in self._loading for user in self._entries[ref].users}

    def has_abandoned_load(self) -> bool:
        return any(not self._entries[ref].users for ref in self._loading)

    def check_fits(self, ref: AdapterRef) -> None:
        """Raise if the adapter can never fit beside the pinned ones."""
        room = self._budget - sum(each.size_bytes for each in self.pins)
        if ref.size_bytes > room and ref not in self.pins:
            raise AdapterError(
                f"the adapter takes {format_size(ref.size_bytes)}, and pinned adapters leave only "
                f"{format_size(room)} of the pool; unload a pinned adapter, or start the server with a "
                "larger --adapter-memory"
            )

    def check_pins(self, pins: Counter[AdapterRef], in_use: list[AdapterRef]) -> None:
        """Raise unless the pins leave room for one more adapter as large as any that is pinned or in use.

        Then no open request loses its room, and a pinned adapter's next version can be loaded beside it.
        """
        pinned = sum(each.size_bytes for each in pins)
        largest = max(each.size_bytes for each in (*pins, *in_use))
        if pinned + largest > self._budget:
            raise InvalidRequestError(
                f"pinning this adapter would leave no room for others: pinned adapters would take "
                f"{format_size(pinned)} of the pool's {format_size(self._budget)}, and "
                f"{format_size(largest)} must stay free for one more; load it without `pinned`, unload a "
                "pinned adapter, or start the server with a larger --adapter-memory"
            )

    def set_pins(self, pins: Counter[AdapterRef]) -> None:
        changed, self.pins = self.pins.keys() ^ pins.keys(), pins
        for ref in changed & self._entries.keys():
            self._update_idle(self._entries[ref])
        self._end_claim()

    def acquire(self, sequence: Sequence, ref: AdapterRef) -> None:
        """Ask for an adapter. The sequence comes out of `take_ready` once the adapter is loaded."""
        if (entry := self._entries.get(ref)) and not (self._evicting and entry in self._victims):
            self._join(entry, {sequence})
        else:
            self._pending.add(sequence, ref)

    def release(self, sequence: Sequence, ref: AdapterRef) -> None:
        self._ready.pop(sequence, None)
        if not self._pending.withdraw(sequence, ref):
            self._entries[ref].users.remove(sequence)
            self._update_idle(self._entries[ref])

    def retire(self, ref: AdapterRef) -> None:
        if ref in self._entries or ref in self._pending:
            self._retired.add(ref)

    def take_ready(self) -> list[tuple[Sequence, PoolEntry]]:
        """The sequences whose adapters have become ready since the last call, oldest first."""
        if not self._ready:
            return []
        ready, self._ready = self._ready, {}
        return sorted(ready.items(), key=lambda item: item[0].id)

    def loaded(self, ref: AdapterRef, digest: bytes, now: float) -> None:
        entry = self._entries[ref]
        del self._loading[ref]
        entry.digest, entry.loaded_at = digest, now
        self._join(entry, entry.users)

    def failed(self, ref: AdapterRef) -> set[Sequence]:
        """Return the sequences that were waiting for the load. They hold nothing in the pool any more."""
        del self._loading[ref]
        return self._remove(ref).users

    def plan(self, now: float) -> list[AdapterLoad | AdapterUnload]:
        """The loads and unloads to start now. A load whose requests have gone is never started."""
        moves: list[AdapterLoad | AdapterUnload] = list(self._unload_retired()) if self._retired else []
        if self._claimant is not None:
            moves += self._grant(self._claimant, self._room(self._claimant.ref), now)
            if not self._claimant.sequences:
                self._end_claim()
        if self._pending.queues and (self._free or self._idle) and not self._evicting:
            for load in self._pending.upcoming():
                if load.ref.size_bytes <= self._free + self._idle_bytes:
                    moves += self._grant(load, self._room(load.ref) - self._reserved_bytes(), now)
        return moves

    def plan_preemptions(self, now: float, running: Iterable[Sequence]) -> list[Sequence]:
        """The sequences to preempt, so that an overdue load gets room. Each has to be released afterwards."""
        if self._evicting or not self._pending.queues or now < self._next_review:
            return []
        self._next_review = now + REVIEW_INTERVAL
        self._end_claim()
        running_tenants = {each.job.tenant for each in running}
        for load, victims in self._claims(now, running_tenants):
            others = {user.job.tenant for each in victims for user in each.users} - {load.tenant}
            # An adapter that many tenants share counts once.
            if not self._history.allows(load.tenant, load.overdue_at, min(len(others), len(victims)), now):
                continue
            self._claimant, self._victims = load, victims
            if any(now < each.protected_until(load.tenant, running_tenants) for each in victims):
                break  # the claim keeps others from taking the room meanwhile
            self._evicting = True
            # The claim counts on idle adapters' room too, so they must not get new users either.
            self._victims = victims + [self._entries[ref] for ref in self._idle]
            if others:
                self._history.record(load.tenant, now)
            for each in victims:
                # Loading keeps the room from others too, so an adapter that loads slowly waits longer.
                for user in each.users:
                    user.overdue_at = now + PATIENCE + each.loaded_at - each.granted_at
            return sorted((user for each in victims for user in each.users), key=_BY_AGE)
        return []

    def _claims(
        self, now: float, running_tenants: set[str]
    ) -> Iterator[tuple[_PendingLoad, list[PoolEntry]]]:
        """Each queue's first overdue load with its victims, starting with the tenant that holds the least."""
        overdue: list[_PendingLoad] = []
        for (tenant, _), queue in self._pending.queues.items():
            # A tenant's own slow loads must not leave room empty that others were using.
            if not (tenant and self._count_loads(tenant) >= LOADS_PER_TENANT):
                loads = itertools.islice(queue.values(), _LOOKAHEAD)
                overdue += itertools.islice((each for each in loads if each.overdue_at <= now), 1)
        if not overdue:
            return
        used_by: defaultdict[str, list[PoolEntry]] = defaultdict(list)
        for entry in self._entries.values():
            if entry.ref not in self._idle and entry.ref not in self.pins:
                # Each adapter is charged to one tenant: that of its oldest user.
                oldest = min(entry.users, key=_BY_AGE, default=None)
                used_by[oldest.job.tenant if oldest else self._loading[entry.ref]].append(entry)
        held = Counter({tenant: _total_bytes(entries) for tenant, entries in used_by.items()})
        for load in sorted(overdue, key=lambda each: held[each.tenant]):
            if (shortfall := load.ref.size_bytes - self._room(load.ref)) > 0:
                yield load, _choose_victims(load, shortfall, used_by, now, running_tenants)

    def _room(self, ref: AdapterRef) -> int:
        """The bytes that the adapter can have without preemption. Pins keep their room during a restart."""
        absent = [each.size_bytes for each in self.pins if each not in self._entries and each != ref]
        return self._free + self._idle_bytes - sum(absent)

    def _reserved_bytes(self) -> int:
        """The present room that the claimant needs on top of its victims' room."""
        if self._claimant is None:
            return 0
        return max(0, self._claimant.ref.size_bytes - _total_bytes([e for e in self._victims if e.users]))

    def _count_loads(self, tenant: str) -> int:
        return sum(each == tenant for each in self._loading.values())

    def _grant(self, load: _PendingLoad, room: int, now: float) -> Iterator[AdapterLoad | AdapterUnload]:
        """Start the load if it is still wanted, fits in `room`, and may have one of the shard's threads."""
        ref = load.ref
        if not load.sequences or ref.size_bytes > room:
            return
        if len(self._loading) >= LOADS_AT_ONCE or self._count_loads(load.tenant) >= LOADS_PER_TENANT:
            return
        while self._free < ref.size_bytes:
            yield AdapterUnload(self._remove(next(iter(self._idle))).number)
        self._free -= ref.size_bytes
        self._entries[ref] = PoolEntry(next(self._numbers), ref, now, self._pending.take(ref))
        self._loading[ref] = load.tenant
        yield AdapterLoad(self._entries[ref].number, ref)

    def _end_claim(self) -> None:
        """Let the victims that are still loaded take users again."""
        for victim in self._victims:
            if (entry := self._entries.get(victim.ref)) and victim.ref in self._pending:
                self._join(entry, self._pending.take(victim.ref))
        self._claimant, self._victims, self._evicting = None, [], False

    def _unload_retired(self) -> Iterator[AdapterUnload]:
        for ref in [each for each in self._retired if each not in self._pending]:
            if ref not in self._entries:
                self._retired.remove(ref)
            elif ref in self._idle:
                self._retired.remove(ref)
                yield AdapterUnload(self._remove(ref).number)

    def _join(self, entry: PoolEntry, sequences: set[Sequence]) -> None:
        entry.users |= sequences
        if entry.digest is not None:
            self._ready |= dict.fromkeys(sequences, entry)
        self._update_idle(entry)

    def _update_idle(self, entry: PoolEntry) -> None:
        self._discard_idle(entry.ref)
        if not entry.users and entry.digest is not None and entry.ref not in self.pins:
            self._idle[entry.ref] = None
            self._idle_bytes += entry.ref.size_bytes

    def _discard_idle(self, ref: AdapterRef) -> None:
        if self._idle.pop(ref, True) is None:
            self._idle_bytes -= ref.size_bytes

    def _remove(self, ref: AdapterRef) -> PoolEntry:
        self._discard_idle(ref)
        self._free += ref.size_bytes
        return self._entries.pop(ref)


def _total_bytes(entries: list[PoolEntry]) -> int:
    return sum(each.ref.size_bytes for each in entries)


def _choose_victims(
    load: _PendingLoad,
    shortfall: int,
    used_by: dict[str, list[PoolEntry]],
    now: float,
    running_tenants: set[str],
) -> list[PoolEntry]:
    """Adapters in use that free `shortfall` bytes, each from the tenant that then holds the most."""

    def cost(entry: PoolEntry) -> tuple[float, int, int]:
        return max(now, entry.protected_until(load.tenant, running_tenants)), len(entry.users), entry.number

    left = {tenant: sorted(entries, key=cost, reverse=True) for tenant, entries in used_by.items()}
    held = {tenant: _total_bytes(entries) for tenant, entries in left.items()}
    victims = []
    while shortfall > 0:
        tenant = max(held, key=lambda each: (held[each], each == load.tenant))
        victims.append(left[tenant].pop())
        held[tenant] -= victims[-1].ref.size_bytes
        shortfall -= victims[-1].ref.size_bytes
    for victim in victims[::-1]:  # a large victim may have made a smaller one needless
        if victim.ref.size_bytes <= -shortfall:
            victims.remove(victim)
            shortfall += victim.ref.size_bytes
    return victims
