"""KV cache groups: layers that keep their keys equally long share a pool and a sequence's block table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from lorikeet_router.scheduling.cache.blocks import BlockPool
from lorikeet_router.scheduling.cache.resume_points import point_interval
from lorikeet_router.scheduling.plan import SchedulerLimits
from lorikeet_router.scheduling.sequence import Sequence


class CacheGroup(ABC):
    """A pool, and the rules by which sequences hold its entries. `cached` is always a count of blocks."""

    growth = 1  # the entries that a running sequence may need for its next token

    def __init__(self, limits: SchedulerLimits, count: int) -> None:
        self.pool = BlockPool(count)
        self._size = limits.block_size

    @abstractmethod
    def needed(self, cached: int) -> range:
        """The blocks whose hashes must be in this pool for a sequence to resume after `cached`."""

    @abstractmethod
    def wanted(self, sequence: Sequence, cached: int) -> int:
        """How many entries a sequence holds once it is admitted, those from the cache included."""

    @abstractmethod
    def assign(self, sequence: Sequence, cached: int, entries: list[int]) -> None:
        """Give a sequence its `wanted` entries, which start with the `needed` ones."""

    @abstractmethod
    def held(self, sequence: Sequence) -> list[int]: ...

    def count_held(self, sequence: Sequence) -> int:
        return len(self.held(sequence))

    @abstractmethod
    def publish(self, sequence: Sequence, hashes: Mapping[int, bytes]) -> None:
        """Add to the prefix cache. `hashes` has the blocks that were just completed, by index."""

    @abstractmethod
    def advance(self, sequence: Sequence, count: int) -> None:
        """Release what the sequence no longer needs now that `count` tokens are computed."""

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._size)


class MainGroup(CacheGroup):
    """The layers that see the most keys. A sequence takes blocks for all its tokens when it is admitted."""

    def __init__(self, limits: SchedulerLimits) -> None:
        super().__init__(limits, limits.block_count)
        self._span = limits.attention_span

    def needed(self, cached: int) -> range:
        return range(cached)

    def wanted(self, sequence: Sequence, cached: int) -> int:
        return self._blocks_for(sequence)

    def assign(self, sequence: Sequence, cached: int, entries: list[int]) -> None:
        sequence.blocks = entries

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.blocks[sequence.freed_blocks :]

    def count_held(self, sequence: Sequence) -> int:
        return len(sequence.blocks) - sequence.freed_blocks

    def publish(self, sequence: Sequence, hashes: Mapping[int, bytes]) -> None:
        for index, key in hashes.items():
            self.pool.publish(sequence.blocks[index], key)

    def advance(self, sequence: Sequence, count: int) -> None:
        if (behind := (count + 1 - self._span) // self._size) > sequence.freed_blocks:
            self.pool.release(sequence.blocks[sequence.freed_blocks : behind])
            sequence.freed_blocks = behind


class WindowGroup(CacheGroup):
    """The layers with a sliding window, in a model whose other layers have none.

    A prompt holds only its window and the blocks for its next two chunks, and takes new blocks as it frees
    old ones. So the pool can be much shorter than a prompt.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        super().__init__(limits, limits.window_block_count)
        self._window = limits.window
        self._reach = -(-(limits.window - 1) // self._size)  # the earlier blocks that a token may see
        ahead = min(2 * limits.step_tokens // self._size, (self.pool.count - self._reach - 1) // 4)
        self._most_held = self._reach + 1 + ahead
        self._interval = point_interval(limits.block_count, self.pool.count // (self._reach + 1))

    def needed(self, cached: int) -> range:
        return range(max(0, cached - self._reach), cached)

    def wanted(self, sequence: Sequence, cached: int) -> int:
        return min(self._blocks_for(sequence) - self.needed(cached).start, self._most_held)

    def assign(self, sequence: Sequence, cached: int, entries: list[int]) -> None:
        sequence.freed_window_blocks = self.needed(cached).start
        sequence.window_blocks = [0] * sequence.freed_window_blocks + entries  # the zeros are never read
        sequence.capacity = len(sequence.window_blocks) * self._size

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.window_blocks[sequence.freed_window_blocks :]

    def count_held(self, sequence: Sequence) -> int:
        return len(sequence.window_blocks) - sequence.freed_window_blocks

    def publish(self, sequence: Sequence, hashes: Mapping[int, bytes]) -> None:
        for index, key in hashes.items():
            self.pool.publish(sequence.window_blocks[index], key)

    def advance(self, sequence: Sequence, count: int) -> None:
        table, behind = sequence.window_blocks, (count + 1 - self._window) // self._size
        for index in range(sequence.freed_window_blocks, behind):
            # Otherwise one long prompt would push every other sequence's blocks out of the cache.
            self.pool.release([table[index]], evict_first=not self._precedes_point(sequence, index))
            sequence.freed_window_blocks = behind
        if len(table) < len(sequence.blocks):
            end = min(len(sequence.blocks), sequence.freed_window_blocks + self._most_held)
            table += [self.pool.take() for _ in range(min(end - len(table), self.pool.free))]
            sequence.capacity = len(table) * self._size

    def _precedes_point(self, sequence: Sequence, index: int) -> bool:
        """Whether a block is needed to resume at a resume point, or one block after it."""
        return (-1 - index) % self._interval < self._reach or any(
            0 <= point - index <= self._reach for point in sequence.resume_points
        )
