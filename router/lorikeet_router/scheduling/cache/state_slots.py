"""The pool of recurrent state. One slot holds one sequence's state in all layers.

A running sequence has a slot of its own, which each step updates in place. State can't be cut back, so a step
also writes snapshots to other slots: at resume points and after the answer's last full block for the prefix
cache, and before each draft token in case that is rejected. A sequence resumes from a snapshot by reading its
slot, so nothing is ever copied. Snapshots are optional, and are left out when slots are short.
"""

from collections.abc import Mapping

from lorikeet_router.scheduling.cache.groups import CacheGroup
from lorikeet_router.scheduling.cache.resume_points import point_interval
from lorikeet_router.scheduling.plan import SchedulerLimits, Work
from lorikeet_router.scheduling.sequence import Sequence

_TO_ADMIT = 2  # a sequence's own slot, and the snapshot that it resumes from


def most_running(slot_count: int) -> int:
    """How many sequences may run at once. A quarter of the slots are left for snapshots."""
    return slot_count - slot_count // 4


class StateSlots(CacheGroup):
    growth = 0

    def __init__(self, limits: SchedulerLimits) -> None:
        super().__init__(limits, limits.slot_count)
        self._interval = point_interval(limits.block_count, limits.slot_count)

    def needed(self, cached: int) -> range:
        return range(max(0, cached - 1), cached)

    def wanted(self, sequence: Sequence, cached: int) -> int:
        return _TO_ADMIT if cached else 1

    def assign(self, sequence: Sequence, cached: int, entries: list[int]) -> None:
        sequence.slot = entries[-1]
        sequence.snapshots = {cached * self._size: entries[0]} if cached else {}

    def held(self, sequence: Sequence) -> list[int]:
        return [sequence.slot, *sequence.snapshots.values()]

    def plan(self, sequence: Sequence, work: Work, open_places: int) -> None:
        """Choose the slots that a Work reads and writes, and drop the drafts for which there are none."""
        start, spare = work.position, max(0, self.pool.free - min(open_places, _TO_ADMIT))
        work.slot, work.alone = sequence.snapshots.get(start, sequence.slot), start < sequence.alone_until
        if len(work.drafts) > (most := (spare + 1) // 2):  # prompts come later in the step, and need some too
            work.drafts = work.drafts[:most]
        end = start + work.count + len(work.drafts)
        positions = list(range(start + work.count, end))
        if sequence.cache_salt is not None and end // self._size > start // self._size:
            points = [each for each in self._points_in(sequence, start, end, work) if each not in positions]
            positions = sorted(positions + points[: spare - len(positions)])
        writes = [(position - start, self.pool.take()) for position in positions]
        sequence.snapshots |= {start + count: slot for count, slot in writes}
        # After a snapshot of the end, the next step reads that, so the sequence's own slot needs no copy.
        work.state_writes = writes if end in positions else [*writes, (end - start, sequence.slot)]

    def plan_guesses(self, works: Mapping[Sequence, Work]) -> None:
        """Give each Work of a draft step a spare slot to write. There must be that many."""
        slots = [self.pool.take() for _ in works]
        for (sequence, work), slot in zip(works.items(), slots, strict=True):
            work.slot, work.state_writes = sequence.snapshots.get(work.position, sequence.slot), [(1, slot)]
        self.pool.release(slots)  # nothing reads them after this step

    def publish(self, sequence: Sequence, hashes: Mapping[int, bytes]) -> None:
        for position, slot in sequence.snapshots.items():
            blocks, rest = divmod(position, self._size)
            if rest or (key := hashes.get(blocks - 1)) is None:
                continue
            is_new = self.pool.publish(slot, key)
            if not self._is_point(sequence, blocks):  # An answer keeps only its latest snapshot.
                self.pool.withdraw(sequence.answer_snapshot)
                sequence.answer_snapshot = [key] if is_new else []

    def advance(self, sequence: Sequence, count: int) -> None:
        # The snapshot at `count` is the next step's start. Later ones are in flight, or follow a wrong draft.
        for position in list(sequence.snapshots):
            if position < count or (position > count and not sequence.steps_in_flight):
                self.pool.release([sequence.snapshots.pop(position)])

    def _is_point(self, sequence: Sequence, blocks: int) -> bool:
        return blocks % self._interval == 0 or blocks in sequence.resume_points

    def _points_in(self, sequence: Sequence, start: int, end: int, work: Work) -> list[int]:
        """The positions after `start` and up to `end` that deserve a snapshot, the most useful first."""
        blocks = range(end // self._size, start // self._size, -1)
        points = [each for each in blocks if self._is_point(sequence, each)]
        points.sort(key=lambda each: each not in sequence.resume_points)
        # Any token may be the answer's last, after which the next turn of a chat resumes.
        if work.sample and end > len(sequence.job.prompt) and blocks[0] not in points:
            points.append(blocks[0])
        return [each * self._size for each in points]
