"""Turns calls into HTTP requests, and replies into results or errors, for both clients."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx2

from lorikeet.client.calls import Call
from lorikeet.client.errors import (
    ConnectionFailedError,
    RequestTimeoutError,
    StreamCutError,
    UnexpectedReplyError,
    server_error,
)
from lorikeet.client.options import Blend
from lorikeet.client.results import ChatChunk, Chunk
from lorikeet.client.uploads import Upload

T = TypeVar("T")
AnyChunk = TypeVar("AnyChunk", bound=Chunk | ChatChunk)

_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 2.0  # older servers drop an idle connection after 5, and a request could cross that
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F))).replace("%", "")  # as in the server's `x-adapter-id`


class Wire:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"the address must start with http:// or https://, and is {url!r}")
        self._authorization = _bearer(api_key, "api_key")
        self._url = httpx2.URL(url).copy_with(username=None, password=None)  # for messages
        self._timeout = timeout
        self.settings: dict[str, Any] = {
            "base_url": url,
            "timeout": httpx2.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)),
            # The server batches whatever is sent, so the client holds nothing back.
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
        }

    def request(self, call: Call[Any]) -> dict[str, Any]:
        """Return the arguments for httpx2's `request` and `stream`."""
        if call.bearer and self._authorization:
            raise ValueError("a server with an API key lists no private adapter; leave `hub_token` out")
        headers = self._authorization | _bearer(call.bearer, "hub_token")
        if call.adapter:  # for a load balancer to hash, since it doesn't read the body
            ids = ",".join(call.adapter.weights) if isinstance(call.adapter, Blend) else call.adapter
            headers["x-adapter-id"] = quote(ids, safe=_VISIBLE_ASCII, errors="replace")
        if not isinstance(call.body, dict):
            return {"method": call.method or "GET", "url": call.path, "headers": headers}
        headers["content-type"] = "application/json"
        content = json.dumps(call.body, allow_nan=False)
        return {"method": "POST", "url": call.path, "headers": headers, "content": content}

    @contextmanager
    def sending(self, call: Call[Any]) -> Iterator[dict[str, Any]]:
        """Yield the arguments for `request`, with any files open, and explain a failure of the block."""
        parts = call.body.parts() if isinstance(call.body, Upload) else nullcontext()
        with parts as files, self.explained():
            yield self.request(call) | {"files": files}

    @contextmanager
    def explained(self, events: "Events[Any] | None" = None) -> Iterator[None]:
        try:
            yield
        except httpx2.RequestError as error:
            if events and events.finished:
                return
            cause = str(error) or type(error).__name__
            if isinstance(error, httpx2.ReadTimeout | httpx2.WriteTimeout):
                message = f"{self._url} was silent for {self._timeout} s; raise `timeout`, or stream"
                raise RequestTimeoutError(message) from error
            if events and events.started:
                raise StreamCutError(f"The stream from {self._url} broke: {cause}") from error
            raise ConnectionFailedError(f"No answer from {self._url}: {cause}") from error


def result(call: Call[T], response: httpx2.Response) -> T:
    if not response.is_success:
        raise refusal(response)
    with _understood(response.content):
        if not call.is_json and not response.text.startswith("Success"):
            raise ValueError
        return call.read(response.json() if call.is_json else None)


def is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


def refusal(response: httpx2.Response) -> Exception:
    """Return the exception for an error reply whose body has been read."""
    if not response.is_error:
        return _unexpected(f"{response.status_code} {response.headers.get('location', response.text)}")
    try:
        body = response.json()
    except ValueError:
        body = response.text
    return server_error(body, response.status_code, response.headers.get("retry-after", ""))


class Events(Generic[AnyChunk]):
    """Parses server-sent events into chunks, and tracks whether the last one has arrived."""

    def __init__(self, call: Call[AnyChunk | None]) -> None:
        self.started = False
        self.finished = False
        self._read = call.read
        self._rest = b""

    def feed(self, received: bytes) -> Iterator[AnyChunk]:
        self.started = True
        *lines, self._rest = (self._rest + received).split(b"\n")
        for line in lines:
            if self.finished or not line.startswith(b"data:"):
                continue
            with _understood(line):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise server_error(event)
                chunk = self._read(event)
            if chunk is not None:
                self.finished = chunk.finish_reason is not None
                yield chunk

    def end(self) -> None:
        if not self.finished:
            raise StreamCutError("The stream ended before its last token; check the server and any proxy")


def _bearer(secret: str | None, name: str) -> dict[str, str]:
    if not (secret := (secret or "").strip()):
        return {}
    if not (secret.isascii() and secret.isprintable()):  # httpx2's own message would show the secret
        raise ValueError(f"`{name}` must be printable ASCII")
    return {"authorization": f"Bearer {secret}"}


@contextmanager
def _understood(reply: bytes) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _unexpected(reply.decode(errors="replace")) from error


def _unexpected(reply: str) -> UnexpectedReplyError:
    return UnexpectedReplyError(f"The reply isn't Lorikeet's; check the address. It begins {reply[:200]!r}")
