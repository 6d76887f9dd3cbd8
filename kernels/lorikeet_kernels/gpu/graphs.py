"""Runs a step: by replaying a CUDA graph if it only decodes and fits one, and launch by launch otherwise."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import Plan, Room, Tables
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.interface import Chunk

TABLE_LENGTH = 1 << 19  # mostly block ids: 8 million tokens of context in one step
RANK_PER_ROW = 4096  # on average; a replaced embedding or head has the model's width as its rank


class Graphs:
    """Two graphs for each row count: with adapters, and without their launches. All share their buffers."""

    def __init__(self, device: Device, run: Callable[[Tables], Tensor], sizes: Sequence[int]) -> None:
        self._device = device
        self._tables = torch.zeros(TABLE_LENGTH, dtype=torch.int64, device=device.place)
        self._result = _Result(max(sizes))
        self._replays: dict[Room, Callable[[], None]] = {}
        nothing = Plan([])
        for rows in sorted(set(sizes), reverse=True):  # the smaller ones fit in the memory of the larger
            for adapters in (True, False):
                room = Room(rows, adapters, rows * RANK_PER_ROW, TABLE_LENGTH)
                self._send(nothing, room)
                tables = nothing.views(self._tables, room)
                self._replays[room] = device.capture(partial(self._result.fill, run, tables))

    def replay(self, plan: Plan) -> Tensor | None:
        """None if the step has outgrown them all."""
        room = next((room for room in reversed(self._replays) if plan.fits(room)), None)
        if room is None:
            return None
        self._send(plan, room)
        self._replays[room]()
        return self._result.first(plan.outputs)

    def _send(self, plan: Plan, room: Room) -> None:
        flat = plan.flatten(room)
        self._device.send(flat, self._tables[: len(flat)])


class _Result:
    """One buffer for every graph's logits, made by the first run, which shows their width."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._buffer: Tensor | None = None

    def fill(self, run: Callable[[Tables], Tensor], tables: Tables) -> None:
        logits = run(tables)
        if self._buffer is None:
            self._buffer = logits.new_empty(self._rows, logits.shape[1], dtype=torch.float32)
        self._buffer[: len(logits)] = logits

    def first(self, count: int) -> Tensor:
        assert self._buffer is not None
        return self._buffer[:count]


class GpuStep:
    def __init__(
        self,
        device: Device,
        run: Callable[[Tables], Tensor],
        graph_sizes: Sequence[int],
        on_outgrown: Callable[[], None],
    ) -> None:
        self._device = device
        self._run = run
        self._on_outgrown = on_outgrown
        with device.current():
            self._graphs = Graphs(device, run, graph_sizes) if graph_sizes else None

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        plan = Plan(chunks)
        with self._device.current():
            if self._graphs and plan.is_decode:
                if (logits := self._graphs.replay(plan)) is not None:
                    return logits
                self._on_outgrown()
            return self._run(plan.views(self._device.send(plan.flatten()))).float()
