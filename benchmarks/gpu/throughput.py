"""How every contestant is timed."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks.gpu.sizes import Sizes
from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet.commands.bench.traffic import Request, draw_requests
from lorikeet_proto.shard_pb2 import Settings
from lorikeet_router.config.model import DEFAULT_GRAPH_SIZES

DTYPE = "bfloat16"
MIXES = ("base", "identical", "distinct")

Speeds = dict[str, list[float]]  # for each mix, each round's output tokens a second


@dataclass(frozen=True)
class Throughput:
    speeds: Speeds
    details: str


def shard_settings(sizes: Sizes, files: ModelFiles) -> Settings:
    return Settings(
        model_folder=str(files.model),
        dtype=DTYPE,
        device=sizes.device,
        kernels="gpu",
        shards=1,
        batch_size=sizes.workload.concurrency,
        cuda_memory_fraction=1,
        graph_sizes=DEFAULT_GRAPH_SIZES,
        prefill_tokens=sizes.workload.concurrency * sizes.workload.prompt_tokens,
    )


def measure(
    serve: Callable[[list[Request]], None],
    files: ModelFiles,
    workload: Workload,
    mixes: Sequence[str],
    rounds: int,
    staggered: bool = False,
) -> Speeds:
    """The mixes take turns, so that a slow spell of the machine hits them all.

    With `staggered`, the first requests of the streams have different lengths, so that they end in turn.
    """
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
            for index in range(workload.concurrency * staggered):
                tokens = 1 + index * workload.new_tokens // workload.concurrency
                requests[index] = replace(requests[index], new_tokens=tokens)
            began = time.perf_counter()
            serve(requests)
            speeds[mix].append(sum(each.new_tokens for each in requests) / (time.perf_counter() - began))
            print(f"{mix}: {speeds[mix][-1]:.1f} tokens/s")  # for the log, should a later round crash
    return speeds
