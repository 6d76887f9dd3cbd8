"""Writes JSON documents and server-sent events to an ASGI connection."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import quote

from starlette.types import Send

from lorikeet_router.api.http.errors import Dialect, Failure
from lorikeet_router.pipeline.context import ID_HEADER
from lorikeet_router.utils.concurrency import yield_to_loop

Headers = Mapping[str, str | int]

KEEP_ALIVE_SECONDS = 15.0  # proxies commonly drop a connection that is silent for 60

# ASCII only: some clients split a stream's lines at U+2028 and U+0085.
_to_json = json.JSONEncoder(ensure_ascii=True, separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_CHUNK_BYTES = 64 << 10
_PLACEHOLDER = "\0"
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F))).replace("%", "")


def header_value(value: str | int) -> str:
    """Percent-encode a value, so that a user's text in it can't end the header's line."""
    return quote(str(value), safe=_VISIBLE_ASCII, errors="replace")


class Reply:
    """The reply to a POST: one document, or a stream of server-sent events.

    A stream's status goes out with its first event or keep-alive, so whatever fails earlier gets a real one.
    """

    def __init__(self, send: Send, request_id: str) -> None:
        self.headers: dict[str, str | int] = {ID_HEADER: request_id}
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

    def add_event(self, document: object, name: str = "") -> None:
        """Buffer an event until the next `flush`, since a write is the largest cost of a token."""
        if name:
            self._unsent.append(f"event: {name}\n")
        self._unsent.append(f"data: {_to_json(document)}\n\n")

    def event_template(self, document_with: Callable[[str], object]) -> Callable[[str], None]:
        """Return a function that adds the event `document_with(text)`, and encodes nothing but the text.

        The text must appear once, as a whole string, and no string from a client may follow it.
        """
        head, _, tail = _to_json(document_with(_PLACEHOLDER)).rpartition(_to_json(_PLACEHOLDER))
        return lambda text: self._unsent.append(f"data: {head}{_to_json(text)}{tail}\n\n")

    async def flush(self) -> None:
        if self._unsent:
            body, self._unsent = "".join(self._unsent).encode(), []
            await self._write(body)

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Send comments while a stream is silent, as during queueing, a long prefill or a preemption."""
        self._silent_since = time.monotonic()
        filler = asyncio.create_task(self._fill_silences())
        try:
            yield
        finally:
            filler.cancel()

    async def end_stream(self, trailer: bytes = b"") -> None:
        await self.flush()
        await self._send({"type": "http.response.body", "body": trailer})

    async def fail(self, failure: Failure, dialect: Dialect) -> None:
        if self._started and not self.streaming:
            return  # the connection is then closed, so that the client can't take half a document for all
        if self.streaming or self._unsent or self.fails_in_stream:
            self.add_event(dialect.error_body(failure), dialect.error_event)
            await self.end_stream()
        else:
            self.headers.update(failure.headers)
            await self.json(dialect.error_body(failure), failure.status)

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
