"""Divides the caches' memory between KV blocks, the blocks of layers with a window, and recurrent state."""

from bisect import bisect_right
from typing import NamedTuple

from lorikeet_kernels.interface import slot_bytes
from lorikeet_proto.shard_pb2 import Settings
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.startup.hardware import Hardware

_FEWEST_SLOTS = 4
_SLOTS_PER_SEQUENCE = 3  # its own, and snapshots at the ends of its prompt and of its answer


class Pools(NamedTuple):
    blocks: int
    window_blocks: int  # 0 unless only some layers have a window
    slots: int  # 0 without recurrent state


class CacheCosts:
    """A model's bytes for each kind of entry, and the pools that follow from the settings."""

    def __init__(self, settings: Settings, hardware: Hardware, partition: Partition) -> None:
        backend, windows = hardware.backend, partition.spec.windowed_layers
        groups = [(backend.block_bytes(shape), layers[0]) for shape, layers in partition.cache_groups()]
        self.block_bytes = sum(size for size, layer in groups if layer not in windows)
        self.window_bytes = sum(size for size, layer in groups if layer in windows)
        self.slot_bytes = slot_bytes(partition.state_shapes().values())
        self._settings, self._share, size = settings, hardware.cache_share, backend.block_size
        self._most_blocks = 2**31 // size - 1
        self._longest = -(-(settings.total_tokens or partition.spec.context_length) // size)
        # A decoding sequence holds its window's blocks, and a prompt also those of two chunks.
        self._window = -(-max(windows.values(), default=0) // size) + 2
        self._chunks = 2 * min(hardware.step_tokens[1], settings.prefill_tokens or 2**31) // size

    def size(self, pools: Pools) -> int:
        blocks, window_blocks, slots = pools
        return blocks * self.block_bytes + window_blocks * self.window_bytes + slots * self.slot_bytes

    def least(self, blocks: int) -> Pools:
        """The smallest pools with which one request can fill that many blocks."""
        window_blocks = self._settings.window_block_count or min(blocks, self._window + self._chunks)
        slots = self._settings.slot_count or _FEWEST_SLOTS
        return Pools(blocks, window_blocks if self.window_bytes else 0, slots if self.slot_bytes else 0)

    def for_blocks(self, blocks: int, memory: int) -> Pools:
        """Pools for a KV cache of a given length. The others take what they can use, if `memory` allows."""
        least = self.least(blocks)
        pools = least._replace(window_blocks=self._settings.window_block_count or self._window_blocks(blocks))
        if self.size(pools) > memory:
            more = int(self._share * (memory - self.size(least))) // self.window_bytes
            pools = least._replace(window_blocks=least.window_blocks + more)
        for_slots = int(self._share * (memory - self.size(pools))) + pools.slots * self.slot_bytes
        return pools._replace(slots=self._settings.slot_count or self._slots(blocks, for_slots))

    def for_bytes(self, memory: int) -> Pools:
        """The largest pools in `memory`. Recurrent state takes at most half."""
        for_slots = memory // 2
        if self._settings.total_tokens:
            for_slots = min(for_slots, memory - self.size(self.least(self._longest)._replace(slots=0)))

        def pools_for(blocks: int) -> Pools:
            return Pools(blocks, self._window_blocks(blocks), self._slots(blocks, for_slots))

        fitting = bisect_right(range(1, self._most_blocks + 1), memory, key=lambda n: self.size(pools_for(n)))
        return self._lengthened(pools_for(max(1, fitting)))

    def _window_blocks(self, blocks: int) -> int:
        """Enough for any batch that fits the main pool, and a quarter of its length for the prefix cache."""
        wanted = max(self._settings.batch_size * self._window + 2 * self._chunks, blocks // 4)
        return min(blocks, wanted) if self.window_bytes else 0

    def _slots(self, blocks: int, memory: int) -> int:
        """Enough for a full batch, and for regular snapshots that take no more memory than their blocks."""
        if not self.slot_bytes:
            return 0
        regular = min(blocks // 2, blocks * self.block_bytes // self.slot_bytes)
        wanted = _SLOTS_PER_SEQUENCE * min(self._settings.batch_size, blocks) + regular
        return max(_FEWEST_SLOTS, min(wanted, memory // self.slot_bytes))

    def _lengthened(self, pools: Pools) -> Pools:
        """Move memory from the window's pool to the main one, until that holds the longest request.

        Fewer short requests then fit, so only a quarter moves unless --max-total-tokens asks for the length.
        """
        if not self.window_bytes or pools.blocks >= self._longest:
            return pools
        kept = 0 if self._settings.total_tokens else pools.window_blocks * 3 // 4
        movable = pools.window_blocks - max(kept, self.least(self._longest).window_blocks)
        wanted = -(-(self._longest - pools.blocks) * self.block_bytes // self.window_bytes)
        moved = max(0, min(movable, wanted))
        return pools._replace(
            blocks=pools.blocks + moved * self.window_bytes // self.block_bytes,
            window_blocks=pools.window_blocks - moved,
        )
