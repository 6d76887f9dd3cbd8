"""The router's end of shard.proto."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import grpc

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardStub
from lorikeet_router.engine.messages import blend_message, outcomes_of, step_message
from lorikeet_router.errors import AdapterError, GenerationError, OverloadedError
from lorikeet_router.fair_share import FairSemaphore
from lorikeet_router.jobs import AdapterRef, AdapterTraits, Blend
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload, Outcome, SchedulerOutput

if TYPE_CHECKING:
    from lorikeet_proto.shard_pb2_grpc import ShardAsyncStub

_Reply = TypeVar("_Reply")

DEFAULT_TIMEOUT = 120  # seconds
_WATCHES_PER_TIMEOUT = 24
_STALLED_AFTER = 6  # of those
# Each check takes one of the shard's threads, and processor time from its steps. Loads have a limit of their
# own, in the scheduler, so that a bad adapter is refused promptly however many are loading.
_CHECKS_AT_ONCE = 3


class ShardLostError(GenerationError):
    def __init__(self, cause: str = "") -> None:
        super().__init__("the model's process has stopped; the server's log has the cause")
        self.cause = cause  # for the log; empty if only the process's exit can tell


class Shards:
    """The processes that hold one model between them. Each gets every call."""

    def __init__(self, socket_paths: Sequence[Path], timeout: float = DEFAULT_TIMEOUT) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # or a new shard would inherit a dead one's back-off
        ]
        self.outgrown_steps = 0
        self._channels = [grpc.aio.insecure_channel(f"unix:{path}", options) for path in socket_paths]
        self._stubs = [cast("ShardAsyncStub", ShardStub(channel)) for channel in self._channels]
        self._steps = [asyncio.Queue[messages.StepRequest]() for _ in socket_paths]
        self._checks = FairSemaphore(_CHECKS_AT_ONCE)
        self._timeout = timeout
        self._unanswered_steps = self._silent_watches = 0

    @property
    def stalled(self) -> bool:
        return self._silent_watches >= _STALLED_AFTER

    async def watch(self) -> None:
        """Raises ShardLostError once a step, or a question between steps, has had no answer for too long.

        It counts its own wakings and not the time, so that a pause of the router isn't laid on the shard.
        """
        probe: asyncio.Future[list[messages.InfoResponse]] | None = None
        try:
            while self._silent_watches < _WATCHES_PER_TIMEOUT:
                await asyncio.sleep(self._timeout / _WATCHES_PER_TIMEOUT)
                if probe is not None and probe.done():
                    probe.result()
                    probe = None
                if self._unanswered_steps or probe is not None:
                    self._silent_watches += 1
                else:
                    self._silent_watches = 0
                    probe = asyncio.ensure_future(
                        _all(each.Info(messages.InfoRequest()) for each in self._stubs)
                    )
        finally:
            if probe is not None and not probe.cancel():
                probe.exception()
        raise self._hung("a step")

    def _hung(self, on: str) -> ShardLostError:
        return ShardLostError(
            f"it gave no answer to {on} in {self._timeout:g} s; if that is too short, raise --shard-timeout"
        )

    async def _in_time(self, calls: Iterable[Awaitable[_Reply]]) -> list[_Reply]:
        try:
            async with asyncio.timeout(self._timeout):
                return await _all(calls)
        except TimeoutError:
            raise self._hung("a call about an adapter") from None

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def info(self) -> messages.InfoResponse:
        """With the pools of the shard that has the least memory."""
        infos = await self._in_time(stub.Info(messages.InfoRequest()) for stub in self._stubs)
        infos[0].block_count = min(info.block_count for info in infos)
        infos[0].adapter_memory = min(info.adapter_memory for info in infos)
        return infos[0]

    async def check_adapter(self, folder: Path, blend: Blend | None = None) -> AdapterTraits:
        request = messages.CheckAdapterRequest(folder=str(folder), blend=blend_message(blend))
        try:
            async with asyncio.timeout(self._timeout):
                release = await self._checks.acquire()
        except TimeoutError:
            raise OverloadedError(
                f"other adapters' checks kept this one waiting for {self._timeout:g} s; try again later"
            ) from None

        def on_done(call: asyncio.Future[list[messages.CheckAdapterResponse]]) -> None:
            release()
            if not call.cancelled():
                call.exception()  # or asyncio would log the refusal of a check that nobody awaits

        # The shard can't stop a check that has begun, so the slot is held until the shard answers.
        call = asyncio.ensure_future(_all(stub.CheckAdapter(request) for stub in self._stubs))
        call.add_done_callback(on_done)
        (checks,) = await self._in_time([asyncio.shield(call)])
        check = max(checks, key=lambda each: each.size_bytes)
        return AdapterTraits(
            check.size_bytes,
            check.rank,
            check.vocab_size,
            tuple(check.invocation),
            tuple(check.changes),
            tuple(check.labels),
        )

    async def load_adapter(self, load: AdapterLoad) -> bytes:
        """Return the digest of its content. It ends up on every shard or on none."""
        request = messages.LoadAdapterRequest(
            adapter=load.adapter,
            folder=str(load.ref.folder),
            max_bytes=load.ref.size_bytes,
            version=load.ref.version,
            blend=blend_message(load.ref.blend),
        )
        try:
            replies = await self._in_time(stub.LoadAdapter(request) for stub in self._stubs)
            digests = {each.digest for each in replies}
            if len(digests) > 1:
                raise AdapterError("its files changed while they were being loaded; try again")
        except AdapterError:
            await self.unload_adapter(AdapterUnload(load.adapter))
            raise
        return digests.pop()

    async def unload_adapter(self, unload: AdapterUnload) -> None:
        request = messages.UnloadAdapterRequest(adapter=unload.adapter)
        await self._in_time(stub.UnloadAdapter(request) for stub in self._stubs)

    async def host_tier(self) -> set[tuple[Path, str]]:
        """The folder and the version of each adapter that all shards hold there."""
        lists = await self._in_time(stub.ListHostTier(messages.ListHostTierRequest()) for stub in self._stubs)
        return set.intersection(
            *({(Path(one.folder), one.version) for one in each.adapters} for each in lists)
        )

    async def drop_from_host_tier(self, ref: AdapterRef) -> None:
        request = messages.AdapterVersion(folder=str(ref.folder), version=ref.version)
        await self._in_time(stub.DropFromHostTier(request) for stub in self._stubs)

    def send(self, step: SchedulerOutput) -> None:
        request = step_message(step)
        self._unanswered_steps += 1
        for queue in self._steps:
            queue.put_nowait(request)

    async def answers(self) -> AsyncIterator[list[Outcome]]:
        """One for each step sent, in order, until any shard goes away."""
        streams = [
            aiter(stub.Step(_drain(queue))) for stub, queue in zip(self._stubs, self._steps, strict=True)
        ]
        while True:
            # All at once, since a shard may wait for a dead one without end.
            first, *others = await asyncio.gather(*map(_next_response, streams))
            tokens = _tokens(first) if others else None
            if any(_tokens(other) != tokens for other in others):
                raise ShardLostError("the shards chose different tokens; give them GPUs of one kind")
            self._unanswered_steps, self._silent_watches = self._unanswered_steps - 1, 0
            self.outgrown_steps = first.outgrown_steps
            yield outcomes_of(first)


# Takes the adapter, its digest or why it failed, and the seconds that loading took.
OnLoad = Callable[[AdapterRef, bytes | AdapterError, float], None]


class Loads:
    def __init__(self, shards: Shards, tasks: asyncio.TaskGroup, on_load: OnLoad) -> None:
        self._shards = shards
        self._tasks = tasks
        self._on_load = on_load
        self._last_unload: asyncio.Task[None] | None = None

    def start(self, move: AdapterLoad | AdapterUnload) -> None:
        if isinstance(move, AdapterUnload):
            self._last_unload = self._tasks.create_task(self._unload(move, self._last_unload))
        else:
            self._tasks.create_task(self._load(move, self._last_unload))

    async def _unload(self, unload: AdapterUnload, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await after
        await self._shards.unload_adapter(unload)

    async def _load(self, load: AdapterLoad, after: asyncio.Task[None] | None) -> None:
        began = time.monotonic()
        if after is not None:
            await after
        result: bytes | AdapterError
        try:
            result = await self._shards.load_adapter(load)
        except AdapterError as error:
            result = error
        self._on_load(load.ref, result, time.monotonic() - began)


async def _all(calls: Iterable[Awaitable[_Reply]]) -> list[_Reply]:
    """Raises only once all have ended, so that no late call undoes what follows."""
    with _as_request_errors():
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, asyncio.CancelledError):  # by `close`
                raise ShardLostError
            if isinstance(result, BaseException):
                raise result
    return cast("list[_Reply]", results)


async def _drain(queue: asyncio.Queue[messages.StepRequest]) -> AsyncIterator[messages.StepRequest]:
    while True:
        yield await queue.get()


async def _next_response(stream: AsyncIterator[messages.StepResponse]) -> messages.StepResponse:
    with _as_request_errors():
        if (response := await anext(stream, None)) is None:
            raise ShardLostError
    return response


def _tokens(response: messages.StepResponse) -> list[tuple[int, str, int]]:
    return [(outcome.sequence, outcome.error, outcome.token) for outcome in response.outcomes]


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise AdapterError(error.details()) from None
        raise ShardLostError from error
    except grpc.aio.UsageError as error:  # after `close`
        raise ShardLostError from error
