"""The allocator of KV blocks or slots of state, with reference counts and a prefix cache in LRU order."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a full block. `parent` is the hash of the block before it, or the sequence's root hash."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._touched = 0  # blocks from here on have never been used, and cost no memory yet
        self._ref_counts: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and free, least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._ref_counts)

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks for the longest prefix of `hashes`."""
        found = []
        for content_hash in hashes:
            if (block := self._block_by_hash.get(content_hash)) is None:
                break
            found.append(block)
        return found

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(block in self._ref_counts for block in blocks)

    def count_freed(self, blocks: Sequence[int], released: Counter[int]) -> int:
        """How many blocks releasing these would free, on top of `released`, to which they are added."""
        released.update(blocks)
        return sum(self._ref_counts[block] == released[block] for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self.count:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # In reverse, so that the end of a cached prefix is evicted before its beginning.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._empty.append(block)

    def publish(self, block: int, content_hash: bytes) -> bool:
        """Add a full, computed block to the prefix cache, and return whether the hash is new there.

        It replaces an idle block with that hash, which could be evicted while the blocks after it are in use.
        """
        old = self._block_by_hash.get(content_hash)
        if old in self._idle:
            self.withdraw([content_hash])
        if content_hash not in self._block_by_hash:
            self._block_by_hash[content_hash] = block
            self._hash_by_block[block] = content_hash
        return old is None

    def refresh(self, hashes: Iterable[bytes]) -> None:
        """Count the cached blocks with these hashes as just used."""
        for block in map(self._block_by_hash.get, hashes):
            if block is not None and block in self._idle:
                self._idle.move_to_end(block)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._block_by_hash))

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        """Remove the blocks with these hashes from the prefix cache."""
        for content_hash in hashes:
            if (block := self._block_by_hash.pop(content_hash, None)) is not None:
                del self._hash_by_block[block]
                if block in self._idle:
                    del self._idle[block]
                    self._empty.append(block)
