"""Moving one file from its source to the disk: time-outs, retries, and taking turns."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from lorikeet_router.adapters.place import File, OutageError
from lorikeet_router.errors import AdapterNotFoundError

T = TypeVar("T")

SILENCE_SECONDS = 20.0  # after which a source counts as gone
PAUSES = (0.25, 1.0)  # before the second and the third try
STALL_SECONDS = 1.0  # after which a download lets another have its turn
_LONGEST_PAUSE = 30.0  # if a source asks for more, the caller is told so and isn't kept waiting


async def in_time(work: Awaitable[T], seconds: float | None = None) -> T:
    seconds = seconds or SILENCE_SECONDS
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise OutageError(f"its source was silent for {seconds:g} seconds; try again") from None


async def retried(work: Callable[[], Awaitable[T]]) -> T:
    for pause in PAUSES:
        try:
            return await work()
        except OutageError as error:
            if error.retry_after > _LONGEST_PAUSE or isinstance(error, AdapterNotFoundError):
                raise
            await asyncio.sleep(max(pause, error.retry_after))
    return await work()


class Turn:
    """One of the limited places for downloads. It is kept only while bytes arrive."""

    def __init__(self, places: asyncio.Semaphore) -> None:
        self._places = places
        self._expiry: asyncio.TimerHandle | None = None

    async def renew(self) -> None:
        if self._expiry is None:
            await self._places.acquire()
        else:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(STALL_SECONDS, self.close)

    def close(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
            self._expiry = None
            self._places.release()


async def save(
    read: Callable[[], AsyncGenerator[bytes, None]], file: File, path: Path, turn: Turn | None = None
) -> None:
    """Write exactly the listed number of bytes, through to the disk. The disk's faults raise OSError."""

    async def attempt() -> None:
        received = 0
        with await asyncio.to_thread(path.open, "wb") as target:
            async with aclosing(read()) as chunks:
                while True:
                    if turn is not None:
                        await turn.renew()
                    chunk = await in_time(anext(chunks, b""))
                    received += len(chunk)
                    if not chunk or received > file.size:
                        break
                    await asyncio.to_thread(target.write, chunk)
            if received != file.size:
                raise OutageError(f"its {file.name} didn't arrive with the size that was listed; try again")
            await asyncio.to_thread(target.flush)
            await asyncio.to_thread(os.fsync, target.fileno())

    await retried(attempt)
