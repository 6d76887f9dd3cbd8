"""What is measured: the workloads, the adapter mixes and their requests."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXES = ("base", "identical", "distinct")
WARM_UP_TOKENS = 4


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""


@dataclass(frozen=True)
class Workload:
    model: str  # A hub id, or a key of `checkpoints.RANDOM_MODELS`.
    requests: int
    concurrency: int
    prompt_tokens: int
    new_tokens: int
    adapters: int

    def warm_up(self) -> "Workload":
        """A full batch that reaches every adapter, so that no timed request waits for a load."""
        return replace(self, requests=max(self.concurrency, self.adapters), new_tokens=WARM_UP_TOKENS)


WORKLOADS = {
    "W": Workload(SMOLLM2, requests=64, concurrency=32, prompt_tokens=128, new_tokens=64, adapters=32),
    "W1": Workload(SMOLLM2, requests=8, concurrency=1, prompt_tokens=128, new_tokens=64, adapters=1),
    "P": Workload("phi-3-mini", requests=16, concurrency=16, prompt_tokens=64, new_tokens=32, adapters=16),
    "toy": Workload("phi-3-toy", requests=8, concurrency=4, prompt_tokens=24, new_tokens=8, adapters=4),
}


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    adapter_root: Path
    vocab_size: int


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    adapter: str | None


def adapter_names(workload: Workload, mix: str) -> list[str]:
    count = {"base": 0, "identical": 1, "distinct": workload.adapters}[mix]
    return [f"a{index}" for index in range(count)]


def draw_requests(workload: Workload, mix: str, vocab_size: int, rng: random.Random) -> list[Request]:
    """Request i goes to adapter i mod n. Every call draws new prompts, so no prefix cache can help."""
    adapters = adapter_names(workload, mix)
    ordinary_tokens = range(32, vocab_size)  # These models keep their special tokens at the start.
    return [
        Request(
            prompt=rng.choices(ordinary_tokens, k=workload.prompt_tokens),
            new_tokens=workload.new_tokens,
            adapter=adapters[index % len(adapters)] if adapters else None,
        )
        for index in range(workload.requests)
    ]
