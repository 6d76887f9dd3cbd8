"""Runs a batch by replaying the smallest CUDA graph that it fits, or eagerly if it fits none."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import BatchMetadata, GraphBucket, HostBatch
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.persistent import BlockTables
from lorikeet_kernels.gpu.table_rows import TableRows
from lorikeet_kernels.interface import Chunk

Run = Callable[[BatchMetadata, TableRows], Tensor]

_SMALLEST_MIXED = 32  # rows; up to here and well beyond, a step only waits for the weights


def graph_buckets(batch_sizes: Sequence[int], step_tokens: int) -> list[GraphBucket]:
    """The buckets to capture, smallest first, each without and with the LoRA kernels.

    Decode steps have one for each batch size. Mixed steps have one for every 32 rows, and from 512 rows on
    eight for each doubling, so that padding adds at most an eighth to a compute-bound step.
    """
    shapes = [(size, size, True) for size in sorted(set(batch_sizes))]
    sequences, rows = max(batch_sizes, default=0), 0
    while sequences and step_tokens and rows < step_tokens + sequences:
        rows += max(_SMALLEST_MIXED, 1 << rows.bit_length() >> 4)
        shapes.append((rows, min(rows, sequences), False))
    return [
        GraphBucket(rows, sequences, adapters, decode)
        for rows, sequences, decode in shapes
        for adapters in (False, True)
    ]


class Graphs:
    """One CUDA graph for each bucket. All read the same metadata buffer, and write the same logits."""

    def __init__(self, device: Device, run: Run, buckets: Sequence[GraphBucket], tables: BlockTables) -> None:
        self._device = device
        self._buckets = buckets
        nothing = HostBatch([], tables)
        # After the fixed tables come two numbers for each new block, and two for each token that is fed back.
        length = max(nothing.length(each) + 2 * each.rows for each in buckets) + 2 * len(tables.tensor) + 4
        self._metadata = torch.empty(length, dtype=torch.int64, device=device.torch_device)
        self._logits = _Logits(max(bucket.sequences for bucket in buckets))
        self._table_rows = TableRows(device, max(bucket.rows for bucket in buckets))
        self._replays: dict[GraphBucket, Callable[[], None]] = {}
        for bucket in reversed(buckets):  # the smaller ones fit in the memory of the larger
            nothing.send(device, self._metadata, bucket)
            batch = nothing.views(self._metadata, bucket)
            self._replays[bucket] = device.capture(partial(self._logits.fill, run, batch, self._table_rows))

    def replay(self, batch: HostBatch, sampled: Tensor | None) -> Tensor | None:
        """The logits from the smallest graph that fits the batch, or None if none does."""
        bucket = next(filter(batch.fits, self._buckets), None)
        if bucket is None:
            return None
        batch.send(self._device, self._metadata, bucket, sampled)
        self._table_rows.send(batch.tokens, sampled)
        self._replays[bucket]()
        return self._logits.first(batch.outputs)


class _Logits:
    """The buffer that every graph writes its logits to. The run before the first capture allocates it."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._buffer: Tensor | None = None

    def fill(self, run: Run, batch: BatchMetadata, table_rows: TableRows) -> None:
        logits = run(batch, table_rows)
        if self._buffer is None:
            self._buffer = logits.new_empty(self._rows, logits.shape[1], dtype=torch.float32)
        self._buffer[: len(logits)] = logits

    def first(self, count: int) -> Tensor:
        assert self._buffer is not None
        return self._buffer[:count]


class GpuForward:
    """A compiled forward pass. Calling it enqueues a step, and waits for the device only in TableRows."""

    def __init__(
        self,
        device: Device,
        run: Run,
        tables: BlockTables,
        buckets: Sequence[GraphBucket],
        prefers_eager: Callable[[HostBatch], bool],
        on_fallback: Callable[[], None],
    ) -> None:
        self._device = device
        self._run = run
        self._tables = tables
        self._prefers_eager = prefers_eager
        self._on_fallback = on_fallback
        with device.current():
            self._graphs = Graphs(device, run, buckets, tables) if buckets else None

    def __call__(self, chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
        with self._device.current():
            try:
                return self._enqueue(chunks, sampled)
            except Exception:
                self._tables.clear()  # the blocks that count as sent may not have been
                raise

    def _enqueue(self, chunks: Sequence[Chunk], sampled: Tensor | None) -> Tensor:
        fits = self._tables.make_room(chunks)
        tables = self._tables if fits else BlockTables(self._device, BlockTables.length_for(chunks))
        batch = HostBatch(chunks, tables)
        if self._graphs and not self._prefers_eager(batch):
            if fits and (logits := self._graphs.replay(batch, sampled)) is not None:
                return logits
            self._on_fallback()
        flat = torch.empty(batch.length(), dtype=torch.int64, device=self._device.torch_device)
        batch.send(self._device, flat, None, sampled)
        table_rows = TableRows(self._device, batch.rows)
        table_rows.send(batch.tokens, sampled)
        return self._run(batch.views(flat), table_rows).float()
