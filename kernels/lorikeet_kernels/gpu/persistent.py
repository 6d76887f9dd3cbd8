"""The persistent batch: tables that stay on the device between steps, and are updated by differences."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.interface import Chunk

_SPARE_BLOCKS = 64  # a block table that grows by more than this moves, and is sent again


@dataclass(slots=True)
class _Region:
    blocks: Sequence[int]  # kept so that no other table can get its `id`
    start: int
    capacity: int
    sent: int = 0


class BlockTables:
    """The sequences' block tables in one device tensor. A step sends only the blocks that are new.

    Each table gets the next free region. Regions aren't freed one by one: when the tensor is full, all are
    forgotten, and the sequences that still run are placed again. Stream order makes that safe.
    """

    def __init__(self, device: Device, length: int) -> None:
        self.tensor = torch.empty(length, dtype=torch.int64, device=device.torch_device)
        self._regions: dict[int, _Region] = {}
        self._used = 0

    @staticmethod
    def length_for(chunks: Sequence[Chunk]) -> int:
        return sum(
            len(table) + _SPARE_BLOCKS
            for chunk in chunks
            for table in (chunk.blocks, chunk.window_blocks)
            if table
        )

    def make_room(self, chunks: Sequence[Chunk]) -> bool:
        """Make sure that `place` has room for all chunks, or return False if the tensor is too short."""
        needed = self.length_for(chunks)
        if self._used + needed > len(self.tensor):
            self.clear()
        return needed <= len(self.tensor)

    def place(self, blocks: Sequence[int], indices: "array[int]", values: "array[int]") -> int:
        """Return where a table starts, and append the writes that bring the tensor up to date."""
        region = self._regions.get(id(blocks))
        if region is None or len(blocks) > region.capacity:
            region = self._regions[id(blocks)] = _Region(blocks, self._used, len(blocks) + _SPARE_BLOCKS)
            self._used += region.capacity
        if region.sent < len(blocks):
            indices.extend(range(region.start + region.sent, region.start + len(blocks)))
            values.extend(blocks[region.sent :])
            region.sent = len(blocks)
        return region.start

    def clear(self) -> None:
        self._regions.clear()
        self._used = 0


class SyncedTable:
    """A device table with a row for each row of the batch, such as their sampling parameters."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies: tuple[NDArray[Any], Tensor] | None = None  # on the host, and on the device

    def update(self, rows: NDArray[Any]) -> Tensor:
        """Return [rows, fields] on the device. Only the span of rows that have changed is sent."""
        if self._copies is None or len(self._copies[0]) < len(rows):
            self._copies = rows.copy(), self._device.send(rows)
        known, tensor = self._copies
        if len(changed := np.flatnonzero((known[: len(rows)] != rows).any(axis=1))):
            span = slice(changed[0], changed[-1] + 1)
            self._device.send(rows[span], tensor[span])
            known[span] = rows[span]
        return tensor[: len(rows)]
