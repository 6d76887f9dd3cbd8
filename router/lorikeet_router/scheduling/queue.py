"""The sequences that wait for a place in the batch, in an order that shares it fairly by tokens.

This is self-clocked fair queueing. A flow is a tenant or, where there are none, an adapter. A sequence's turn
is the tokens that its flow will have had once it is served, on a clock that follows the queue's head.
So a flood's requests line up far into the future, and another flow's first request comes before most of them.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from lorikeet_router.scheduling.sequence import Flow, Sequence

BY_TURN = attrgetter("turn")
# An answer counts as at most this many tokens until its length is known, since many requests set no limit.
_EXPECTED_ANSWER = 256


class FairQueue:
    def __init__(self) -> None:
        self._waiting: list[Sequence] = []  # by turn
        self._flows: dict[Hashable, Flow] = {}
        self._clock = 0
        self._arrivals = itertools.count()

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def join(self, sequence: Sequence) -> None:
        flow = sequence.flow = self._flows.setdefault(_flow_name(sequence), Flow())
        flow.members += 1
        flow.served_until = max(self._clock, flow.served_until) + _expected_tokens(sequence)
        sequence.turn = flow.served_until, next(self._arrivals)
        self.put_back(sequence)

    def leave(self, sequence: Sequence) -> None:
        """For good, whether it waits or runs. Its flow is charged for what it really had."""
        if (flow := sequence.flow) is None:
            return
        if not sequence.blocks:
            self._remove(sequence)
        had = len(sequence.tokens) if sequence.blocks or sequence.generated else 0
        flow.served_until += had - _expected_tokens(sequence)
        flow.members -= 1
        if not flow.members:
            del self._flows[_flow_name(sequence)]

    def take(self, sequence: Sequence) -> None:
        self._clock = max(self._clock, self._waiting[0].turn[0])
        self._remove(sequence)

    def move_to_front(self, sequence: Sequence) -> None:
        turn = self._waiting[0].turn[0] - 1, next(self._arrivals)
        self._remove(sequence)
        sequence.turn = turn
        self._waiting.insert(0, sequence)

    def put_back(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        if behind is not None:
            sequence.turn = max(sequence.turn, (behind.turn[0], next(self._arrivals)))
        insort(self._waiting, sequence, key=BY_TURN)

    def _remove(self, sequence: Sequence) -> None:
        del self._waiting[bisect_left(self._waiting, sequence.turn, key=BY_TURN)]


def _flow_name(sequence: Sequence) -> Hashable:
    return sequence.job.tenant or sequence.job.adapter


def _expected_tokens(sequence: Sequence) -> int:
    return len(sequence.job.prompt) + min(sequence.job.max_new_tokens, _EXPECTED_ANSWER)
