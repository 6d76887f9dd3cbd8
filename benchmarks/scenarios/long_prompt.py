"""8 running streams while a prompt of 4,096 tokens arrives: their gaps, and its first token."""

import random
import statistics
from dataclasses import replace
from itertools import pairwise

from benchmarks.contestants.server import Server, until
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.completions import read_reply
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.load import run_client
from lorikeet.commands.bench.traffic import draw_requests

POINT = "Prompt tokens"
QUIET_TOKENS = 40  # of each stream, before the prompt arrives
LONGEST, QUIET = "longest gap, ms", "quiet gap, ms"
BESIDE, SOLO = "first token beside them, s", "alone, s"


def run(session: Session) -> list[Ratio]:
    work, point = session.size((WORKLOADS["W"], "4096"), (WORKLOADS["toy"], "512"))
    work = replace(work, requests=8, concurrency=8, adapters=8, new_tokens=3900)  # they never get that far
    files = session.prepare(work)
    smooth = session.lorikeet(files, work, "--max-batch-prefill-tokens", "48", name="48-a-step")
    session.take_turns(contestants := [session.lorikeet(files, work), smooth], [point], interrupt)
    # Small steps also slow the prompt when it is alone, which must not count in their favour.
    ratios, usual = [], session.results.median("lorikeet", point, SOLO)
    for name in (each.name for each in contestants):
        longest, quiet, beside, solo = (
            session.results.median(name, point, figure) for figure in (LONGEST, QUIET, BESIDE, SOLO)
        )
        ratios += [
            Ratio(f"{name}: the longest gap to the quiet median", longest, quiet, at_most=5),
            Ratio(f"{name}: its first token to its time alone", beside, solo, at_most=2),
        ]
    beside = session.results.median(smooth.name, point, BESIDE)
    return [*ratios, Ratio(f"{smooth.name}: its first token to its time alone by default", beside, usual)]


def interrupt(server: Server, point: str, rng: random.Random) -> Figures:
    server.warm_up(server.workload.adapters)
    return run_client(_interrupt(server, int(point), rng))


async def _interrupt(server: Server, length: int, rng: random.Random) -> Figures:
    load = replace(server.workload, requests=2, prompt_tokens=length, new_tokens=1)
    first, second = draw_requests(load, adapter_names(1), server.files.vocab_size, rng)
    solo, requests = await server.ask(first), server.draw(server.workload.adapters, rng)
    async with server.background(requests) as streams:

        async def let_run(tokens: int) -> None:
            goal = max(stream.events for stream in streams) + tokens
            await until(lambda: all(stream.events >= goal or stream.ended for stream in streams))

        await let_run(1)
        await let_run(QUIET_TOKENS)
        beside = await server.ask(second)
        await let_run(2)  # so that the gap which was open has ended
    times = [reply.token_times for reply in map(read_reply, requests, streams)]
    if min(each[-1] for each in times) < beside.token_times[0]:
        raise BenchmarkError("a stream ended before the prompt was answered")
    all_running, gaps = max(each[0] for each in times), [gap for each in times for gap in pairwise(each)]
    quiet = [end - start for start, end in gaps if all_running <= start and end <= beside.began]
    return {
        LONGEST: 1000 * max(end - start for start, end in gaps if end > beside.began),
        QUIET: 1000 * statistics.median(quiet),
        BESIDE: beside.first_token_seconds,
        SOLO: solo.first_token_seconds,
    }
