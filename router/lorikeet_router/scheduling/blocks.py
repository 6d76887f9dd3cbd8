"""The KV cache's blocks: who holds them, and which free ones still hold a prefix worth finding."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block's content. `parent` is the key of the block before, or the sequence's own root."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int) -> None:
        self._count = count
        self._touched = 0  # blocks from here on have never been used, and cost no memory yet
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, longest unused first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self._count - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest run of keys from the first on."""
        found = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            found.append(block)
        return found

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(block in self._holders for block in blocks)

    def count_freed(self, blocks: Sequence[int], released: Counter[int]) -> int:
        """How many blocks releasing these would free, on top of `released`, to which they are added."""
        released.update(blocks)
        return sum(self._holders[block] == released[block] for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self._count:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix loses its end before its beginning.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a held block that is full and computed, unless they can find its twin."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Let nobody else find the blocks of these keys."""
        for key in keys:
            if (block := self._block_of.pop(key, None)) is not None:
                del self._key_of[block]
                if block in self._idle:
                    del self._idle[block]
                    self._empty.append(block)
