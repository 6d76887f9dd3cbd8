"""Feeds the scheduler its events and the time, and sends what it plans to the shard."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.engine.masks import fetch_mask, patience
from lorikeet_router.engine.messages import limits_of
from lorikeet_router.engine.shard import Shards
from lorikeet_router.engine.stream import Stream, Waker
from lorikeet_router.errors import AdapterError, GenerationError, RequestError
from lorikeet_router.jobs import (
    AdapterRef,
    AdapterTraits,
    Blend,
    Job,
    ModelInfo,
    Observer,
    Occupancy,
    Placement,
    Pooling,
)
from lorikeet_router.scheduling.plan import Load, Outcome, Unload, WantedMask
from lorikeet_router.scheduling.scheduler import Scheduler
from lorikeet_router.sizes import format_size

_STOPPING = "the server is stopping; send the request again"


class Engine:
    def __init__(
        self, shards: Shards, info: InfoResponse, batch_size: int, prefix_caching: bool = True
    ) -> None:
        self.info = ModelInfo(
            model_type=info.model_type,
            dtype=info.dtype,
            quantize=info.quantize,
            device=info.device,
            kernels=info.kernels,
            vocab_size=info.vocab_size,
            end_ids=frozenset(info.end_ids),
            context_length=info.context_length,
            block_size=info.block_size,
            block_count=info.block_count,
            adapter_memory=info.adapter_memory,
        )
        self.healthy = True
        self.observer = Observer()
        self._shards = shards
        self._scheduler = Scheduler(replace(limits_of(info, batch_size), prefix_caching=prefix_caching))
        self._ids = itertools.count()
        self._streams: dict[int, Stream] = {}
        self._waker = Waker()
        self._changed = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._last_unload: asyncio.Task[None] | None = None
        self._mask_tasks: dict[int, asyncio.Task[None]] = {}
        self._last_sent_at = self._step_seconds = 0.0

    @property
    def outgrown_steps(self) -> int:
        return self._shards.outgrown_steps

    def occupancy(self) -> Occupancy:
        return self._scheduler.occupancy()

    async def run(self) -> None:
        """Serve until cancelled, or raise GenerationError if the shard goes away. Open jobs then fail."""
        try:
            async with self._tasks:
                self._tasks.create_task(self._plan_on_changes())
                async for outcomes in self._shards.answers():
                    self._step_seconds = time.monotonic() - self._last_sent_at
                    events = self._scheduler.complete(outcomes)
                    self._plan()
                    self._deliver(events)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self.healthy = False
            self._deliver([(number, GenerationError(_STOPPING)) for number in self._streams])

    async def check_adapter(self, folder: Path, blend: Blend | None = None) -> AdapterTraits:
        traits = await self._shards.check_adapter(folder, blend)
        if (size := traits.size_bytes) > self.info.adapter_memory:
            raise AdapterError(
                f"it takes {format_size(size)}, and the pool for adapters has "
                f"{format_size(self.info.adapter_memory)}; start the server with a larger --adapter-memory"
            )
        return traits

    async def locate_adapters(self, refs: Sequence[AdapterRef]) -> list[Placement]:
        on_host = await self._shards.host_tier()

        def locate(ref: AdapterRef) -> Placement:
            if (users := self._scheduler.count_users(ref)) is not None:
                return Placement("device", users)
            return Placement("host" if (ref.folder, ref.version) in on_host else "disk", 0)

        return list(map(locate, refs))

    def unload_adapter(self, ref: AdapterRef) -> None:
        if self.healthy:
            self._scheduler.retire_adapter(ref)
            self._tasks.create_task(self._shards.drop_from_host_tier(ref))
            self._changed.set()

    def submit(self, job: Job) -> Stream:
        if job.max_new_tokens < 1:
            raise ValueError("a job must generate at least one token")
        return self._add(job, None)

    async def pool(self, job: Job, pooling: Pooling) -> list[float]:
        with closing(self._add(job, pooling)) as stream:
            await anext(stream, None)
            return stream.pooled

    def _add(self, job: Job, pooling: Pooling | None) -> Stream:
        if not self.healthy:
            raise GenerationError(_STOPPING)
        number = next(self._ids)
        self._streams[number] = Stream(self._waker, partial(self._cancel, number))
        self._scheduler.add(number, job, time.monotonic(), pooling)
        self._changed.set()
        return self._streams[number]

    def _cancel(self, number: int) -> None:
        self._forget(number)
        self._scheduler.cancel(number)
        self._changed.set()

    def _forget(self, number: int) -> None:
        del self._streams[number]
        if task := self._mask_tasks.pop(number, None):
            task.cancel()

    async def _plan_on_changes(self) -> None:
        """Jobs that arrive in one turn of the event loop share a step."""
        while await self._changed.wait():
            self._changed.clear()
            self._plan()

    def _plan(self) -> None:
        for move in self._scheduler.plan_adapters(time.monotonic()):
            if isinstance(move, Unload):
                self._last_unload = self._tasks.create_task(self._unload(move, self._last_unload))
            else:
                self._tasks.create_task(self._load(move, self._last_unload))
        for wanted in self._scheduler.plan_masks():
            self._mask_tasks[wanted.sequence] = self._tasks.create_task(self._mask(wanted))
        while step := self._scheduler.plan_step():
            self._last_sent_at = time.monotonic()
            self._shards.send(step)
            for start in step.starts:
                self._streams[start.sequence].started(start.cached_tokens)

    async def _unload(self, unload: Unload, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await after
        await self._shards.unload_adapter(unload)

    async def _load(self, load: Load, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await after
        try:
            self._scheduler.adapter_loaded(load.ref, await self._shards.load_adapter(load))
        except RequestError as error:
            self._deliver(self._scheduler.adapter_failed(load.ref, error))
        self._changed.set()

    async def _mask(self, wanted: WantedMask) -> None:
        number = wanted.sequence

        def go_on_without() -> None:
            self._scheduler.mask_overdue(number)
            self._changed.set()

        mask, in_time = await fetch_mask(wanted, patience(self._step_seconds), go_on_without)
        if self._mask_tasks.pop(number, None) is None:  # the job has ended meanwhile
            return
        if isinstance(mask, RequestError):
            self._scheduler.cancel(number)
            self._deliver([(number, mask)])
        else:
            self._scheduler.mask_ready(number, mask, in_time)
        self._changed.set()

    def _deliver(self, events: Iterable[Outcome]) -> None:
        for number, result in events:
            if self._streams[number].put(result):
                self._forget(number)
