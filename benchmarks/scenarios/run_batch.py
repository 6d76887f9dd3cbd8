"""Is `lorikeet run-batch` as fast as a warm server on W's requests? The model's start doesn't count."""

import random
from dataclasses import replace

from benchmarks.contestants.contestant import Contestant
from benchmarks.contestants.run_batch import RunBatch
from benchmarks.ratios import Ratio
from benchmarks.results import SPEED, Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work = session.size(WORKLOADS["W"], WORKLOADS["toy"])
    files, point, median = session.prepare(work), str(work.adapters), session.results.median
    contestants = [
        session.lorikeet(files, work),
        RunBatch(files, work, session.server_args),
        session.lorikeet(files, replace(work, concurrency=work.requests), name="lorikeet-all-at-once"),
    ]
    session.take_turns(contestants, [point], _speed)
    ours = median("run-batch", point)
    return [
        Ratio("run-batch to the server", ours, median("lorikeet", point), at_least=1),
        Ratio(
            "the same, if the server gets all requests at once", ours, median("lorikeet-all-at-once", point)
        ),
    ]


def _speed(contestant: Contestant, point: str, rng: random.Random) -> Figures:
    contestant.warm_up(int(point))
    requests = contestant.draw(int(point), rng)
    return {SPEED: sum(request.new_tokens for request in requests) / contestant.time(requests)}
