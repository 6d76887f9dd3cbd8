"""One stream's decoding in bfloat16 and int4, against the memory's bandwidth and llama-server.

--workload names the model: W-phi for the real Phi-1.5, or P. In int4 a weight counts as four bits, whatever
its scales add, so the share of the bandwidth is never overstated.
"""

import random
import statistics
from dataclasses import replace

from benchmarks.contestants.llama import Llama
from benchmarks.contestants.server import Server
from benchmarks.limits import BANDWIDTH, MACHINE, bytes_read
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session

POINT = "Adapters"
DECODE = "decoded tokens/s"
READ = "GB/s of weights, adapter and KV"


def run(session: Session, workload: str = "W-phi") -> list[Ratio]:
    work = session.workload(workload)
    work = replace(
        work, requests=2, concurrency=1, adapters=1, prompt_tokens=16, new_tokens=min(48, work.new_tokens)
    )
    files, results = session.prepare(work), session.results
    int4 = session.lorikeet(files, work, "--quantize", "int4", name="lorikeet-int4")
    contestants = [session.lorikeet(files, work), int4, Llama(files, work, four_bits=True)]
    session.take_turns(contestants, ["0", "1"], decode, with_limits=True)

    ratios, bandwidth = [], results.median(MACHINE, "", BANDWIDTH)
    for point, what in (("0", "no adapter"), ("1", "an adapter")):
        speed, theirs = results.median(int4.name, point, DECODE), results.median("llama-4bit", point, DECODE)
        ratios += [
            Ratio(f"{what}: bfloat16 to bandwidth", results.median("lorikeet", point, READ), bandwidth, 0.85),
            Ratio(f"{what}: int4 to bandwidth", results.median(int4.name, point, READ), bandwidth, 0.75),
            Ratio(f"{what}: int4 to llama-server's 4-bit", speed, theirs, at_least=1),
        ]
    return ratios


def decode(server: Server, point: str, rng: random.Random) -> Figures:
    server.warm_up(int(point))
    work, replies = replace(server.workload, adapters=int(point)), server.send(server.draw(int(point), rng))
    speed = statistics.mean((one.new_tokens - 1) / (one.ended - one.token_times[0]) for one in replies)
    read = bytes_read(server.files.config, work, weight_bytes=2 if server.name == "lorikeet" else 0.5)
    return {DECODE: speed, READ: speed * read / (work.requests * work.new_tokens) / 1e9}
