"""2,000 adapters of rank 8 to 64 and Zipf popularity: a pool for a tenth of them, against one for all."""

import random
from dataclasses import replace

from benchmarks.contestants.lorikeet import Lorikeet
from benchmarks.ratios import Ratio
from benchmarks.results import SPEED, Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.traffic import draw_requests

POINT = "Zipf's exponent"
RANKS = (8, 16, 32, 64)


def run(session: Session) -> list[Ratio]:
    full = replace(WORKLOADS["W"], model="phi-3-little", requests=512, adapters=2000)
    work = session.size(full, replace(WORKLOADS["toy"], adapters=40))
    files, results = session.prepare(work, RANKS), session.results
    size = files.adapter_bytes(work.adapters)
    contestants = [
        session.lorikeet(files, work, "--adapter-memory", f"{size // 10}B", name="a-tenth"),
        session.lorikeet(files, work, "--adapter-memory", f"{2 * size}B", name="all"),  # with any padding
    ]
    session.take_turns(contestants, ["1"], serve_zipf, on_request=["0.5", "1.5"])
    return [
        Ratio(
            "a tenth to all resident",
            results.median("a-tenth", "1"),
            results.median("all", "1"),
            at_least=0.9,
        )
    ]


def serve_zipf(server: Lorikeet, point: str, rng: random.Random) -> Figures:
    work, vocab = server.workload, server.files.vocab_size
    names = adapter_names(work.adapters)
    # Each is used once, the most popular last, as on a server that has been up for a while.
    server.send(draw_requests(replace(work.warm_up(), new_tokens=1), names[::-1], vocab, rng))
    requests = draw_requests(work, names, vocab, rng, zipf=float(point))
    return {
        SPEED: work.requests * work.new_tokens / server.time(requests),
        "adapters asked for": len({request.adapter for request in requests}),
        "resident": server.count_loaded(),
    }
