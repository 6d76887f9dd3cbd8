"""One POST, from its first byte to its last: the reply, its errors, and the client hanging up."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, Protocol
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lorikeet_router.api.fields.adapter import AdapterFields
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter
from lorikeet_router.api.fields.unsupported import FOREIGN
from lorikeet_router.api.http.auth import adopt_bearer, caller_of
from lorikeet_router.api.http.body import read_json
from lorikeet_router.api.http.errors import UNEXPECTED, Failure
from lorikeet_router.errors import InvalidRequestError, RequestError
from lorikeet_router.pipeline.context import ID_HEADER, RequestContext
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.utils.concurrency import yield_to_loop

logger = logging.getLogger(__name__)

Headers = Mapping[str, str | int]

KEEP_ALIVE_SECONDS = 15.0  # proxies commonly drop a connection that is silent for 60
_PARAMETERS = {*FOREIGN, *AdapterFields.model_fields, "seed", "stream", "top_k"}

# ASCII only: some clients split a stream's lines at U+2028 and U+0085.
_to_json = json.JSONEncoder(ensure_ascii=True, separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_CHUNK_BYTES = 64 << 10
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F))).replace("%", "")


class Answer(Protocol):
    """Where a native route's documents go: a `Reply`, or a gRPC call."""

    record: RequestContext
    headers: dict[str, str | int]

    async def json(self, document: object) -> None: ...

    async def long_json(self, document: object) -> None: ...

    def add_event(self, document: object) -> None: ...

    async def flush(self) -> None: ...

    def kept_alive(self) -> AbstractAsyncContextManager[None]: ...

    async def end_stream(self) -> None: ...


def header_value(value: str | int) -> str:
    """It can hold a user's text, which must not be able to end the header's line."""
    return quote(str(value), safe=_VISIBLE_ASCII, errors="replace")


class Reply:
    """Either one JSON document or a stream of events.

    A stream's status goes out with its first event or keep-alive, so whatever fails earlier gets a real one.
    """

    def __init__(self, send: Send, record: RequestContext, user_agent: str) -> None:
        self.record = record
        self.user_agent = user_agent  # the caller's
        self.headers: dict[str, str | int] = {ID_HEADER: record.id}
        self.streaming = False
        self.fails_in_stream = False  # for a client that sees an error only as an event
        self._send = send
        self._started = False
        self._silent_since = 0.0
        self._unsent: list[str] = []

    async def json(self, document: object, status: int = 200) -> None:
        await self.text(_to_json(document), status, "application/json")

    async def long_json(self, document: object) -> None:
        """Send a document that may have megabytes, in chunks that are made only as the client reads them.

        An iterator in it stands for a list. Written in one go, the document would stall every stream.
        """
        pieces, size = [], 0
        async for piece in yield_to_loop(_json_pieces(document)):
            pieces.append(piece)
            if (size := size + len(piece)) >= _CHUNK_BYTES:
                if not self._started:
                    await self._start(200, {"content-type": "application/json"})
                chunk, pieces, size = "".join(pieces).encode(), [], 0
                await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        if self._started:
            await self._send({"type": "http.response.body", "body": "".join(pieces).encode()})
        else:
            await self.text("".join(pieces), 200, "application/json")

    async def text(self, text: str, status: int = 200, media_type: str = "text/plain;charset=utf-8") -> None:
        body = text.encode()
        await self._start(status, {"content-type": media_type, "content-length": len(body)})
        await self._send({"type": "http.response.body", "body": body})

    def add_event(self, document: object) -> None:
        """It goes out with the next `flush`. A write costs more than all else that a token takes."""
        self._unsent.append(f"data: {_to_json(document)}\n\n")

    async def flush(self) -> None:
        if self._unsent:
            body, self._unsent = "".join(self._unsent).encode(), []
            await self._write(body)

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Fill a stream's long silences with comments: a queue, a long prompt or a preemption makes them."""
        self._silent_since = time.monotonic()
        filler = asyncio.create_task(self._fill_silences())
        try:
            yield
        finally:
            filler.cancel()

    async def end_stream(self, last_words: bytes = b"") -> None:
        await self.flush()
        await self._send({"type": "http.response.body", "body": last_words})

    async def fail(self, failure: Failure, path: str) -> None:
        if self._started and not self.streaming:
            return  # the connection is then closed, so that the client can't take half a document for all
        if self.streaming or self._unsent or self.fails_in_stream:
            self.add_event(failure.body(path))
            await self.end_stream()
        else:
            self.headers.update(failure.headers)
            await self.json(failure.body(path), failure.status)

    async def _fill_silences(self) -> None:
        while True:
            since = self._silent_since
            await asyncio.sleep(since + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._silent_since == since:
                await self._write(b":\n\n")

    async def _write(self, body: bytes) -> None:
        self._silent_since = time.monotonic()
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _start(self, status: int, content_headers: Headers) -> None:
        self._started = True
        headers = [
            (name.encode(), header_value(value).encode())
            for name, value in {**self.headers, **content_headers}.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


def _json_pieces(document: object) -> Iterator[str]:
    """The document as JSON, with a piece for each item of its outermost lists."""
    if isinstance(document, dict) and document:
        for at, (name, value) in enumerate(document.items()):
            yield f"{',' if at else '{'}{_to_json(name)}:"
            yield from _json_pieces(value)
        yield "}"
    elif isinstance(document, list | Iterator):
        yield "["
        for at, item in enumerate(document):
            yield f"{',' if at else ''}{_to_json(item)}"
        yield "]"
    else:
        yield _to_json(document)


Handler = Callable[[dict[str, Any], Reply], Awaitable[None]]


class Exchange(Response):
    """Runs a handler on the request's body, and cancels it if the client goes away.

    The handler writes straight to the connection: no generator or queue stands between it and a token.
    """

    def __init__(self, handler: Handler, runtime: ModelRuntime, takes_a_place: bool) -> None:
        super().__init__()
        self._handler = handler
        self._runtime = runtime
        self._takes_a_place = takes_a_place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, path = HttpRequest(scope, receive), scope["path"]
        record = RequestContext.of(f"POST {path}", caller_of(scope), http.headers)
        reply = Reply(send, record, http.headers.get("user-agent", ""))
        with self._runtime.monitor.watching(record):
            try:
                if await self._answer(http, reply):
                    record.succeeded()
                return
            except ClientDisconnect:
                return
            except RequestError as error:
                failure = Failure.of(error, path)
                record.failed(failure.status, error)
            except Exception as error:
                logger.exception("The request %s to %r failed unexpectedly", record.id, path)
                failure = UNEXPECTED
                record.failed(failure.status, error)
            await reply.fail(failure, path)

    async def _answer(self, http: HttpRequest, reply: Reply) -> bool:
        """Return whether the client stayed for it."""
        admission, caller = self._runtime.admission, reply.record.caller
        if self._takes_a_place:
            admission.require_room(caller)  # so that a full server doesn't even read the body
        with ExitStack() as held:
            has_grown = held.enter_context(admission.request(caller))
            body = await read_json(http, self._runtime.config.payload_limit, has_grown)
            adopt_bearer(body, caller)
            if http.scope["query_string"]:
                _refuse_parameters_in(http.query_params)

            async def answer() -> None:
                with held:  # freed in the loop's turn that replies: the next can bring the client's next body
                    await self._handler(body, reply)

            return await _until_hang_up(answer(), http.receive)


def _refuse_parameters_in(query: Mapping[str, str]) -> None:
    refuse_stray_adapter(query, "name the adapter in the body, not in the address")
    for name in query:
        if name in _PARAMETERS:
            raise InvalidRequestError(f"`{name}` would be ignored in the address; send it in the body")


async def _until_hang_up(answering: Awaitable[None], receive: Receive) -> bool:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    answer, watcher = asyncio.ensure_future(answering), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([answer, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        answer.cancel()
    if answer.done():
        answer.result()
    return answer.done()
