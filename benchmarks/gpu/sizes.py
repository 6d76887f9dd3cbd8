"""All that differs between the real check and the toy one."""

from dataclasses import dataclass, replace

from benchmarks.models import Config
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Sizes:
    toy: bool
    device: str
    workload: Workload
    rounds: int
    steady_batches: int  # the requests of each stream under steady arrivals
    replays: int  # of each graph that is timed
    seconds: float  # for the whole check


FULL = Sizes(
    toy=False,
    device="cuda",
    workload=replace(WORKLOADS["P"], requests=32, concurrency=32, adapters=32),
    rounds=9,
    steady_batches=6,
    replays=21,
    seconds=460,  # Stopping a part that hangs, and the report, have the rest of 8 minutes.
)
TOY = Sizes(
    toy=True,
    device="cpu",
    workload=replace(WORKLOADS["toy"], requests=3, concurrency=3, prompt_tokens=8, new_tokens=3, adapters=3),
    rounds=1,
    steady_batches=2,
    replays=1,
    seconds=1800,  # Only against a hang: a slow machine must not fail it.
)


def projections(config: Config) -> dict[str, tuple[int, list[int]]]:
    """The inputs, and the columns of each part."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "qkv": (hidden, [hidden, kv, kv]),
        "o": (hidden, [hidden]),
        "gate_up": (hidden, [inner, inner]),
        "down": (inner, [hidden]),
    }
