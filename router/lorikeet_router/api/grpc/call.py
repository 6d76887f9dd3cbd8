"""One gRPC call, as the native routes see a reply."""

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import grpc

from lorikeet_proto import inference_pb2 as messages
from lorikeet_router.api.http.exchange import header_value
from lorikeet_router.pipeline.admission import STALL_SECONDS
from lorikeet_router.pipeline.context import ID_HEADER, RequestContext

Context = grpc.aio.ServicerContext[Any, Any]

# Clients drop a call whose metadata passes 8 KiB, and the ids of a blend could.
_LONGEST_VALUE = 2048


class Call:
    """Keeps a whole answer in `document`, and writes a stream's events as they come."""

    def __init__(self, context: Context, record: RequestContext) -> None:
        self.record = record
        self.headers: dict[str, str | int] = {ID_HEADER: record.id}
        self.document: Any = None
        self._context = context
        self._unsent: list[Any] = []
        self._started = False

    async def json(self, document: object) -> None:
        self.document = document
        await self.flush()

    long_json = json

    def add_event(self, document: object) -> None:
        self._unsent.append(document)

    async def flush(self) -> None:
        if not self._started:
            self._started = True
            await self._context.send_initial_metadata(tuple(self._metadata()))
        events, self._unsent = self._unsent, []
        for event in events:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._context.write(messages.GenerateStreamResponse(**event))
            except TimeoutError:  # the caller has stopped reading, which counts as hanging up
                raise asyncio.CancelledError from None

    def kept_alive(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # HTTP/2 has pings for that

    async def end_stream(self) -> None:
        if self._unsent:
            await self.flush()

    def _metadata(self) -> Iterable[tuple[str, str]]:
        for name, value in self.headers.items():
            if len(shown := header_value(value)) <= _LONGEST_VALUE:
                yield name, shown
