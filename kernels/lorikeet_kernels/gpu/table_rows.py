"""Brings a step's rows of a DiskTable to the device, since a CUDA graph can't read a file."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.interface import DiskTable


class TableRows:
    """A buffer of fixed address for each table that a forward pass looks up, with a row for each token."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._device, self._capacity = device, capacity
        self._buffers: dict[DiskTable, Tensor] = {}
        self._tokens: Sequence[int] = ()
        self._sampled: Tensor | None = None

    def send(self, tokens: Sequence[int], sampled: Tensor | None) -> None:
        """Enqueue the copies for a step. A token `~row` stands for that row of `sampled`."""
        self._tokens, self._sampled = tokens, sampled
        for table in self._buffers:
            self._fill(table)

    def of(self, table: DiskTable) -> Tensor:
        """The table's buffer. The first call allocates and fills it, so it must come before a capture."""
        if table not in self._buffers:
            self._buffers[table] = torch.zeros(
                self._capacity, table.width, dtype=table.read([0]).dtype, device=self._device.torch_device
            )
            self._fill(table)
        return self._buffers[table]

    def _fill(self, table: DiskTable) -> None:
        """The known tokens' rows are read while the last step runs. Only the others have to wait for it."""
        device, tokens, buffer = self._device, self._tokens, self._buffers[table]
        fed = [row for row, token in enumerate(tokens) if token < 0]
        arrival = device.receive(self._sampled) if fed and self._sampled is not None else None
        device.send(table.read([max(token, 0) for token in tokens]), buffer[: len(tokens)])
        if arrival:
            rows, sampled = device.send(np.array(fed)), arrival().tolist()
            buffer.index_copy_(0, rows, device.send(table.read([sampled[~tokens[row]] for row in fed])))
