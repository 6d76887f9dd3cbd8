"""A hybrid or a mixture of experts with 16 adapters, against the machine's limit and PEFT.

--workload is hybrid or moe. The adapters of a mixture of experts are on its experts too.
"""

import random
from dataclasses import replace

from benchmarks.contestants.contestant import Contestant, throughput
from benchmarks.contestants.peft import Peft
from benchmarks.contestants.vllm import Vllm
from benchmarks.limits import speed_limit
from benchmarks.models import spec_of
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work, results = session.workload("hybrid", toy="moe-toy"), session.results
    files, every = session.prepare(work), str(work.adapters)
    peft = Peft(files, work, "bfloat16")
    if any(layer.experts for layer in spec_of(files.config).layers):
        # PEFT can't mix adapters on experts in a batch, so it serves the requests one by one. One is timed.
        peft.workload = replace(work, requests=1, concurrency=1, adapters=1)
    rivals = [peft, Vllm(files, work, lora=True)]
    session.take_turns(
        [session.lorikeet(files, work), *rivals], [every], _throughput, on_request=["0"], with_limits=True
    )

    ours = results.median("lorikeet", every)
    return [
        Ratio(
            "adapters to the machine's limit", ours, speed_limit(results, files.config, work), at_least=0.5
        ),
        Ratio("adapters to transformers with PEFT", ours, results.median("peft", every), at_least=4),
        Ratio("adapters to vLLM", ours, results.median("vllm", every)),
    ]


def _throughput(contestant: Contestant, point: str, rng: random.Random) -> Figures:
    return throughput(contestant, str(min(int(point), contestant.workload.adapters)), rng)
