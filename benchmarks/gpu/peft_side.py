"""The CPU benchmark's PEFT side, on the device."""

from functools import partial

from benchmarks.contestants.peft import generate, load_model
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import DTYPE, Throughput, measure
from benchmarks.workloads import ModelFiles, adapter_names

ROUNDS = 1  # Each token takes a Python loop over all adapters in all layers, so a round is long.


def time_peft(sizes: Sizes, files: ModelFiles) -> Throughput:
    workload = sizes.workload
    model = load_model(files, adapter_names(workload.adapters), DTYPE, sizes.device)
    serve = partial(generate, model, batch_size=workload.concurrency, is_mixed=True)
    speeds = measure(serve, files, workload, ["distinct"], ROUNDS)
    return Throughput(speeds, f"a static batch with `adapter_names`, on {model.device}")
