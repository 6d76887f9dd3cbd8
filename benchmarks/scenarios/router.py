"""The router's CPU time for a token, from 32 to 1,024 streams, on a shard that only waits.

Steps take longer with more streams, so tokens come at one pace, and one that the router can keep. A router
that fell behind would write several tokens at once, and look cheaper.
"""

from dataclasses import replace

from benchmarks.contestants.router import CPU, Router
from benchmarks.ratios import Ratio
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Streams"


def run(session: Session) -> list[Ratio]:
    points, tokens = session.size((["32", "256", "1024"], 64), (["4", "32"], 32))
    most = int(points[-1])
    work = replace(WORKLOADS["toy"], requests=most, concurrency=most, prompt_tokens=8, new_tokens=tokens)
    session.take_turns([Router(session.prepare(work), work, step_ms=0, row_ms=0.2)], points, Router.measure)
    few, *_, many = (session.results.median("router", point, CPU) for point in points)
    return [Ratio(f"CPU for a token at {most} streams to that at {points[0]}", many, few, at_most=1.25)]
