"""The adapters that wait for room in the pool. Tenants take turns, and each one's keep their order."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from lorikeet_router.jobs import AdapterRef

_BY_TURN = attrgetter("turn")


@dataclass(eq=False, slots=True)
class Wish:
    ref: AdapterRef
    since: float
    turn: tuple[int, int]
    sequences: set[int] = field(default_factory=set)


class Wishes:
    def __init__(self) -> None:
        self._by_ref: dict[AdapterRef, Wish] = {}
        self._line: list[Wish] = []  # by turn
        self._last_turns: dict[str, int] = {}  # of each tenant
        self._arrivals = itertools.count()

    def __iter__(self) -> Iterator[Wish]:
        return iter(self._line)

    def __len__(self) -> int:
        return len(self._line)

    def __contains__(self, ref: AdapterRef | None) -> bool:
        return ref in self._by_ref

    def add(self, sequence: int, ref: AdapterRef, tenant: str, now: float) -> None:
        """A tenant's next turn comes after its last, and after the head of the line."""
        head = self._line[0].turn[0] if self._line else 0
        turn = max(head, self._last_turns.get(tenant, 0)) + 1, next(self._arrivals)
        if (wish := self._by_ref.get(ref)) is None or turn < wish.turn:
            since = wish.since if wish else now
            wish = self._by_ref[ref] = Wish(ref, since, turn, self.take(ref))
            insort(self._line, wish, key=_BY_TURN)
            self._last_turns[tenant] = turn[0]
        wish.sequences.add(sequence)

    def withdraw(self, sequence: int, ref: AdapterRef) -> bool:
        """Returns whether the sequence was waiting here."""
        if (wish := self._by_ref.get(ref)) is None or sequence not in wish.sequences:
            return False
        wish.sequences.remove(sequence)
        if not wish.sequences:
            self.take(ref)
        return True

    def take(self, ref: AdapterRef) -> set[int]:
        """The sequences that waited for it, if any did."""
        if (wish := self._by_ref.pop(ref, None)) is None:
            return set()
        del self._line[bisect_left(self._line, wish.turn, key=_BY_TURN)]
        if not self._line:
            self._last_turns.clear()
        return wish.sequences
