"""P's model in int4 at one stream: decoding against the memory's bandwidth and llama-server.

A weight counts as four bits, whatever its scales add, so the share of the bandwidth is never overstated.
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
from benchmarks.workloads import WORKLOADS

POINT = "Adapters"
DECODE = "decoded tokens/s"
READ = "GB/s of 4-bit weights, adapter and KV"


def run(session: Session) -> list[Ratio]:
    work = replace(WORKLOADS["P"], prompt_tokens=16, new_tokens=48)
    work = replace(session.size(work, WORKLOADS["toy"]), requests=2, concurrency=1, adapters=1)
    files, results = session.prepare(work), session.results
    ours = session.lorikeet(files, work, "--quantize", "int4", name="lorikeet-int4")
    session.take_turns([ours, Llama(files, work, four_bits=True)], ["0", "1"], decode, with_limits=True)

    ratios, bandwidth = [], results.median(MACHINE, "", BANDWIDTH)
    for point, what in (("0", "no adapter"), ("1", "an adapter")):
        speed, theirs = results.median(ours.name, point, DECODE), results.median("llama-4bit", point, DECODE)
        ratios += [
            Ratio(
                f"{what}: reading to bandwidth",
                results.median(ours.name, point, READ),
                bandwidth,
                at_least=0.75,
            ),
            Ratio(f"{what}: decoding to llama-server's 4-bit", speed, theirs, at_least=1),
        ]
    return ratios


def decode(server: Server, point: str, rng: random.Random) -> Figures:
    server.warm_up(int(point))
    work, replies = replace(server.workload, adapters=int(point)), server.send(server.draw(int(point), rng))
    speed = statistics.mean((one.new_tokens - 1) / (one.ended - one.token_times[0]) for one in replies)
    bytes_a_token = bytes_read(server.files.config, work, weight_bytes=0.5) / (
        work.requests * work.new_tokens
    )
    return {DECODE: speed, READ: speed * bytes_a_token / 1e9}
