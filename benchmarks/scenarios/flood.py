"""One tenant's waiting time while another floods the server with more and more requests.

Both floods fill the batch, so steps take as long under one as under the other. First come, first served, the
wait would grow with the flood.
"""

import asyncio
import random
import statistics
from dataclasses import replace

from benchmarks.contestants.server import Server, until
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.load import run_client
from lorikeet.commands.bench.traffic import draw_requests

POINT = "Flood's requests"
PROBES = 4
WAIT = "the other's first token, s"


def run(session: Session) -> list[Ratio]:
    work = replace(session.size(WORKLOADS["W"], WORKLOADS["toy"]), adapters=2)
    server = session.lorikeet(session.prepare(work), work, "--max-batch-size", str(work.concurrency))
    points = [str(batches * work.concurrency) for batches in (0, 2, 8)]
    session.take_turns([server], points, wait)
    alone, small, large = (session.results.median("lorikeet", point, WAIT) for point in points)
    return [
        Ratio(f"the wait beside {points[2]} requests to that beside {points[1]}", large, small, at_most=1.25),
        Ratio(f"the wait beside {points[2]} requests to that alone", large, alone),
    ]


def wait(server: Server, point: str, rng: random.Random) -> Figures:
    server.warm_up(2)
    return run_client(_wait(server, int(point), rng))


async def _wait(server: Server, size: int, rng: random.Random) -> Figures:
    work, vocab, (loud, quiet) = server.workload, server.files.vocab_size, adapter_names(2)
    probes = draw_requests(replace(work, requests=PROBES, new_tokens=1), [quiet], vocab, rng)
    async with server.background(draw_requests(replace(work, requests=size), [loud], vocab, rng)) as flood:

        async def probe(index: int) -> float:
            # They are spread over the life of the flood's first batch, by its tokens and not by the clock.
            goal = 1 + index * work.concurrency * work.new_tokens // PROBES
            await until(lambda: sum(one.events for one in flood) >= goal or all(one.ended for one in flood))
            return (await server.ask(probes[index])).first_token_seconds

        if flood:
            waits = list(await asyncio.gather(*map(probe, range(PROBES))))
        else:
            waits = [await probe(index) for index in range(PROBES)]
    return {WAIT: statistics.median(waits), "longest, s": max(waits)}
