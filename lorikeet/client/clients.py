"""The blocking and the asyncio client. Both get their methods from calls.py."""

import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx2

from lorikeet.client import calls
from lorikeet.client.calls import Call
from lorikeet.client.streams import AsyncStream, Stream
from lorikeet.client.wire import AnyChunk, Events, Wire, is_stream, refusal, result

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_URL = "http://127.0.0.1:3000"
_TIMEOUT = 600.0  # an unstreamed answer is silent until its last token


def _like(call: Callable[..., Any], method: Method) -> Method:
    """Copy the call's name, docstring and parameters to the method, so that `help` shows them."""
    own, *_ = inspect.signature(method).parameters.values()
    signature = inspect.Signature(
        [own.replace(annotation=own.empty), *inspect.signature(call).parameters.values()]
    )
    method.__name__ = method.__qualname__ = call.__name__
    method.__doc__ = call.__doc__
    vars(method)["__signature__"] = signature
    return method


def _blocking(build: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = build(*args, **kwargs)
        with self._wire.sending(call) as request:
            return result(call, self._http.request(**request))

    return _like(build, method)


def _awaited(build: Callable[P, Call[T]]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = build(*args, **kwargs)
        with self._wire.sending(call) as request:
            return result(call, await self._http.request(**request))

    return _like(build, method)


def _blocking_stream(
    build: Callable[P, Call[AnyChunk | None]],
) -> Callable[Concatenate["Client", P], Stream[AnyChunk]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Stream[AnyChunk]:
        call = build(*args, **kwargs)
        return Stream(self._chunks(self._wire.request(call), Events(call)))

    return _like(build, method)


def _awaited_stream(
    build: Callable[P, Call[AnyChunk | None]],
) -> Callable[Concatenate["AsyncClient", P], AsyncStream[AnyChunk]]:
    def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncStream[AnyChunk]:
        call = build(*args, **kwargs)
        return AsyncStream(self._chunks(self._wire.request(call), Events(call)))

    return _like(build, method)


class Client:
    """Talks to a Lorikeet server. Threads may share one. `timeout` is the read timeout in seconds."""

    def __init__(
        self, url: str = _URL, *, api_key: str | None = None, timeout: float | None = _TIMEOUT
    ) -> None:
        self._wire = Wire(url, api_key, timeout)
        self._http = httpx2.Client(**self._wire.settings)

    generate = _blocking(calls.generate)
    generate_stream = _blocking_stream(calls.generate_stream)
    chat = _blocking(calls.chat)
    chat_stream = _blocking_stream(calls.chat_stream)
    embed = _blocking(calls.embed)
    embed_batch = _blocking(calls.embed_batch)
    classify = _blocking(calls.classify)
    classify_batch = _blocking(calls.classify_batch)
    tokenize = _blocking(calls.tokenize)
    info = _blocking(calls.info)
    adapters = _blocking(calls.adapters)
    available_adapters = _blocking(calls.available_adapters)
    load_adapter = _blocking(calls.load_adapter)
    unload_adapter = _blocking(calls.unload_adapter)
    upload_adapter = _blocking(calls.upload_adapter)
    delete_adapter = _blocking(calls.delete_adapter)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self, request: dict[str, Any], events: Events[AnyChunk]) -> Generator[AnyChunk, None, None]:
        with self._wire.explained(events), self._http.stream(**request) as response:
            if not is_stream(response):
                response.read()
                raise refusal(response)
            for received in response.iter_bytes():
                yield from events.feed(received)
        events.end()


class AsyncClient:
    """`Client` for asyncio. Cancelling a task frees its request on the server."""

    def __init__(
        self, url: str = _URL, *, api_key: str | None = None, timeout: float | None = _TIMEOUT
    ) -> None:
        self._wire = Wire(url, api_key, timeout)
        self._http = httpx2.AsyncClient(**self._wire.settings)

    generate = _awaited(calls.generate)
    generate_stream = _awaited_stream(calls.generate_stream)
    chat = _awaited(calls.chat)
    chat_stream = _awaited_stream(calls.chat_stream)
    embed = _awaited(calls.embed)
    embed_batch = _awaited(calls.embed_batch)
    classify = _awaited(calls.classify)
    classify_batch = _awaited(calls.classify_batch)
    tokenize = _awaited(calls.tokenize)
    info = _awaited(calls.info)
    adapters = _awaited(calls.adapters)
    available_adapters = _awaited(calls.available_adapters)
    load_adapter = _awaited(calls.load_adapter)
    unload_adapter = _awaited(calls.unload_adapter)
    upload_adapter = _awaited(calls.upload_adapter)
    delete_adapter = _awaited(calls.delete_adapter)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _chunks(
        self, request: dict[str, Any], events: Events[AnyChunk]
    ) -> AsyncGenerator[AnyChunk, None]:
        with self._wire.explained(events):
            async with self._http.stream(**request) as response:
                if not is_stream(response):
                    await response.aread()
                    raise refusal(response)
                async with aclosing(response.aiter_bytes()) as body:
                    async for received in body:
                        for chunk in events.feed(received):
                            yield chunk
        events.end()
