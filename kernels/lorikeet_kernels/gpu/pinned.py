"""The two users of pinned host memory. Both get theirs at the start, since pinning stalls the driver."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

Wait = Callable[[], None]  # waits for an event

RING_BYTES = 32 << 20
SLOT_BYTES = 512 << 10  # the metadata of all but the largest steps takes one
PAGE_BYTES = 4 << 20


class StagingRing:
    """Buffers, used in turn, through which a step's data is copied without waiting. Not thread-safe."""

    def __init__(self, memory: Tensor, record_event: Callable[[], Wait]) -> None:
        self._slots = torch.split(memory, SLOT_BYTES)
        self._record_event = record_event
        self._turns = itertools.cycle(range(len(self._slots)))
        self._last_uses: dict[int, Callable[[], object]] = {}  # each returns once its slot is free

    def send(self, source: Tensor, target: Tensor) -> None:
        """Enqueue a copy of host bytes to the device. The source may be changed at once."""
        for turn, slot, span in self._slots_for(len(source)):
            target[span].copy_(slot.copy_(source[span]), non_blocking=True)
            self._last_uses[turn] = self._record_event()

    def receive(self, source: Tensor) -> Callable[[], Tensor]:
        """Enqueue a copy of device bytes to the host. The result waits for them, in any thread."""
        target, arrivals = torch.empty(len(source), dtype=torch.uint8), []
        for turn, slot, span in self._slots_for(len(source)):
            slot.copy_(source[span], non_blocking=True)
            self._last_uses[turn] = arrival = _Arrival(self._record_event(), slot, target[span])
            arrivals.append(arrival)

        def read() -> Tensor:
            for arrival in arrivals:
                arrival()
            return target

        return read

    def _slots_for(self, size: int) -> Iterator[tuple[int, Tensor, slice]]:
        for start in range(0, size, SLOT_BYTES):
            turn = next(self._turns)
            if last_use := self._last_uses.pop(turn, None):
                last_use()
            yield turn, self._slots[turn][: size - start], slice(start, start + SLOT_BYTES)


class _Arrival:
    """Empties a slot once: when its bytes are read, or when the ring needs it again, whichever is first."""

    def __init__(self, wait: Wait, slot: Tensor, target: Tensor) -> None:
        self._wait, self._slot, self._target = wait, slot, target
        self._lock = threading.Lock()
        self._done = False

    def __call__(self) -> None:
        with self._lock:
            if not self._done:
                self._wait()
                self._target.copy_(self._slot)
                self._done = True


class Arena:
    """Pages for the adapters in the host tier. An adapter's pages needn't be adjacent, so none is wasted."""

    def __init__(self, memory: Tensor) -> None:
        # A deque needs no lock, which a finalizer could not safely take.
        self._free = deque(page for page in torch.split(memory, PAGE_BYTES) if len(page) == PAGE_BYTES)

    def store(self, data: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Move the first bytes to free pages. Returns those, and the rest, which stays in ordinary memory.

        A page is free again once nothing refers to it.
        """
        pages = []
        with suppress(IndexError):  # no page is left
            for start in range(0, len(data) - PAGE_BYTES + 1, PAGE_BYTES):
                page = self._free.pop()
                pages.append(lease := page.view(-1))
                weakref.finalize(lease, self._free.append, page)
                lease.copy_(data[start : start + PAGE_BYTES])
        return tuple(pages), data[len(pages) * PAGE_BYTES :].clone() if pages else data
