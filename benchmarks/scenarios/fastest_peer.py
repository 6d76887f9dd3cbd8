"""Lorikeet with a different adapter on each stream, against the fastest servers with none.

--workload is W, W1, L or W-phi.
"""

from benchmarks.contestants.contestant import throughput
from benchmarks.contestants.lorikeet import ALL_INT8
from benchmarks.contestants.openvino import OpenVino
from benchmarks.contestants.pace import Pace
from benchmarks.contestants.vllm import Vllm
from benchmarks.limits import speed_limit
from benchmarks.ratios import Ratio
from benchmarks.session import Session

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work, results = session.workload("W"), session.results
    files, every = session.prepare(work), str(work.adapters)
    rivals = [OpenVino(files, work), Pace(files, work), Vllm(files, work, lora=False)]
    small_adapters = session.lorikeet(files, work, "--adapter-dtype", "int8", name="lorikeet-int8-adapters")
    all_int8 = session.lorikeet(files, work, *ALL_INT8, name="lorikeet-all-int8")
    small_adapters.only_point = all_int8.only_point = every
    contestants = [
        session.lorikeet(files, work),
        small_adapters,
        all_int8,
        *rivals,
        OpenVino(files, work, "int8"),
    ]
    session.take_turns(contestants, [every, "0"], throughput, with_limits=True)

    ours, base, int8 = (
        results.median(*key) for key in [("lorikeet", every), ("lorikeet", "0"), (all_int8.name, every)]
    )
    name, best = results.best([rival.name for rival in rivals], "0")
    return [
        Ratio(f"adapters to the fastest peer with none ({name})", ours, best, at_least=1.3),
        Ratio("adapters to our speed with none", ours, base),
        Ratio(
            "int8 adapters to our speed with none",
            results.median(small_adapters.name, every),
            base,
            at_least=0.9,
        ),
        Ratio("adapters to the machine's limit", ours, speed_limit(results, files.config, work)),
        Ratio("all in int8 to our bfloat16", int8, ours, at_least=1.7),
        Ratio("all in int8 to OpenVINO in int8", int8, results.median("openvino-int8", "0"), at_least=1.3),
    ]
