"""10,000 adapters through a small pool: do memory and speed stay level?

The model is a toy, so that whatever grows with the number of known adapters shows.
"""

import random
from dataclasses import replace

from benchmarks.contestants.lorikeet import Lorikeet
from benchmarks.machine import MIB, resident_bytes
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.traffic import draw_requests

POINT = "Adapters"
PARTS = 10
LATE_MEMORY, EARLY_MEMORY = "MiB at the end", "after a fifth"
LATE_SPEED, EARLY_SPEED = (
    "adapters/s, last tenth",
    "second tenth",
)  # the first fills the pool and the KV cache


def run(session: Session) -> list[Ratio]:
    count, streams = session.size((10000, 32), (40, 2))
    work = replace(
        WORKLOADS["toy"], requests=count // PARTS, concurrency=streams, new_tokens=4, adapters=count
    )
    files = session.prepare(work)
    # The KV cache is touched as it is used, so a large one would pass for a leak.
    flags = ["--adapter-memory", f"{files.adapter_bytes(2 * streams)}B", "--max-batch-total-tokens", "4096"]
    session.take_turns([session.lorikeet(files, work, *flags)], [str(count)], pass_through)
    late, early, late_speed, early_speed = (
        session.results.median("lorikeet", str(count), figure)
        for figure in (LATE_MEMORY, EARLY_MEMORY, LATE_SPEED, EARLY_SPEED)
    )
    return [
        Ratio("memory at the end to that after a fifth", late, early, at_most=1.1),
        Ratio("the last tenth's speed to the second's", late_speed, early_speed, at_least=0.8),
    ]


def pass_through(server: Lorikeet, point: str, rng: random.Random) -> Figures:
    work, names, memory, speeds = server.workload, adapter_names(int(point)), [], []
    for part in range(PARTS):
        requests = draw_requests(work, names[part::PARTS], server.files.vocab_size, rng)
        speeds.append(len(requests) / server.time(requests))
        memory.append(resident_bytes(server.process.pid) / MIB)
    return {
        LATE_MEMORY: memory[-1],
        EARLY_MEMORY: memory[1],
        LATE_SPEED: speeds[-1],
        EARLY_SPEED: speeds[1],
        "resident": server.count_loaded(),
    }
