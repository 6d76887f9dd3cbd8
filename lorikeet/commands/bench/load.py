"""Sends requests, in a closed loop or at set times."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import uvloop
from tqdm import tqdm

from lorikeet.commands.bench.completions import Reply, Target, read_reply
from lorikeet.commands.bench.exchange import Exchange
from lorikeet.commands.bench.traffic import Request
from lorikeet_router.utils.descriptors import raise_open_file_limit

T = TypeVar("T")

_REDRAW_SECONDS = 0.5


def run_load(
    target: Target, requests: Sequence[Request], pace: int | Sequence[float], timeout: float, label: str
) -> list[Reply]:
    """Send requests, and return their replies.

    `pace` is the number in flight, or each request's arrival time in seconds.
    Requests are encoded before the clock starts, and replies are parsed after it has stopped.
    """
    exchanges = [target.exchange(request) for request in requests]

    async def send_all() -> None:
        bar = asyncio.create_task(_show_progress(requests, exchanges, label))
        if isinstance(pace, int):
            await _closed_loop(exchanges, pace, timeout)
        else:
            await _open_loop(exchanges, pace, timeout)
        bar.cancel()

    run_client(send_all())
    return list(map(read_reply, requests, exchanges))


def run_client(work: Coroutine[Any, Any, T]) -> T:
    raise_open_file_limit()  # every stream is a socket
    return uvloop.run(work)


async def _closed_loop(exchanges: list[Exchange], concurrency: int, timeout: float) -> None:
    waiting = iter(exchanges)

    async def one_after_another() -> None:
        for exchange in waiting:
            await exchange.run(timeout)

    await asyncio.gather(*(one_after_another() for _ in range(min(concurrency, len(exchanges)))))


async def _open_loop(exchanges: list[Exchange], arrivals: Sequence[float], timeout: float) -> None:
    start = time.perf_counter()
    async with asyncio.TaskGroup() as running:
        for exchange, arrival in zip(exchanges, arrivals, strict=True):
            while (early := start + arrival - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # the loop's timers count whole milliseconds
            running.create_task(exchange.run(timeout, due=start + arrival))


async def _show_progress(requests: Sequence[Request], exchanges: list[Exchange], label: str) -> None:
    total = sum(request.new_tokens for request in requests)
    with tqdm(total=total, desc=label, unit=" tokens", leave=False, disable=None, miniters=0) as bar:
        while not bar.disable:  # tqdm disables itself unless standard error is a terminal
            await asyncio.sleep(_REDRAW_SECONDS)
            done = sum(
                request.new_tokens if exchange.ended else min(exchange.events, request.new_tokens)
                for request, exchange in zip(requests, exchanges, strict=True)
            )
            bar.update(done - bar.n)
