"""What the machine can do at most, and what that allows a workload."""

import json
import math
import os
import shlex
import subprocess
from pathlib import Path

from benchmarks.checkpoints import LORA_RANK, lora_targets
from benchmarks.machine import usable_cores
from benchmarks.models import Config, kv_values, spec_of
from benchmarks.results import Figures, Results
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Load
from lorikeet_kernels.interface import slot_bytes
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.modules import ExpertsModule
from lorikeet_server.model.spec import LinearSpec, ModelSpec
from lorikeet_server.model.weight_names import FUSED_EXPERTS

MACHINE = "machine"  # its name among the contestants
BANDWIDTH = "read GB/s"


def measure_limits(work_dir: Path) -> Figures:
    """Built each time, because the folder may have come from another processor."""
    work_dir.mkdir(parents=True, exist_ok=True)
    program, source = work_dir / "limits", Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    try:
        subprocess.check_call([*shlex.split(os.environ.get("CXX", "c++")), *flags, source, "-o", program])
        return dict(json.loads(subprocess.check_output([program, str(len(usable_cores()))])))
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"The machine's limits can't be measured: {error}") from error


def speed_limit(results: Results, config: Config, load: Load) -> float | None:
    """Output tokens a second in bfloat16, were arithmetic and reading to overlap perfectly."""
    if not (rounds := results.of(MACHINE, "")):
        return None
    # Where the processor has no bfloat16 product, or a slow one, the kernels can use float32's.
    kinds = {"float32 Gop/s", "bfloat16 Gop/s"} & set(rounds[0].figures)
    arithmetic = max(results.median(MACHINE, "", kind) or 0 for kind in kinds)
    bandwidth = results.median(MACHINE, "", BANDWIDTH) or math.inf
    seconds = max(operations(config, load) / arithmetic, bytes_read(config, load) / bandwidth) / 1e9
    return load.requests * load.new_tokens / seconds


def operations(config: Config, load: Load) -> float:
    """Multiplications and additions in the linear layers, the adapters and attention."""
    spec = spec_of(config)
    rows = load.prompt_tokens + load.new_tokens - 1  # the last token isn't fed back
    linear = rows * (spec.active_parameters + _adapter_weights(spec, 1) * bool(load.adapters))
    attention = sum(each.heads * each.head_size for each in spec.attentions) * rows * (rows + 1)
    return float(2 * load.requests * (linear + attention + load.new_tokens * spec.head.size))


def bytes_read(config: Config, load: Load, weight_bytes: float = 2) -> float:
    """In the fewest steps that there can be: each reads the model, and its streams' adapters, KV and state.

    Only the experts that a step chooses count, if each is as likely as any other.
    """
    spec, steps = spec_of(config), math.ceil(load.requests / load.concurrency) * load.new_tokens
    layers = sum(
        each.size * _share(spec, each, load.concurrency)
        for parts in spec.projections.values()
        for each in parts
    )
    adapters = min(load.adapters, load.concurrency)
    adapter_bytes = 2 * adapters * _adapter_weights(spec, load.concurrency / (adapters or 1))
    kv = 2 * kv_values(spec) * (load.prompt_tokens + load.new_tokens / 2)
    state = slot_bytes(Partition(spec).state_shapes().values())
    step_bytes = weight_bytes * (layers + spec.head.size) + adapter_bytes
    return float(steps * step_bytes + load.requests * load.new_tokens * (kv + state))


def _share(spec: ModelSpec, linear: LinearSpec, rows: float) -> float:
    """The part of a linear layer that so many rows use."""
    experts = spec.layers[linear.layer or 0].experts
    return 1 - (1 - experts.routing.top_k / experts.count) ** rows if experts and linear.experts else 1


def _adapter_weights(spec: ModelSpec, rows: float) -> float:
    """How many of one adapter's weights so many rows use."""
    layers = [
        layer
        for module in lora_targets(spec).values()
        for layer in (
            map(module.part, FUSED_EXPERTS.values()) if isinstance(module, ExpertsModule) else [module]
        )
    ]
    return LORA_RANK * sum(
        sum(each.features) * (each.linears[0].experts or 1) * _share(spec, each.linears[0], rows)
        for each in layers
    )
