"""Iterators that can be left early. Closing one hangs up, which frees its request on the server."""

from collections.abc import AsyncGenerator, Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Stream(Generic[T]):
    """A streamed answer. The request is sent when the first chunk is asked for."""

    def __init__(self, chunks: Generator[T, None, None]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._chunks.close()


class AsyncStream(Generic[T]):
    """A streamed answer. The request is sent when the first chunk is asked for."""

    def __init__(self, chunks: AsyncGenerator[T, None]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._chunks.aclose()
