"""The sequences that wait for a place in the batch, in an order that shares it fairly by tokens.

This is self-clocked fair queueing. A flow is a tenant or, where there are none, an adapter. A sequence's turn
is the tokens that its flow will have had once it is served, on a clock that follows the queue's head.
So a flood's requests line up far into the future, and another flow's first request comes before most of them.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from lorikeet_router.scheduling.sequence import Sequence, ShareGroup

BY_VIRTUAL_FINISH = attrgetter("virtual_finish")
# An answer counts as at most this many tokens until its length is known, since many requests set no limit.
_EXPECTED_ANSWER = 256


class FairQueue:
    def __init__(self) -> None:
        self._waiting: list[Sequence] = []  # by turn
        self._groups: dict[Hashable, ShareGroup] = {}
        self._virtual_time = 0
        self._arrivals = itertools.count()

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def join(self, sequence: Sequence) -> None:
        group = sequence.group = self._groups.setdefault(_group_key(sequence), ShareGroup())
        group.members += 1
        group.last_finish = max(self._virtual_time, group.last_finish) + _expected_tokens(sequence)
        sequence.virtual_finish = group.last_finish, next(self._arrivals)
        self.put_back(sequence)

    def leave(self, sequence: Sequence) -> None:
        """For good, whether it waits or runs. Its flow is charged for what it really had."""
        if (group := sequence.group) is None:
            return
        if not sequence.blocks:
            self._remove(sequence)
        had = len(sequence.tokens) if sequence.blocks or sequence.generated else 0
        group.last_finish += had - _expected_tokens(sequence)
        group.members -= 1
        if not group.members:
            del self._groups[_group_key(sequence)]

    def take(self, sequence: Sequence) -> None:
        self._virtual_time = max(self._virtual_time, self._waiting[0].virtual_finish[0])
        self._remove(sequence)

    def move_to_front(self, sequence: Sequence) -> None:
        virtual_finish = self._waiting[0].virtual_finish[0] - 1, next(self._arrivals)
        self._remove(sequence)
        sequence.virtual_finish = virtual_finish
        self._waiting.insert(0, sequence)

    def put_back(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        if behind is not None:
            sequence.virtual_finish = max(
                sequence.virtual_finish, (behind.virtual_finish[0], next(self._arrivals))
            )
        insort(self._waiting, sequence, key=BY_VIRTUAL_FINISH)

    def _remove(self, sequence: Sequence) -> None:
        del self._waiting[bisect_left(self._waiting, sequence.virtual_finish, key=BY_VIRTUAL_FINISH)]


def _group_key(sequence: Sequence) -> Hashable:
    return sequence.job.tenant or sequence.job.adapter


def _expected_tokens(sequence: Sequence) -> int:
    return len(sequence.job.prompt) + min(sequence.job.max_new_tokens, _EXPECTED_ANSWER)
