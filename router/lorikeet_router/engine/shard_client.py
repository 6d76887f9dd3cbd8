"""The router's client for the shards. shard.proto says what each call means."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import grpc

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardStub
from lorikeet_proto.steps import LENGTH, framed, step_socket_path
from lorikeet_router.engine.interface import AdapterRef, AdapterTraits, Blend
from lorikeet_router.engine.messages import blend_message, outcomes_of, step_message
from lorikeet_router.errors import AdapterError, GenerationError, OverloadedError
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload, Outcome, SchedulerOutput
from lorikeet_router.utils.fair_share import FairSemaphore

if TYPE_CHECKING:
    from lorikeet_proto.shard_pb2_grpc import ShardAsyncStub

_Reply = TypeVar("_Reply")

DEFAULT_TIMEOUT = 120  # seconds
_TICKS_PER_TIMEOUT = 24
_STALLED_AFTER = 6  # ticks of the watchdog
# Each check takes one of the shard's threads, and processor time from its steps. Loads have a limit of their
# own, in the scheduler, so that a bad adapter is refused promptly however many are loading.
_CHECKS_AT_ONCE = 3


class ShardLostError(GenerationError):
    """A shard has died, hung or disagreed with the others, and has to be restarted."""

    def __init__(self, cause: str = "") -> None:
        super().__init__("the model's process has stopped; the server's log has the cause")
        self.cause = cause  # for the log; empty if only the process's exit can tell


class Shards:
    """A connection to the processes that hold one model in tensor parallel. Each gets every call."""

    def __init__(self, socket_paths: Sequence[Path], timeout: float = DEFAULT_TIMEOUT) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # or a new shard would inherit a dead one's back-off
        ]
        self.eager_fallbacks = 0
        self._channels = [grpc.aio.insecure_channel(f"unix:{path}", options) for path in socket_paths]
        self._stubs = [cast("ShardAsyncStub", ShardStub(channel)) for channel in self._channels]
        self._socket_paths = socket_paths
        self._readers: list[asyncio.StreamReader] = []
        self._writers: list[asyncio.StreamWriter] = []
        self._checks = FairSemaphore(_CHECKS_AT_ONCE)
        self._timeout = timeout
        self._unanswered_steps = self._silent_ticks = 0

    @property
    def stalled(self) -> bool:
        return self._silent_ticks >= _STALLED_AFTER

    async def watch(self) -> None:
        """The watchdog: raise ShardLostError once a step, or a probe between steps, is unanswered too long.

        It counts its own ticks and not the time, so that a pause of the router isn't blamed on the shard.
        """
        probe: asyncio.Future[list[messages.InfoResponse]] | None = None
        try:
            while self._silent_ticks < _TICKS_PER_TIMEOUT:
                await asyncio.sleep(self._timeout / _TICKS_PER_TIMEOUT)
                if probe is not None and probe.done():
                    probe.result()
                    probe = None
                if self._unanswered_steps or probe is not None:
                    self._silent_ticks += 1
                else:
                    self._silent_ticks = 0
                    probe = asyncio.ensure_future(
                        _gather_all(each.Info(messages.InfoRequest()) for each in self._stubs)
                    )
        finally:
            if probe is not None and not probe.cancel():
                probe.exception()
        raise self._timeout_error("a step")

    def _timeout_error(self, on: str) -> ShardLostError:
        return ShardLostError(
            f"it gave no answer to {on} in {self._timeout:g} s; if that is too short, raise --shard-timeout"
        )

    async def _with_timeout(self, calls: Iterable[Awaitable[_Reply]]) -> list[_Reply]:
        try:
            async with asyncio.timeout(self._timeout):
                return await _gather_all(calls)
        except TimeoutError:
            raise self._timeout_error("a call about an adapter") from None

    async def close(self) -> None:
        for writer in self._writers:
            writer.transport.abort()
        for channel in self._channels:
            await channel.close()

    async def connect(self) -> messages.InfoResponse:
        """Open the step sockets, and return the model's description with the smallest pools of any shard."""
        for path in self._socket_paths:
            try:
                reader, writer = await asyncio.open_unix_connection(step_socket_path(path))
            except OSError as error:
                raise ShardLostError from error
            self._readers.append(reader)
            self._writers.append(writer)
        infos = await self._with_timeout(stub.Info(messages.InfoRequest()) for stub in self._stubs)
        for pool in ("block_count", "window_block_count", "slot_count", "adapter_memory"):
            setattr(infos[0], pool, min(getattr(info, pool) for info in infos))
        if infos[0].HasField("self_test"):
            infos[0].self_test.largest_error = max(info.self_test.largest_error for info in infos)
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
        call = asyncio.ensure_future(_gather_all(stub.CheckAdapter(request) for stub in self._stubs))
        call.add_done_callback(on_done)
        (checks,) = await self._with_timeout([asyncio.shield(call)])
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
        """Load an adapter on every shard or on none, and return the digest of its content."""
        request = messages.LoadAdapterRequest(
            adapter=load.adapter,
            folder=str(load.ref.folder),
            max_bytes=load.ref.size_bytes,
            version=load.ref.version,
            blend=blend_message(load.ref.blend),
        )
        try:
            replies = await self._with_timeout(stub.LoadAdapter(request) for stub in self._stubs)
            digests = {each.digest for each in replies}
            if len(digests) > 1:
                raise AdapterError("its files changed while they were being loaded; try again")
        except AdapterError:
            await self.unload_adapter(AdapterUnload(load.adapter))
            raise
        return digests.pop()

    async def unload_adapter(self, unload: AdapterUnload) -> None:
        request = messages.UnloadAdapterRequest(adapter=unload.adapter)
        await self._with_timeout(stub.UnloadAdapter(request) for stub in self._stubs)

    async def host_tier(self) -> set[tuple[Path, str]]:
        """Return the folder and version of each adapter that all shards keep in host memory."""
        lists = await self._with_timeout(
            stub.ListHostTier(messages.ListHostTierRequest()) for stub in self._stubs
        )
        return set.intersection(
            *({(Path(one.folder), one.version) for one in each.adapters} for each in lists)
        )

    async def drop_from_host_tier(self, ref: AdapterRef) -> None:
        request = messages.AdapterVersion(folder=str(ref.folder), version=ref.version)
        await self._with_timeout(stub.DropFromHostTier(request) for stub in self._stubs)

    def send(self, step: SchedulerOutput) -> None:
        self._unanswered_steps += 1
        data = framed(step_message(step))
        for writer in self._writers:
            if not writer.is_closing():  # `answers` reports a shard that has gone
                writer.write(data)

    async def answers(self) -> AsyncIterator[list[Outcome]]:
        """Yield each step's outcomes, in the order sent, until any shard goes away."""
        readers = self._readers
        while True:
            if len(readers) == 1:  # `gather` would add a task to every step
                first, others = await _next_response(readers[0]), []
            else:  # Read all at once, since a live shard may wait for ever on a dead one.
                first, *others = await asyncio.gather(*map(_next_response, readers))
            tokens = _tokens(first) if others else None
            if any(_tokens(other) != tokens for other in others):
                raise ShardLostError("the shards chose different tokens; give them GPUs of one kind")
            self._unanswered_steps, self._silent_ticks = self._unanswered_steps - 1, 0
            self.eager_fallbacks = first.eager_fallbacks
            yield outcomes_of(first)


# Takes the adapter, its digest or why it failed, and the seconds that loading took.
OnLoad = Callable[[AdapterRef, bytes | AdapterError, float], None]


class AdapterTransfers:
    """Runs loads and unloads beside the steps. A load waits for earlier unloads, which free its room."""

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


async def _gather_all(calls: Iterable[Awaitable[_Reply]]) -> list[_Reply]:
    """Await all calls. An error is raised only after all have ended, so no call outlives its cleanup."""
    with _as_request_errors():
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, asyncio.CancelledError):  # `close` cancelled the call
                raise ShardLostError
            if isinstance(result, BaseException):
                raise result
    return cast("list[_Reply]", results)


async def _next_response(reader: asyncio.StreamReader) -> messages.StepResponse:
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return messages.StepResponse.FromString(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError) as error:
        raise ShardLostError from error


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
    except grpc.aio.UsageError as error:  # the channel is closed
        raise ShardLostError from error
