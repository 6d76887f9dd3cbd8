"""Does the router keep a fast shard busy? 128 streams, on a shard that waits 5 ms for each step."""

from dataclasses import replace

from benchmarks.contestants.router import BUSY, Router
from benchmarks.ratios import Ratio
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Streams"


def run(session: Session) -> list[Ratio]:
    toy = WORKLOADS["toy"]
    work = session.size(replace(toy, requests=384, concurrency=128, prompt_tokens=128, new_tokens=256), toy)
    point = str(work.concurrency)
    session.take_turns([Router(session.prepare(work), work, step_ms=5, row_ms=0)], [point], Router.measure)
    return [Ratio("the shard's busy time to the whole", session.results.median("router", point, BUSY), 1)]
