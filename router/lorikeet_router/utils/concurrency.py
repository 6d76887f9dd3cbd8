"""Helpers for running work on the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.001


async def gather(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def yield_to_loop(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterate over `items`, and yield to the event loop every millisecond so that streams keep flowing."""
    turn_ends_at = time.perf_counter() + _TURN_SECONDS
    for item in items:
        yield item
        if time.perf_counter() > turn_ends_at:
            await asyncio.sleep(0)
            turn_ends_at = time.perf_counter() + _TURN_SECONDS
