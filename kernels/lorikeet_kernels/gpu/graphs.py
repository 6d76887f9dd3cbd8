"""Runs a batch by replaying a CUDA graph if it only decodes and fits a bucket, and eagerly otherwise."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import BatchMetadata, GraphBucket, HostBatch
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.interface import Chunk

METADATA_LENGTH = 1 << 19  # mostly block ids: 8 million tokens of context in one step
RANK_PER_ROW = 4096  # on average; a replaced embedding or head has the model's width as its rank


class Graphs:
    """Two CUDA graphs for each batch size, with and without the LoRA kernels. All share their buffers."""

    def __init__(self, device: Device, run: Callable[[BatchMetadata], Tensor], sizes: Sequence[int]) -> None:
        self._device = device
        self._metadata = torch.zeros(METADATA_LENGTH, dtype=torch.int64, device=device.torch_device)
        self._result = _Result(max(sizes))
        self._replays: dict[GraphBucket, Callable[[], None]] = {}
        nothing = HostBatch([])
        for rows in sorted(set(sizes), reverse=True):  # the smaller ones fit in the memory of the larger
            for adapters in (True, False):
                bucket = GraphBucket(rows, adapters, rows * RANK_PER_ROW, METADATA_LENGTH)
                self._send(nothing, bucket)
                batch = nothing.views(self._metadata, bucket)
                self._replays[bucket] = device.capture(partial(self._result.fill, run, batch))

    def replay(self, host_batch: HostBatch) -> Tensor | None:
        """The logits from the smallest graph that fits the batch, or None if none does."""
        bucket = next((bucket for bucket in reversed(self._replays) if host_batch.fits(bucket)), None)
        if bucket is None:
            return None
        self._send(host_batch, bucket)
        self._replays[bucket]()
        return self._result.first(host_batch.outputs)

    def _send(self, host_batch: HostBatch, bucket: GraphBucket) -> None:
        flat = host_batch.flatten(bucket)
        self._device.send(flat, self._metadata[: len(flat)])


class _Result:
    """The buffer that every graph writes its logits to. It is allocated once a run has shown their width."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._buffer: Tensor | None = None

    def fill(self, run: Callable[[BatchMetadata], Tensor], batch: BatchMetadata) -> None:
        logits = run(batch)
        if self._buffer is None:
            self._buffer = logits.new_empty(self._rows, logits.shape[1], dtype=torch.float32)
        self._buffer[: len(logits)] = logits

    def first(self, count: int) -> Tensor:
        assert self._buffer is not None
        return self._buffer[:count]


class GpuForward:
    def __init__(
        self,
        device: Device,
        run: Callable[[BatchMetadata], Tensor],
        graph_sizes: Sequence[int],
        on_fallback: Callable[[], None],
    ) -> None:
        self._device = device
        self._run = run
        self._on_fallback = on_fallback
        with device.current():
            self._graphs = Graphs(device, run, graph_sizes) if graph_sizes else None

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        host_batch = HostBatch(chunks)
        with self._device.current():
            if self._graphs and host_batch.is_decode:
                if (logits := self._graphs.replay(host_batch)) is not None:
                    return logits
                self._on_fallback()
            return self._run(host_batch.views(self._device.send(host_batch.flatten()))).float()
