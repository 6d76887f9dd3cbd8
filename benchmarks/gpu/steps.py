"""Times single steps of the real model on the device, and profiles them by kernel."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import triton.testing
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.lora import device_seconds, host_seconds
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import shard_settings
from benchmarks.limits import bytes_read
from benchmarks.workloads import ModelFiles, adapter_names
from lorikeet_kernels.interface import Chunk, SamplingMetadata
from lorikeet_server.adapters.loader import AdapterLoader
from lorikeet_server.startup.loading import load_model

BASE, ADAPTED, MIXED = "decode, no adapter", "decode, an adapter for each row", "one row is a prompt instead"


@dataclass(frozen=True)
class Steps:
    milliseconds: dict[str, float]  # for each kind of step
    kernels: dict[
        str, list[tuple[str, int, float]]
    ]  # for each kind: a name, its launches, their microseconds
    base_bytes: float  # what a decode step without adapters must read
    peak_bandwidth: float | None  # bytes a second


def time_steps(sizes: Sizes, files: ModelFiles) -> Steps:
    """A step is its forward pass and greedy sampling. The mixed one is what steady arrivals are made of."""
    workload, model = sizes.workload, load_model(shard_settings(sizes, files))
    backend, loader = model.backend, AdapterLoader(model.partition, model.backend, files.model)
    folders = [files.adapter_root / name for name in adapter_names(workload.concurrency)]
    adapters = [
        backend.upload_adapter(loader.load(each, loader.check(each).size_bytes).packed) for each in folders
    ]
    context = workload.prompt_tokens + workload.new_tokens // 2  # a request's mean
    length, ids = context // backend.block_size + 1, itertools.count()
    tables = [list(itertools.islice(ids, length)) for _ in adapters]
    adapted = [
        Chunk([1], context, table, adapter, 1) for table, adapter in zip(tables, adapters, strict=True)
    ]
    prompt = Chunk([1] * workload.prompt_tokens, 0, tables[0], adapters[0], 1)
    batches = {
        BASE: [Chunk([1], context, table, None, 1) for table in tables],
        ADAPTED: adapted,
        MIXED: [*adapted[1:], prompt],
    }

    def step(chunks: list[Chunk]) -> None:
        backend.enqueue_sampling(model.compiled.forward(chunks), [SamplingMetadata()] * len(chunks))

    step([Chunk([1] * context, 0, table, None, 1) for table in tables])  # fills the KV cache
    clock, milliseconds, kernels = host_seconds if sizes.toy else device_seconds, {}, {}
    for name, chunks in batches.items():
        milliseconds[name] = 1000 * statistics.median(clock(partial(step, chunks), sizes.replays))
        print(f"{name}: {milliseconds[name]:.3f} ms")  # for the log, should the profiler crash
    for name, chunks in batches.items():  # afterwards, since a profiler slows later launches too
        kernels[name] = _profile(partial(step, chunks), backend.wait, sizes.toy)
    batch = replace(workload, requests=workload.concurrency, adapters=0)
    peak = None if sizes.toy else 1e9 * triton.testing.get_dram_gbps()
    return Steps(milliseconds, kernels, bytes_read(files.config, batch) / batch.new_tokens, peak)


def _profile(step: Callable[[], None], wait: Callable[[], None], toy: bool) -> list[tuple[str, int, float]]:
    """The longest first. Without a GPU, torch's operators stand in for the kernels."""
    with profile(activities=[ProfilerActivity.CPU if toy else ProfilerActivity.CUDA]) as profiler:
        step()
        wait()
    launches, microseconds = Counter[str](), Counter[str]()
    for event in profiler.events():
        if toy or event.device_type.name == "CUDA":
            launches[event.name] += 1
            microseconds[event.name] += event.time_range.elapsed_us()
    return [(name, launches[name], time) for name, time in microseconds.most_common()]
