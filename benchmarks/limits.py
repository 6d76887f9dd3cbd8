"""What the machine can do at most, and what that allows a workload."""

import json
import math
import os
import shlex
import subprocess
from pathlib import Path

from benchmarks.checkpoints import LORA_RANK, linear_shapes
from benchmarks.machine import usable_cores
from benchmarks.results import Figures, Results
from benchmarks.workloads import Config
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Load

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
    rows = load.prompt_tokens + load.new_tokens - 1  # the last token isn't fed back
    linear = rows * (_block_weights(config) + _adapter_weights(config) * bool(load.adapters))
    attention = config["num_hidden_layers"] * config["hidden_size"] * rows * (rows + 1)  # scores and values
    return float(2 * load.requests * (linear + attention + load.new_tokens * _head_weights(config)))


def bytes_read(config: Config, load: Load, weight_bytes: float = 2) -> float:
    """In the fewest steps that there can be: each reads the model, and its streams' adapters and KV."""
    steps = math.ceil(load.requests / load.concurrency) * load.new_tokens
    weights = weight_bytes * (_block_weights(config) + _head_weights(config))
    adapters = 2 * _adapter_weights(config) * min(load.adapters, load.concurrency)
    kv_width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    kv = 2 * 2 * config["num_hidden_layers"] * kv_width * (load.prompt_tokens + load.new_tokens / 2)
    return float(steps * (weights + adapters) + load.requests * load.new_tokens * kv)


def _block_weights(config: Config) -> int:
    return int(config["num_hidden_layers"]) * sum(map(math.prod, linear_shapes(config).values()))


def _adapter_weights(config: Config) -> int:
    return int(config["num_hidden_layers"]) * LORA_RANK * sum(map(sum, linear_shapes(config).values()))


def _head_weights(config: Config) -> int:
    return int(config["vocab_size"] * config["hidden_size"])
