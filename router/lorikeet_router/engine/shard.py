"""The router's end of shard.proto."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

import grpc

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardStub
from lorikeet_router.errors import AdapterError, GenerationError
from lorikeet_router.jobs import Sampled
from lorikeet_router.scheduling.plan import Load, Outcome, Start, Step, Unload

if TYPE_CHECKING:
    from lorikeet_proto.shard_pb2_grpc import ShardAsyncStub

SHARD_GONE = "the model's process has stopped; the server's log has the cause"
# Each takes one of the shard's threads, and processor time from its steps. Checks have their own turns, so
# that a bad adapter is refused promptly however many are loading.
_LOADS_AT_ONCE = _CHECKS_AT_ONCE = 2


class Shard:
    def __init__(self, socket_path: Path) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(f"unix:{socket_path}", options)
        self._stub = cast("ShardAsyncStub", ShardStub(self._channel))
        self._steps: asyncio.Queue[messages.StepRequest] = asyncio.Queue()
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def close(self) -> None:
        await self._channel.close()

    async def info(self) -> messages.InfoResponse:
        with _as_request_errors():
            return await self._stub.Info(messages.InfoRequest())

    async def check_adapter(self, folder: Path) -> int:
        async with self._checks:
            with _as_request_errors():
                checked = await self._stub.CheckAdapter(messages.CheckAdapterRequest(folder=str(folder)))
        return checked.size_bytes

    async def load_adapter(self, load: Load) -> bytes:
        """Return the digest of its content."""
        folder, size = str(load.ref.folder), load.ref.size_bytes
        request = messages.LoadAdapterRequest(adapter=load.adapter, folder=folder, max_bytes=size)
        async with self._loads:
            with _as_request_errors():
                return (await self._stub.LoadAdapter(request)).digest

    async def unload_adapter(self, unload: Unload) -> None:
        with _as_request_errors():
            await self._stub.UnloadAdapter(messages.UnloadAdapterRequest(adapter=unload.adapter))

    def send(self, step: Step) -> None:
        request = messages.StepRequest(releases=step.releases, starts=map(_start_message, step.starts))
        for work in step.work:
            request.work.add(
                sequence=work.sequence,
                position=work.position,
                count=work.count,
                new_blocks=work.new_blocks,
                sample=work.sample,
            )
        self._steps.put_nowait(request)

    async def answers(self) -> AsyncIterator[list[Outcome]]:
        """One for each step sent, in order, until the shard goes away."""

        async def requests() -> AsyncIterator[messages.StepRequest]:
            while True:
                yield await self._steps.get()

        with _as_request_errors():
            async for response in self._stub.Step(requests()):
                yield [_outcome(outcome) for outcome in response.outcomes]


def _start_message(start: Start) -> messages.Start:
    return messages.Start(
        sequence=start.sequence,
        tokens=start.tokens,
        prompt_length=len(start.job.prompt),
        sampling=messages.Sampling(**asdict(start.job.sampling)),
        adapter=start.adapter,
    )


def _outcome(outcome: messages.Outcome) -> Outcome:
    if outcome.error:
        return outcome.sequence, GenerationError(outcome.error)
    top = tuple(zip(outcome.top_ids, outcome.top_logprobs, strict=True)) if outcome.top_ids else ()
    return outcome.sequence, Sampled(outcome.token, outcome.logprob, top)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise AdapterError(error.details()) from None
        raise GenerationError(SHARD_GONE) from error
