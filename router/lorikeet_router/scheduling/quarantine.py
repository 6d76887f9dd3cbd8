"""Finds the sequence that keeps crashing the shard, so that only that sequence fails.

At a crash, every sequence that the shard was working on gets a strike. It loses its strikes once it is past
that point. Sequences with several strikes resume one at a time, while all others are held back. A sequence is
blamed only if the shard crashed with no other.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from lorikeet_router.scheduling.sequence import Sequence

_STRIKES_TO_ISOLATE = 2  # a single crash is more likely the machine's fault
STRIKES_TO_FAIL = 3


@dataclass(slots=True)
class _Record:
    strikes: int
    cleared_at: int  # the strikes are dropped once the sequence has this many tokens


class Quarantine:
    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}
        self._held: dict[Sequence, None] = {}  # in the order of their release
        self._isolated: Sequence | None = None

    @property
    def is_isolating(self) -> bool:
        """Whether a suspect runs alone now, or is about to."""
        first = next(iter(self._held), None)
        return self._isolated is not None or (
            first is not None and self._strikes(first) >= _STRIKES_TO_ISOLATE
        )

    @property
    def has_strikes(self) -> bool:
        return bool(self._records)

    def blame(self, involved: Collection[Sequence], is_open: Callable[[Sequence], bool]) -> Sequence | None:
        """Give the involved sequences a strike after a crash, and return the culprit if it is known."""
        for sequence in filter(is_open, involved):
            record = self._records.setdefault(sequence, _Record(0, 0))
            record.strikes += 1
            reach = max(sequence.length + len(sequence.drafts), len(sequence.tokens) + 1)
            record.cleared_at = max(record.cleared_at, reach)
        if len(involved) == 1 and self._strikes(only := next(iter(involved))) >= STRIKES_TO_FAIL:
            return only
        return None

    def hold_all(self, sequences: Iterable[Sequence]) -> None:
        self._isolated = None
        self._held = dict.fromkeys(
            sorted(sequences, key=lambda each: -max(self._strikes(each), _STRIKES_TO_ISOLATE - 1))
        )

    def hold(self, sequence: Sequence) -> None:
        self._held[sequence] = None

    def release(self) -> list[Sequence]:
        """Return the held sequences that may go on now: all of them, or one suspect."""
        released = []
        if self._held and self._isolated is None:
            for sequence in self._held:
                released.append(sequence)
                if self._strikes(sequence) >= _STRIKES_TO_ISOLATE:
                    self._isolated = sequence
                    break
            for sequence in released:
                del self._held[sequence]
        return released

    def advanced(self, sequence: Sequence) -> None:
        if (record := self._records.get(sequence)) and len(sequence.tokens) >= record.cleared_at:
            self.forget(sequence)

    def forget(self, sequence: Sequence) -> bool:
        """Drop the record of a sequence, and return whether it was being held back."""
        self._records.pop(sequence, None)
        return self.withdraw(sequence)

    def withdraw(self, sequence: Sequence) -> bool:
        """Let the others go on without a sequence, and return whether it was held back. Its strikes stay."""
        if sequence is self._isolated:
            self._isolated = None
        return self._held.pop(sequence, True) is None

    def _strikes(self, sequence: Sequence) -> int:
        return record.strikes if (record := self._records.get(sequence)) else 0
