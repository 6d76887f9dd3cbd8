"""The machine's bandwidth and arithmetic, and the speeds that they allow W, W1 and P."""

from benchmarks.checkpoints import model_config
from benchmarks.contestants.contestant import throughput
from benchmarks.limits import speed_limit
from benchmarks.ratios import Ratio
from benchmarks.results import format_number
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = ""


def run(session: Session) -> list[Ratio]:
    session.take_turns([], [], throughput, with_limits=True)
    for name in session.size(["W", "W1", "P"], ["toy"]):
        limit = speed_limit(session.results, model_config(WORKLOADS[name].model), WORKLOADS[name])
        print(f"{name} distinct in bfloat16 can't pass {format_number(limit)} tokens a second.")
    return []
