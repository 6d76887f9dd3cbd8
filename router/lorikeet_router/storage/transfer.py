"""Downloads one file of a model or an adapter, with timeouts and retries."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.storage.disk import in_background
from lorikeet_router.storage.location import File, OutageError
from lorikeet_router.utils.fair_share import FairSemaphore

logger = logging.getLogger(__name__)

T = TypeVar("T")

IDLE_TIMEOUT_SECONDS = 20.0  # after which a source counts as gone
PAUSES = (0.25, 1.0)  # before the second and the third try
STALL_SECONDS = 1.0  # after which a download gives up its slot
RATE_WINDOW_SECONDS = 300.0  # the hub counts calls in windows of five minutes
# If a source asks for a longer pause, the caller is told so and isn't kept waiting.
_longest_pause = ContextVar("longest_pause", default=30.0)


@contextmanager
def waiting_out_rate_limits() -> Iterator[None]:
    """Wait out a whole rate-limit window. At start-up, that is better than exiting and being restarted."""
    token = _longest_pause.set(RATE_WINDOW_SECONDS)
    try:
        yield
    finally:
        _longest_pause.reset(token)


async def with_timeout(work: Awaitable[T], seconds: float | None = None) -> T:
    seconds = seconds or IDLE_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise OutageError(f"its source was silent for {seconds:g} seconds; try again") from None


async def with_retries(
    work: Callable[[], Awaitable[T]], only_if: Callable[[OutageError], bool] = lambda _: True
) -> T:
    for pause in PAUSES:
        try:
            return await work()
        except OutageError as error:
            if error.wait > _longest_pause.get() or isinstance(error, AdapterNotFoundError):
                raise
            if not only_if(error):
                raise
            if error.wait:
                logger.info("Waiting %.0f seconds, as %s", error.wait, str(error).partition(";")[0])
            await asyncio.sleep(max(pause, error.wait))
    return await work()


class DownloadSlot:
    """One of the limited slots for downloads. It is kept only while bytes arrive."""

    def __init__(self, slots: FairSemaphore) -> None:
        self._slots = slots
        self._release: Callable[[], None] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def renew(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._release = self._release or await self._slots.acquire()
        self._expiry = asyncio.get_running_loop().call_later(STALL_SECONDS, self.close)

    def close(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        if self._release is not None:
            self._release()
            self._release = None


async def save(
    read: Callable[[], AsyncGenerator[bytes, None]],
    file: File,
    path: Path,
    run: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread,
    slot: DownloadSlot | None = None,
) -> None:
    """Write exactly the listed number of bytes, through to the disk. The disk's faults raise OSError.

    `run` makes each blocking call.
    """

    async def attempt() -> None:
        received = 0
        target = await run(partial(_create, path))
        try:
            async with aclosing(read()) as chunks:
                while True:
                    if slot is not None:
                        await slot.renew()
                    chunk = await with_timeout(anext(chunks, b""))
                    received += len(chunk)
                    if not chunk or received > file.size:
                        break
                    await run(partial(_write, target, chunk))
            if received != file.size:
                raise OutageError(f"its {file.name} didn't arrive with the size that was listed; try again")
            await run(lambda: os.fsync(target.fileno()))
        finally:
            in_background(target.close)

    await with_retries(attempt)


def _create(path: Path) -> BinaryIO:
    path.parent.mkdir(exist_ok=True)  # a named chat template lies in a subfolder
    return path.open("wb")


def _write(target: BinaryIO, chunk: bytes) -> None:
    """Leave nothing in the buffer, or a late close would write it into the file of the next try."""
    target.write(chunk)
    target.flush()
