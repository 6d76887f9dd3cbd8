"""The standard loads, each with its model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lorikeet.commands.bench.traffic import LOADS, Load

Config = dict[str, Any]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload(Load):
    model: str  # A hub id, or a key of `checkpoints.RANDOM_MODELS`.


WORKLOADS = {
    "W": Workload(**asdict(LOADS["W"]), model=SMOLLM2),
    "W1": Workload(**asdict(LOADS["W1"]), model=SMOLLM2),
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

    def adapter_bytes(self, count: int) -> int:
        """Of the first adapters' weights on disk."""
        files = (self.adapter_root / name / "adapter_model.safetensors" for name in adapter_names(count))
        return sum(file.stat().st_size for file in files)


def adapter_names(count: int) -> list[str]:
    return [f"a{index}" for index in range(count)]
