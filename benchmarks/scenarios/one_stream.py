"""W1: one stream on one adapter, beside the peers."""

from dataclasses import replace

from benchmarks.contestants.contestant import throughput
from benchmarks.contestants.peers import peers
from benchmarks.limits import speed_limit
from benchmarks.ratios import Ratio
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work = session.size(WORKLOADS["W1"], replace(WORKLOADS["toy"], concurrency=1, adapters=1))
    files, results = session.prepare(work), session.results
    session.take_turns(
        [session.lorikeet(files, work), *peers(files, work)], ["1"], throughput, with_limits=True
    )

    ours = results.median("lorikeet", "1")
    return [
        Ratio("W1 to llama-server", ours, results.median("llama", "1"), at_least=2.3),
        Ratio("W1 to the machine's limit", ours, speed_limit(results, files.config, work)),
    ]
