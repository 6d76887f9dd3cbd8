"""A hybrid or a mixture of experts with 16 adapters, against the machine's limit and PEFT.

--workload is hybrid or moe. The adapters of a mixture of experts are on its experts too.
"""

from benchmarks.contestants.contestant import throughput
from benchmarks.contestants.peft import Peft
from benchmarks.contestants.vllm import Vllm
from benchmarks.limits import speed_limit
from benchmarks.ratios import Ratio
from benchmarks.session import Session

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    work, results = session.workload("hybrid", toy="moe-toy"), session.results
    files, every = session.prepare(work), str(work.adapters)
    rivals = [Peft(files, work, "bfloat16"), Vllm(files, work, lora=True)]
    session.take_turns(
        [session.lorikeet(files, work), *rivals], [every], throughput, on_request=["0"], with_limits=True
    )

    ours = results.median("lorikeet", every)
    return [
        Ratio(
            "adapters to the machine's limit", ours, speed_limit(results, files.config, work), at_least=0.5
        ),
        Ratio("adapters to transformers with PEFT", ours, results.median("peft", every), at_least=4),
        Ratio("adapters to vLLM", ours, results.median("vllm", every)),
    ]
