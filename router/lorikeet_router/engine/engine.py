"""The engine loop: feeds events and the time to the scheduler, and sends its plans to the shards."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.engine.interface import (
    AdapterLocation,
    AdapterRef,
    AdapterTraits,
    Blend,
    Job,
    ModelInfo,
    Observer,
    Occupancy,
    PauseMode,
    Pooling,
    SampledToken,
    SelfTestResult,
)
from lorikeet_router.engine.messages import limits_of
from lorikeet_router.engine.shard_client import AdapterTransfers, ShardLostError, Shards
from lorikeet_router.engine.step_stats import StepStats
from lorikeet_router.engine.stream import OutputStream, Waker
from lorikeet_router.errors import AdapterError, GenerationError, RequestError
from lorikeet_router.scheduling.plan import AdapterUnload, MaskRequest, Outcome
from lorikeet_router.scheduling.scheduler import Scheduler
from lorikeet_router.scheduling.time_slices import REVIEW_INTERVAL
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_STOPPING = "the server is stopping; send the request again"
_POLL_SECONDS = 0.05  # how often a call that waits for a restart or a pause looks again
_HOST_TIER_SECONDS = 0.5
_Reply = TypeVar("_Reply")
Restart = Callable[[ShardLostError], Awaitable[Shards]]


class Engine:
    """The TokenEngine that runs jobs on a model's shards, and outlives their restarts."""

    def __init__(
        self,
        shards: Shards,
        info: InfoResponse,
        batch_size: int,
        prefix_caching: bool = True,
        speculate: int = 0,
        observer: Observer | None = None,
    ) -> None:
        tested = SelfTestResult(info.self_test.checks, info.self_test.largest_error, info.self_test.seconds)
        self.info = ModelInfo(
            model_type=info.model_type,
            dtype=info.dtype,
            quantize=info.quantize,
            kv_cache_dtype=info.kv_cache_dtype,
            adapter_dtype=info.adapter_dtype,
            device=info.device,
            kernels=info.kernels,
            vocab_size=info.vocab_size,
            eos_token_ids=frozenset(info.eos_token_ids),
            context_length=info.context_length,
            block_size=info.block_size,
            block_count=info.block_count,
            window_block_count=info.window_block_count,
            slot_count=info.slot_count,
            slot_bytes=info.slot_bytes,
            adapter_memory=info.adapter_memory,
            self_test=tested if tested.checks else None,
        )
        self.healthy = True
        self.has_generated = False
        self._observer = observer or Observer()
        self._shards = shards
        self._connected = True
        self._check_retries = FairSemaphore(1)
        limits = replace(limits_of(info, batch_size), prefix_caching=prefix_caching, speculate=speculate)
        self._scheduler = Scheduler(limits)
        self._ids = itertools.count()
        self._streams: dict[int, OutputStream] = {}
        self._waker = Waker()
        self._changed = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._mask_tasks: dict[int, asyncio.Task[None]] = {}
        self._steps = StepStats()
        self._on_host: set[tuple[Path, str]] = set()  # folders and versions
        self._reloading: set[AdapterRef] = set()  # pinned adapters, after a restart

    @property
    def progressing(self) -> bool:
        return self._connected and not self._shards.stalled

    @property
    def eager_fallbacks(self) -> int:
        return self._shards.eager_fallbacks

    @property
    def resident_adapters(self) -> frozenset[AdapterRef]:
        return self._scheduler.resident_adapters

    def occupancy(self) -> Occupancy:
        return self._scheduler.occupancy()

    async def run(self, restart: Restart | None = None) -> None:
        """Serve until cancelled, or until a lost shard can't be replaced. Open jobs then fail."""
        try:
            async with self._tasks:
                while True:
                    # In a task of its own: a task group that is failing would swallow our cancellation.
                    loss = await asyncio.shield(self._tasks.create_task(self._run_until_shard_lost()))
                    if restart is None:
                        raise loss
                    self._connected, self._on_host = False, set()
                    self._deliver(self._scheduler.shard_lost())
                    await self._shards.close()
                    self._shards, self._steps = await restart(loss), StepStats()
                    self._connected = True
                    self._changed.set()
                    self._observer.shard_restarted()
                    for ref in self._scheduler.pins.keys() - self._reloading:
                        self._reloading.add(ref)
                        self._tasks.create_task(self._reload_pinned(ref))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self.healthy = self._connected = False
            self._deliver([(number, GenerationError(_STOPPING)) for number in self._streams])
            await self._shards.close()

    async def check_adapter(self, folder: Path, blend: Blend | None = None) -> AdapterTraits:
        traits = await self._call_with_retry(lambda shards: shards.check_adapter(folder, blend))
        if (size := traits.size_bytes) > self.info.adapter_memory:
            raise AdapterError(
                f"it takes {format_size(size)}, and the pool for adapters has "
                f"{format_size(self.info.adapter_memory)}; start the server with a larger --adapter-memory"
            )
        return traits

    async def locate_adapters(self, refs: Sequence[AdapterRef]) -> list[AdapterLocation]:
        # Only the shard knows its host tier. If it doesn't answer promptly, its last answer has to do.
        if self.progressing:
            with suppress(ShardLostError, TimeoutError):
                async with asyncio.timeout(_HOST_TIER_SECONDS):
                    self._on_host = await self._shards.host_tier()

        def locate(ref: AdapterRef) -> AdapterLocation:
            pinned = ref in self._scheduler.pins
            if (users := self._scheduler.count_users(ref)) is not None:
                return AdapterLocation("device", users, pinned)
            return AdapterLocation(
                "host" if (ref.folder, ref.version) in self._on_host else "disk", 0, pinned
            )

        return list(map(locate, refs))

    async def pin_adapter(self, ref: AdapterRef, replaces: AdapterRef | None = None) -> None:
        self._scheduler.check_pin(ref, replaces)
        await self._load(ref)
        self._scheduler.pin(ref, replaces)
        self._changed.set()

    def unpin_adapter(self, ref: AdapterRef) -> None:
        self._scheduler.unpin(ref)
        self._changed.set()

    async def _load(self, ref: AdapterRef) -> None:
        """Load an adapter through a minimal job, which queues and is quarantined like any other."""
        job = Job(ref.invocation or (0,), 1, adapter=ref, tenant=current_tenant.get(), is_probe=True)
        while self._scheduler.count_users(ref) is None:
            await self.pool(job, "last")

    async def _reload_pinned(self, ref: AdapterRef) -> None:
        try:
            await self._load(ref)
        except RequestError as error:
            logger.error("The pinned adapter in %s could not be loaded again: %s", ref.folder, error)
        finally:
            self._reloading.remove(ref)

    def unload_adapter(self, ref: AdapterRef) -> None:
        async def drop_from_host_tier() -> None:
            with suppress(ShardLostError):
                await self._shards.drop_from_host_tier(ref)

        self._scheduler.retire_adapter(ref)
        self._changed.set()
        if self._connected:
            self._tasks.create_task(drop_from_host_tier())

    @property
    def is_paused(self) -> bool:
        return self._scheduler.is_paused

    async def pause(self, mode: PauseMode) -> None:
        self._scheduler.pause(mode, time.monotonic())
        self._changed.set()
        await self._wait_connected(lambda: self._scheduler.is_quiet or not self.is_paused)

    def resume(self) -> None:
        self._scheduler.resume(time.monotonic())
        self._changed.set()

    def reset_prefix_cache(self, recompute_running: bool = False) -> None:
        self._scheduler.reset_prefix_cache(recompute_running)
        self._changed.set()

    def submit(self, job: Job) -> OutputStream:
        if job.max_new_tokens < 1:
            raise ValueError("a job must generate at least one token")
        return self._add(job, None)

    async def pool(self, job: Job, pooling: Pooling) -> list[float]:
        with closing(self._add(job, pooling)) as stream:
            await anext(stream, None)
            return stream.pooled

    def _add(self, job: Job, pooling: Pooling | None) -> OutputStream:
        if not self.healthy:
            raise GenerationError(_STOPPING)
        number = next(self._ids)
        self._scheduler.add(number, job, time.monotonic(), pooling)
        self._streams[number] = OutputStream(self._waker, partial(self._cancel, number))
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

    async def _run_until_shard_lost(self) -> ShardLostError:
        """Plan steps and deliver their outputs. Return the error once a shard dies or hangs."""
        try:
            async with asyncio.TaskGroup() as tasks:
                transfers = AdapterTransfers(self._shards, tasks, self._on_load)
                tasks.create_task(self._plan_on_changes(transfers))
                tasks.create_task(self._wake_for_waiters())
                tasks.create_task(self._shards.watch())
                async for outcomes in self._shards.answers():
                    events = self._scheduler.complete(outcomes)
                    self._plan(transfers)
                    self._steps.answered(outcomes, self._observer)
                    self._deliver(events)
                    if not self.has_generated:
                        self.has_generated = any(isinstance(result, SampledToken) for _, result in events)
        except ExceptionGroup as errors:
            losses = [each for each in errors.exceptions if isinstance(each, ShardLostError)]
            if len(losses) < len(errors.exceptions):
                raise
            return losses[0]
        return ShardLostError()

    async def _call_with_retry(self, call: Callable[[Shards], Awaitable[_Reply]]) -> _Reply:
        """Make a call on the shards, and retry it once if they restart meanwhile.

        The call itself may be what crashes them. So the retry waits until all suspect sequences have cleared,
        and runs alone: a second crash then points at this call, and it fails.
        """
        with suppress(ShardLostError):
            return await self._call_once(call, lambda: not self._scheduler.is_isolating_suspect)
        async with self._check_retries.slot():
            return await self._call_once(call, lambda: not self._scheduler.has_suspects)

    async def _call_once(
        self, call: Callable[[Shards], Awaitable[_Reply]], may_call: Callable[[], bool]
    ) -> _Reply:
        """Make a call once `may_call` allows it. ShardLostError is raised only after the restart."""
        await self._wait_connected(may_call)
        asked = self._shards
        try:
            return await call(asked)
        except ShardLostError as loss:
            # Only a timeout has a cause. Wait to see whether the shard is hung, or just slow at this call.
            late = loss.cause
            await self._wait_connected(
                lambda: self._shards is not asked or (bool(late) and not asked.stalled)
            )
            if self._shards is asked:
                raise AdapterError(f"the model's process is too slow at checking it: {late}") from None
            raise

    async def _wait_connected(self, condition: Callable[[], bool]) -> None:
        """Wait until shards are connected and the condition holds. Raises if the engine stops first."""
        while self.healthy and not (self._connected and condition()):
            await asyncio.sleep(_POLL_SECONDS)
        if not self.healthy:
            raise GenerationError(_STOPPING)

    async def _plan_on_changes(self, transfers: AdapterTransfers) -> None:
        """Plan after each change. Jobs that arrive in one turn of the event loop share a step."""
        while await self._changed.wait():
            self._changed.clear()
            self._plan(transfers)

    async def _wake_for_waiters(self) -> None:
        """Plan again when a waiting job may have become overdue, even if nothing else happens."""
        while True:
            await asyncio.sleep(REVIEW_INTERVAL)
            if self._scheduler.has_waiters:
                self._changed.set()

    def _plan(self, transfers: AdapterTransfers) -> None:
        for move in self._scheduler.plan_adapters(time.monotonic()):
            transfers.start(move)
            if isinstance(move, AdapterUnload):
                self._observer.adapter_unloaded()
        for request in self._scheduler.plan_masks():
            self._mask_tasks[request.sequence] = self._tasks.create_task(self._mask(request))
        while step := self._scheduler.plan_step():
            self._shards.send(step)
            self._steps.sent(step)
            for start in step.starts:
                self._streams[start.sequence].started(start.cached_tokens)

    def _on_load(self, ref: AdapterRef, result: bytes | AdapterError, seconds: float) -> None:
        if isinstance(result, AdapterError):
            self._deliver(self._scheduler.adapter_failed(ref, result))
        else:
            self._scheduler.adapter_loaded(ref, result)
            self._observer.adapter_loaded(seconds)
        self._changed.set()

    async def _mask(self, request: MaskRequest) -> None:
        """Fetch a constrained sequence's next masks while the steps go on."""
        number = request.sequence

        def on_overdue() -> None:
            self._scheduler.mask_overdue(number)
            self._changed.set()

        masks, in_time = await _fetch_mask(request, _mask_wait_seconds(self._steps.last_seconds), on_overdue)
        if self._mask_tasks.pop(number, None) is None:  # the job has ended meanwhile
            return
        if isinstance(masks, RequestError):
            self._scheduler.cancel(number)
            self._deliver([(number, masks)])
        else:
            self._scheduler.mask_ready(number, masks, in_time)
        self._changed.set()

    def _deliver(self, events: Iterable[Outcome]) -> None:
        for number, result in events:
            if self._streams[number].put(result):
                self._forget(number)


def _mask_wait_seconds(step_seconds: float) -> float:
    """How long the next step waits for a mask. Missing it would cost the sequence a whole step."""
    return min(max(step_seconds / 4, 0.003), 0.02)


async def _fetch_mask(
    request: MaskRequest, seconds: float, on_overdue: Callable[[], None]
) -> tuple[list[bytes] | RequestError, bool]:
    """Return the grammar masks or the error, and whether they came within `seconds`."""
    in_time = True

    def overdue() -> None:
        nonlocal in_time
        in_time = False
        on_overdue()

    timer = asyncio.get_running_loop().call_later(seconds, overdue)
    try:
        return await request.constraint.masks(request.taken, request.drafts), in_time
    except RequestError as error:
        return error, in_time
    except (Exception, asyncio.CancelledError) as error:
        # Something that the grammar awaited may be cancelled while this task isn't. The steps need an answer.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        logger.exception("A grammar failed")
        reason = f"the grammar failed ({type(error).__name__}); the server's log has the cause"
        return GenerationError(reason), in_time
    finally:
        timer.cancel()
