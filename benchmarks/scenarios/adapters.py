"""W beside the peers, with more and more distinct adapters; draws the chart."""

from benchmarks.contestants.contestant import throughput
from benchmarks.contestants.llama import Llama
from benchmarks.contestants.peers import peers
from benchmarks.contestants.vllm import Vllm
from benchmarks.limits import speed_limit
from benchmarks.machine import has_bf16
from benchmarks.ratios import Ratio
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS

POINT = "Adapters"


def run(session: Session) -> list[Ratio]:
    from benchmarks.chart import draw_chart  # matplotlib is slow to import, and no other scenario needs it

    work, results = session.size(WORKLOADS["W"], WORKLOADS["toy"]), session.results
    files, every = session.prepare(work), str(work.adapters)
    rivals = peers(files, work)
    contestants = [
        session.lorikeet(files, work),
        Vllm(files, work, lora=False),
        session.lorikeet(files, work, "--quantize", "int8", name="lorikeet-int8"),
        session.lorikeet(files, work, "--quantize", "int4", name="lorikeet-int4"),
        Llama(files, work, four_bits=True),
        *rivals,
    ]
    points = session.size(["0", every, "1", "4", "16"], ["0", every])
    session.take_turns(contestants, points, throughput, on_request=["2", "8"], with_limits=True)

    note = "" if has_bf16() else " (vLLM in float32)"
    caption = (
        f"{work.model.rpartition('/')[2]}, in bfloat16 unless named{note}; {work.concurrency} streams, "
        f"{work.prompt_tokens} tokens in, {work.new_tokens} out\n{results.setting['hardware']}"
    )
    draw_chart(results, caption, [results.path.with_suffix(suffix) for suffix in (".svg", ".png")])

    ours, int8 = results.median("lorikeet", every), results.median("lorikeet-int8", every)
    name, best = results.best([rival.name for rival in rivals], every)
    return [
        Ratio(f"distinct to the best peer ({name})", ours, best, at_least=6),
        Ratio("distinct to vLLM with LoRA off", ours, results.median("vllm-no-lora", "0"), at_least=1.2),
        Ratio("distinct to our base", ours, results.median("lorikeet", "0"), at_least=0.85),
        Ratio("distinct to the machine's limit", ours, speed_limit(results, files.config, work)),
        Ratio("int8 to our bfloat16", int8, ours, at_least=1.4),
        Ratio(f"int8 to the best peer ({name})", int8, best),
        Ratio(
            "int4 to llama-server's 4-bit",
            results.median("lorikeet-int4", every),
            results.median("llama-4bit", every),
        ),
    ]
