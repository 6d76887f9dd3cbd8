"""The cache manager: allocates from all of a model's cache groups together, and finds prefix cache hits.

Every model has the main group of KV blocks. Some also have a group for their layers with a sliding window, or
slots of recurrent state. A sequence runs only while it holds its part of each.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from lorikeet_router.scheduling.cache.groups import CacheGroup, MainGroup, WindowGroup
from lorikeet_router.scheduling.cache.resume_points import prompt_point, resume_points
from lorikeet_router.scheduling.cache.state_slots import StateSlots
from lorikeet_router.scheduling.plan import SchedulerLimits
from lorikeet_router.scheduling.sequence import Sequence


class _Hit(NamedTuple):
    cached: int  # the blocks after which every group can resume
    matched: int  # those that the main group has
    entries: list[list[int]]  # each group's for the `cached` blocks


class CacheManager:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.main = MainGroup(limits)
        self.window = WindowGroup(limits) if limits.window_block_count else None
        self.state = StateSlots(limits) if limits.slot_count else None
        self._others: list[CacheGroup] = [each for each in (self.window, self.state) if each]
        self.groups = [self.main, *self._others]
        self._size, self._span, self._rotary = limits.block_size, limits.attention_span, limits.rotary

    def prompt_blocks(self, sequence: Sequence) -> int:
        """How many blocks of its prompt the cache can supply. The last token is always computed."""
        if self.state:
            return prompt_point(sequence, self._size)
        return (len(sequence.job.prompt) - 1) // self._size

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Allocate for a waiting sequence, if that leaves room for the next token of `spare` others."""
        hit = self._find(sequence)
        if max(self._shortage(sequence, hit, spare)) > 0:
            return False
        sequence.sent_tokens, sequence.published_blocks = hit.cached * self._size, hit.cached
        sequence.capacity = self.main.wanted(sequence, hit.cached) * self._size
        for group, found in zip(self.groups, hit.entries, strict=True):
            group.pool.share(found)
            taken = [group.pool.take() for _ in range(group.wanted(sequence, hit.cached) - len(found))]
            group.assign(sequence, hit.cached, found + taken)
        if self._others:
            sequence.resume_points = resume_points(sequence, hit.cached, hit.matched, self._size)
        return True

    def grow(self, sequence: Sequence, spare: int = 0) -> bool:
        """Make room for one more block of a sequence's tokens, if that leaves `spare` blocks free."""
        tables = [(self.main.pool, sequence.blocks)]
        if self.window:
            tables.append((self.window.pool, sequence.window_blocks))
        short = [(pool, table) for pool, table in tables if len(table) * self._size == sequence.capacity]
        if any(pool.free <= spare for pool, _ in short):
            return False
        for pool, table in short:
            table.append(pool.take())
        sequence.capacity += self._size
        return True

    def computed(self, sequence: Sequence, count: int) -> bool:
        """Record that `count` tokens are computed, and return whether that added to the prefix cache."""
        first, end = sequence.published_blocks, count // self._size
        if has_added := end > first and sequence.cache_salt is not None:
            hashes = dict(enumerate(sequence.block_hashes(first, end, self._size), first))
            for group in self.groups:
                group.publish(sequence, hashes)
            sequence.published_blocks = end
        if self._others or count >= self._span:
            for group in self.groups:
                group.advance(sequence, count)
        return has_added

    def release(self, sequence: Sequence) -> None:
        # Steps in flight may still write to these, but they run before any step that reuses them.
        for group in self.groups:
            group.pool.release(group.held(sequence))
        # If a template drops past thoughts, the next turn resumes at the prompt's end, however long ago.
        for group in self._others:
            needed = group.needed(prompt_point(sequence, self._size))
            group.pool.refresh(sequence.known_hashes[needed.start : needed.stop])
        sequence.drop_blocks()

    def withdraw(self, sequence: Sequence) -> None:
        """Remove a sequence's prefixes from the prefix cache."""
        for group in self.groups:
            group.pool.withdraw(sequence.known_hashes)

    def withdraw_all(self) -> None:
        for group in self.groups:
            group.pool.withdraw_all()

    def fits(self, sequence: Sequence, spare: int) -> bool:
        """Whether `admit` would succeed."""
        return max(self._shortage(sequence, self._find(sequence), spare)) <= 0

    def fits_uncached(self, sequence: Sequence, spare: int) -> bool:
        """Like `fits`, but quick, since it assumes that nothing comes from the prefix cache."""
        return all(each.wanted(sequence, 0) + spare * each.growth <= each.pool.free for each in self.groups)

    def fits_beside(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Whether the sequence would surely fit if only these others were running."""
        cached = self._find(sequence).cached if self._others else 0
        return all(
            sum(map(group.count_held, others)) + len(others) * group.growth + group.wanted(sequence, cached)
            <= group.pool.count
            for group in self.groups
        )

    def victims_for(self, sequence: Sequence, candidates: Iterable[Sequence], spare: int) -> list[Sequence]:
        """The first candidates whose release lets the sequence in: at least one, or none if all don't."""
        short = self._shortage(sequence, self._find(sequence), spare)
        victims, released = [], [Counter[int]() for _ in self.groups]
        for victim in candidates:
            victims.append(victim)
            for index, group in enumerate(self.groups):
                short[index] -= group.pool.count_freed(group.held(victim), released[index]) + group.growth
            if max(short) <= 0:
                return victims
        return []

    def shares(self, sequences: list[Sequence]) -> list[float]:
        """The share of the KV blocks that the first 0, 1, 2... sequences hold, in the fuller group."""
        shares = [
            [held / group.pool.count for held in accumulate(map(group.count_held, sequences), initial=0)]
            for group in (self.main, self.window)
            if group
        ]
        return [max(each) for each in zip(*shares, strict=True)]

    def _find(self, sequence: Sequence) -> _Hit:
        sequence.set_rotary_length(self._rotary.rotary_length(len(sequence.job.prompt), sequence.length))
        most = sequence.cacheable_tokens // self._size
        blocks = self.main.pool.find(sequence.block_hashes(0, most, self._size))
        cached, hashes = len(blocks), sequence.known_hashes
        while True:
            found = [group.pool.find(hashes[at] for at in group.needed(cached)) for group in self._others]
            # A gap at one block rules out every later point up to `cached`, since each would need that block.
            gaps = [
                group.needed(cached)[len(entries)]
                for group, entries in zip(self._others, found, strict=True)
                if len(entries) < len(group.needed(cached))
            ]
            if not gaps:
                return _Hit(cached, len(blocks), [blocks[:cached], *found])
            cached = min(gaps)

    def _shortage(self, sequence: Sequence, hit: _Hit, spare: int) -> list[int]:
        """For each group, how many free entries are missing to admit the sequence."""
        return [
            group.wanted(sequence, hit.cached)
            - group.pool.count_held(found)
            + spare * group.growth
            - group.pool.free
            for group, found in zip(self.groups, hit.entries, strict=True)
        ]
