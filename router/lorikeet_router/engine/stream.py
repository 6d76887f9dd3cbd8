"""Holds a job's tokens until its request reads them, so that a slow client holds up nobody else."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from lorikeet_router.engine.interface import SampledToken
from lorikeet_router.errors import RequestError
from lorikeet_router.scheduling.plan import Output, PoolingOutput, PromptLogprobs

_READERS_PER_TURN = 4


class Waker:
    """Wakes readers a few at a time, so that the next step never waits for all of them to write.

    If the writes can't keep up with the steps, a reader finds several tokens, and sends them at once.
    """

    def __init__(self) -> None:
        self._readers: deque[asyncio.Future[None]] = deque()

    def add(self, reader: asyncio.Future[None]) -> None:
        if not self._readers:
            reader.get_loop().call_soon(self._wake_some)
        self._readers.append(reader)

    def _wake_some(self) -> None:
        for _ in range(min(len(self._readers), _READERS_PER_TURN)):
            if not (reader := self._readers.popleft()).cancelled():
                reader.set_result(None)
        if self._readers:
            asyncio.get_running_loop().call_soon(self._wake_some)


class OutputStream:
    """The engine's TokenStream: an unbounded queue of one job's outputs."""

    def __init__(self, waker: Waker, cancel: Callable[[], None]) -> None:
        self.cached_tokens = 0
        self.queue_seconds = 0.0
        self.prompt_logprobs: list[SampledToken] = []
        self.pooled: list[float] = []  # a pooling job has this in place of tokens
        self._waker = waker
        self._cancel = cancel
        self._submitted_at: float | None = time.perf_counter()
        self._results: deque[SampledToken | RequestError] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._ended = False

    @property
    def has_more(self) -> bool:
        return bool(self._results)

    def started(self, cached_tokens: int) -> None:
        if self._submitted_at is not None:  # not again after a preemption
            self.queue_seconds = time.perf_counter() - self._submitted_at
            self.cached_tokens, self._submitted_at = cached_tokens, None

    def put(self, result: Output) -> bool:
        """Add an output, and return whether it was the job's last."""
        if isinstance(result, PromptLogprobs):
            self.prompt_logprobs += result.tokens
            return False
        if isinstance(result, PoolingOutput):
            self.pooled, self._ended = result.vector, True
        else:
            self._results.append(result)
            self._ended = isinstance(result, RequestError) or result.finish is not None
        self._wake_reader()
        return self._ended

    def close(self) -> None:
        if not self._ended:
            self._ended = True
            self._cancel()
            self._wake_reader()

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> SampledToken:
        while not self._results:
            if self._ended:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        result = self._results.popleft()
        if isinstance(result, RequestError):
            raise result
        return result

    def _wake_reader(self) -> None:
        if self._reader is not None:
            self._waker.add(self._reader)
            self._reader = None
