"""The standard loads, each with its model."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.machine import GIB
from benchmarks.models import Config, kv_values, spec_of
from lorikeet.commands.bench.traffic import LOADS, Load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload(Load):
    model: str  # A hub id, or a key of `models.RANDOM_MODELS`.


WORKLOADS = {
    "W": Workload(**asdict(LOADS["W"]), model=SMOLLM2),
    "W1": Workload(**asdict(LOADS["W1"]), model=SMOLLM2),
    "L": Workload(**asdict(LOADS["L"]), model=SMOLLM2),
    "W-phi": Workload(**asdict(LOADS["W"]), model="microsoft/phi-1_5"),
    "hybrid": Workload(**asdict(LOADS["P"]), model="qwen3.5-0.8b"),
    "moe": Workload(**asdict(LOADS["P"]), model="moe-1b"),
    "P": Workload(**asdict(LOADS["P"]), model="phi-3-mini"),
    "toy": Workload(requests=8, concurrency=4, prompt_tokens=24, new_tokens=8, adapters=4, model="phi-3-toy"),
}


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    adapter_root: Path
    config: Config

    @property
    def vocab_size(self) -> int:
        return int(self.config["vocab_size"])

    def cache_gib(self, work: Workload, value_bytes: int = 2, context: int = 0) -> int:
        """A peer's KV cache, for all streams or one context. A quarter is spare, for its blocks' rounding."""
        tokens = max(context, work.concurrency * (work.prompt_tokens + work.new_tokens))
        return math.ceil(1.25 * tokens * kv_values(spec_of(self.config)) * value_bytes / GIB)

    def adapter_bytes(self, count: int) -> int:
        """Of the first adapters' weights on disk."""
        files = (self.adapter_root / name / "adapter_model.safetensors" for name in adapter_names(count))
        return sum(file.stat().st_size for file in files)


def adapter_names(count: int) -> list[str]:
    return [f"a{index}" for index in range(count)]
