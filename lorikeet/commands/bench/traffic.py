"""The benchmark's traffic: preset workloads, each request's adapter, and arrival times."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

FIRST_ORDINARY_ID = 100  # many models keep their special tokens below it


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    prompt_tokens: int
    new_tokens: int
    adapters: int

    def warm_up(self) -> Self:
        """Return a batch of short requests that loads every adapter before the timed run."""
        requests = max(self.concurrency, self.adapters)
        return replace(self, requests=requests, prompt_tokens=min(self.prompt_tokens, 8), new_tokens=2)


LOADS = {
    "W": Load(requests=64, concurrency=32, prompt_tokens=128, new_tokens=64, adapters=32),
    "W1": Load(requests=8, concurrency=1, prompt_tokens=128, new_tokens=64, adapters=1),
    "L": Load(requests=4, concurrency=4, prompt_tokens=2048, new_tokens=32, adapters=4),
    "P": Load(requests=16, concurrency=16, prompt_tokens=64, new_tokens=32, adapters=16),
}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    adapter: str | None
    ignore_end: bool = True


def draw_requests(
    load: Load, adapters: Sequence[str], vocab_size: int, rng: random.Random, zipf: float | None = None
) -> list[Request]:
    """Draw requests with random prompts, so that no prefix cache can help.

    Adapters are used in turn or, given `zipf`, the k-th with a probability proportional to k^-zipf.
    """
    chosen: Sequence[str | None]
    if not adapters:
        chosen = [None] * load.requests
    elif zipf is None:
        chosen = [adapters[index % len(adapters)] for index in range(load.requests)]
    else:
        chosen = rng.choices(adapters, [k**-zipf for k in range(1, len(adapters) + 1)], k=load.requests)
    ids = range(FIRST_ORDINARY_ID, vocab_size)
    return [Request(rng.choices(ids, k=load.prompt_tokens), load.new_tokens, adapter) for adapter in chosen]


def poisson_arrivals(count: int, per_second: float, rng: random.Random) -> list[float]:
    """Return arrival times, in seconds after the first."""
    return list(itertools.accumulate((rng.expovariate(per_second) for _ in range(count - 1)), initial=0.0))
