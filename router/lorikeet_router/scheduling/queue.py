"""The queue of sequences that wait for a place in the batch, in an order that shares it fairly by tokens.

This is self-clocked fair queueing among groups. A group is a tenant or, without tenants, an adapter. A
sequence's virtual finish time is the count of tokens that its group will have had once it is served. So a
busy group's requests line up far into the future, and another group's first request goes before most of them.
A request's `priority` only reorders its own group's waiting sequences, so it wins nothing from other groups.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

from lorikeet_router.scheduling.sequence import Sequence, ShareGroup

BY_VIRTUAL_FINISH = attrgetter("virtual_finish")
# An answer counts as at most this many tokens until its length is known, since many requests set no limit.
_EXPECTED_ANSWER = 256


class FairQueue:
    def __init__(self) -> None:
        self._waiting: list[Sequence] = []  # sorted by virtual finish time
        self._groups: dict[Hashable, ShareGroup] = {}
        self._virtual_time = 0  # follows the head of the queue
        self._arrivals = itertools.count()  # breaks ties

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    @property
    def is_contended(self) -> bool:
        """Whether a sequence waits while more than one group has sequences."""
        return bool(self._waiting) and len(self._groups) > 1

    def join(self, sequence: Sequence) -> None:
        """Queue a new sequence, or one that is back from waiting for its evicted adapter."""
        if sequence.group is None:
            group = sequence.group = self._groups.setdefault(_group_key(sequence), ShareGroup())
            group.members += 1
            group.last_finish = max(self._virtual_time, group.last_finish) + _expected_tokens(sequence)
            finish = group.last_finish
            if sequence.job.priority < group.worst_priority:
                finish = self._pass_less_urgent(sequence, finish)
            group.worst_priority = max(group.worst_priority, sequence.job.priority)
        else:
            finish = max(self._virtual_time, sequence.virtual_finish[0])
        sequence.virtual_finish = finish, next(self._arrivals)
        self.put_back(sequence)

    def _pass_less_urgent(self, sequence: Sequence, finish: int) -> int:
        """Move the group's less urgent sequences back by this one's tokens, and return its finish time."""
        group, priority, tokens = sequence.group, sequence.job.priority, _expected_tokens(sequence)
        passed = [each for each in self._waiting if each.group is group and each.job.priority > priority]
        if not passed:
            return finish
        start = passed[0].virtual_finish[0] - _expected_tokens(passed[0])
        for each in passed:
            each.virtual_finish = each.virtual_finish[0] + tokens, each.virtual_finish[1]
        self._waiting.sort(key=BY_VIRTUAL_FINISH)
        return max(self._virtual_time, start + tokens)

    def leave(self, sequence: Sequence) -> None:
        """Remove a sequence that has ended, and charge its group for the tokens that it really had."""
        if (group := sequence.group) is None:
            return
        self.discard(sequence)
        had = len(sequence.tokens) if sequence.blocks or sequence.generated else 0
        group.last_finish += had - _expected_tokens(sequence)
        group.members -= 1
        if not group.members:
            del self._groups[_group_key(sequence)]

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence that starts to run."""
        self._virtual_time = max(self._virtual_time, self._waiting[0].virtual_finish[0])
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Remove a sequence from the queue, if it is there. It stays a member of its group."""
        index = bisect_left(self._waiting, sequence.virtual_finish, key=BY_VIRTUAL_FINISH)
        if index < len(self._waiting) and self._waiting[index] is sequence:
            del self._waiting[index]

    def move_to_front(self, sequence: Sequence, ahead_of: Sequence) -> None:
        """Give a waiting sequence priority over all that wait, and over `ahead_of`."""
        first = min(self._waiting[0].virtual_finish, ahead_of.virtual_finish)
        self.discard(sequence)
        sequence.virtual_finish = first[0] - 1, next(self._arrivals)
        self._waiting.insert(0, sequence)

    def put_back(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        """Queue a preempted sequence at its old place, or after `behind` if that is later."""
        if behind is not None:
            after = behind.virtual_finish[0], next(self._arrivals)
            sequence.virtual_finish = max(sequence.virtual_finish, after)
        insort(self._waiting, sequence, key=BY_VIRTUAL_FINISH)


def most_urgent(waiting: Iterable[Sequence]) -> list[Sequence]:
    """Leave out the sequences that wait behind a more urgent one of their own group."""
    first: dict[ShareGroup | None, int] = {}
    return [each for each in waiting if each.job.priority <= first.setdefault(each.group, each.job.priority)]


def _group_key(sequence: Sequence) -> Hashable:
    return sequence.job.tenant or sequence.job.adapter


def _expected_tokens(sequence: Sequence) -> int:
    return len(sequence.job.prompt) + min(sequence.job.max_new_tokens, _EXPECTED_ANSWER)
