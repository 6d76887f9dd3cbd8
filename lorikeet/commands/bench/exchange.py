"""One HTTP request on a connection of its own.

The client often shares its cores with the server, so while the clock runs it only notes what arrives and
when. An ordinary client's streaming would cost several times what this does.
"""

import asyncio
import functools
import ssl
import time
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

import httptools

from lorikeet.commands.bench.errors import BenchmarkError


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False
    prefix: str = ""  # the part of every path in front of /v1
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> Self:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host = ""
        if not host or parts.scheme not in ("http", "https") or parts.username or parts.query:
            raise BenchmarkError("The URL must look like http://127.0.0.1:3000; a key goes in --api-key.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise BenchmarkError("The API key has a character that no header can carry; retype it.")
        tls = parts.scheme == "https"
        prefix = parts.path.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
        return cls(host, port or (443 if tls else 80), tls, quote(prefix, safe="/%:@"), api_key or None)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"

    def encode(self, path: str, body: bytes | None) -> bytes:
        lines = [f"{'POST' if body else 'GET'} {self.prefix}{path} HTTP/1.1", f"Host: {self.authority}"]
        lines += ["User-Agent: lorikeet-bench", "Connection: close"]
        if self.api_key:
            lines.append(f"Authorization: Bearer {self.api_key}")
        if body:
            lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


class Exchange(asyncio.Protocol):
    """One GET, or POST if there is a body, with its timed reply. Times are from `time.perf_counter`."""

    def __init__(self, address: Address, path: str, body: bytes | None = None) -> None:
        self.status = 0
        self.pieces: list[tuple[float, bytes]] = []  # the reply's body, with arrival times
        self.events = 0  # an estimate, for the progress bar
        self.began = self.ended = 0.0
        self.failure: str | None = None  # why the connection failed; an error status doesn't count
        self._address = address
        self._message = address.encode(path, body)
        self._has_known_end = False

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    async def run(self, timeout: float, due: float | None = None) -> None:
        """Send the request, and record any failure. Latency counts from `due`, even if we send late."""
        loop, address, transport = asyncio.get_running_loop(), self._address, None
        self._parser, self._over = httptools.HttpResponseParser(self), asyncio.Event()
        self.began = due or time.perf_counter()
        try:
            async with asyncio.timeout(timeout):
                tls = _tls_context() if address.tls else None
                transport, _ = await loop.create_connection(lambda: self, address.host, address.port, ssl=tls)
                transport.write(self._message)
                await self._over.wait()
        except TimeoutError:
            self._end(f"no full answer within {timeout:g} s")
        except OSError as error:
            self._end(f"no connection: {error.strerror or error}")
        finally:
            self._end(None)  # if it is cancelled
            if transport:
                transport.abort()

    def _end(self, failure: str | None) -> None:
        if not self.ended:
            self.ended, self.failure = time.perf_counter(), failure
            self._over.set()

    # asyncio calls these.

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end("the answer isn't HTTP")

    def connection_lost(self, error: Exception | None) -> None:
        is_whole = self.status and not self._has_known_end and error is None
        self._end(None if is_whole else "the connection was closed before the answer's end")

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_known_end |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self.pieces.append((time.perf_counter(), piece))
        self.events += piece.count(b"data:")

    def on_message_complete(self) -> None:
        if self.status >= 200:  # a 1xx comes before the real answer
            self._end(None)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
