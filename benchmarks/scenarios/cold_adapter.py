"""The first request on an adapter that is only on disk, against a request on one that is loaded.

The server has never seen the adapter, so it finds, copies, checks and loads it. At the point `cached` the
system still has the file's pages in memory; at `uncached` it is asked to drop them first.
"""

import os
import random
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants.server import Server
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.traffic import draw_requests

POINT = "File"
POINTS = ["cached", "uncached"] if sys.platform == "linux" else ["cached"]
COLD = "cold first token, ms"
WARM = "warm first token, ms"


def run(session: Session) -> list[Ratio]:
    work = session.size(replace(WORKLOADS["W"], adapters=17), replace(WORKLOADS["toy"], adapters=5))
    work = replace(work, requests=2, concurrency=1, new_tokens=1)
    session.take_turns([session.lorikeet(session.prepare(work), work)], POINTS, first_tokens)
    median = session.results.median
    return [
        Ratio(f"cold to warm, {p}", median("lorikeet", p, COLD), median("lorikeet", p, WARM), at_most=1.5)
        for p in POINTS
    ]


def first_tokens(server: Server, point: str, rng: random.Random) -> Figures:
    server.send(server.draw(1, rng))  # What only a server's very first load costs isn't the subject.
    cold, warm = [], []
    for name in adapter_names(server.workload.adapters)[1 + POINTS.index(point) :: 2]:
        _place(server.files.adapter_root / name / "adapter_model.safetensors", is_cached=point == "cached")
        first, second = server.send(draw_requests(server.workload, [name], server.files.vocab_size, rng))
        cold.append(first.first_token_seconds)
        warm.append(second.first_token_seconds)
    return {COLD: 1000 * statistics.median(cold), WARM: 1000 * statistics.median(warm)}


def _place(path: Path, is_cached: bool) -> None:
    with path.open("rb") as file:
        if is_cached:
            file.read()
        elif sys.platform == "linux":
            os.fsync(file.fileno())  # only clean pages are dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
