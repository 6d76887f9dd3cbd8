"""Stage 4: how every contestant is timed."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet.commands.bench.traffic import Request, draw_requests

DTYPE = "bfloat16"
MIXES = ("base", "identical", "distinct")

Speeds = dict[str, list[float]]  # for each mix, each round's output tokens a second


@dataclass(frozen=True)
class Throughput:
    speeds: Speeds
    details: str


def measure(
    serve: Callable[[list[Request]], None],
    files: ModelFiles,
    workload: Workload,
    mixes: Sequence[str],
    rounds: int,
) -> Speeds:
    """The mixes take turns, so that a slow spell of the machine hits them all."""
    rng = random.Random(0)
    adapters = {"base": [], "identical": adapter_names(1), "distinct": adapter_names(workload.adapters)}
    # With prompts of the real length, since kernels are compiled for their shapes.
    warm_up = replace(workload.warm_up(), prompt_tokens=workload.prompt_tokens, new_tokens=4)
    for mix in mixes:
        serve(draw_requests(warm_up, adapters[mix], files.vocab_size, rng))
    speeds: Speeds = {mix: [] for mix in mixes}
    for _ in range(rounds):
        for mix in mixes:
            requests = draw_requests(workload, adapters[mix], files.vocab_size, rng)
            began = time.perf_counter()
            serve(requests)
            speeds[mix].append(workload.requests * workload.new_tokens / (time.perf_counter() - began))
            print(f"{mix}: {speeds[mix][-1]:.1f} tokens/s")  # for the log, should a later round crash
    return speeds
