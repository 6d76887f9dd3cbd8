"""P: Phi-3-mini's shapes with 16 adapters, against the machine's limit and the peers."""

import psutil

from benchmarks.contestants.contestant import throughput
from benchmarks.contestants.peers import peers
from benchmarks.limits import speed_limit
from benchmarks.machine import GIB
from benchmarks.ratios import Ratio
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work, results = session.size(WORKLOADS["P"], WORKLOADS["toy"]), session.results
    files, every = session.prepare(work), str(work.adapters)
    rivals = peers(files, work, float32=psutil.virtual_memory().total > 22 * GIB)  # 16 GiB of weights
    contestants = [session.lorikeet(files, work), *rivals]
    session.take_turns(contestants, [every], throughput, on_request=["0", "1"], with_limits=True)

    ours, (name, best) = results.median("lorikeet", every), results.best([one.name for one in rivals], every)
    return [
        Ratio(
            "distinct to the machine's limit", ours, speed_limit(results, files.config, work), at_least=0.6
        ),
        Ratio(f"distinct to the best peer ({name})", ours, best, at_least=1),
    ]
