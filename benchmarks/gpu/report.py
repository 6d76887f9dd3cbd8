"""The check's results, as Markdown."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.checkpoints import LORA_RANK
from benchmarks.gpu import quantized
from benchmarks.gpu.lora import METHODS, TOLERANCE, Timing
from benchmarks.gpu.parts import Part
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import DTYPE, Throughput
from benchmarks.workloads import ModelFiles
from lorikeet.commands.bench.table import markdown_table

# Lorikeet's `distinct` is to reach at least this many times that contestant's figure for that mix.
TARGETS = [(0.92, "Lorikeet", "base"), (12, "PEFT", "distinct")]
LOG_LINES = 25  # of a part that failed
TOY_NOTICE = (
    "**This was a toy run under Triton's interpreter. It shows only that the check works: "
    "its times mean nothing, and it judges no target.**"
)


@dataclass(frozen=True)
class Report:
    sizes: Sizes
    hardware: str
    versions: dict[str, str]
    seconds: float
    parity: Part[None]
    lora: Part[list[Timing]]
    quantized: Part[list[Timing]]
    files: Part[ModelFiles]
    contestants: list[Part[Throughput]]

    @property
    def parts(self) -> list[Part[Any]]:
        return [self.parity, self.lora, self.quantized, self.files, *self.contestants]

    @property
    def failures(self) -> list[Part[Any]]:
        return [part for part in self.parts if part.failure]


def format_report(report: Report) -> str:
    failed = ", ".join(part.name for part in report.failures)
    rows = [
        [part.name, part.failure or "ok", f"{part.seconds:.0f} s", part.log.name] for part in report.parts
    ]
    paragraphs = [
        "# GPU check",
        *([TOY_NOTICE] if report.sizes.toy else []),
        (f"**Failed: {failed}.**" if failed else "No part failed.") + f" It took {report.seconds:.0f} s.",
        f"Hardware: {report.hardware}.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report.versions.items()) + ".",
        _table(["Part", "Result", "Time", "Log"], rows),
        *([] if report.sizes.toy else _targets(report.contestants)),
        *_parity(report),
        *_lora(report),
        *_quantized(report),
        *_throughput(report),
        *(paragraph for part in report.failures for paragraph in _failure(part)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _targets(contestants: list[Part[Throughput]]) -> list[str]:
    medians = {
        (part.name, mix): statistics.median(speeds)
        for part in contestants
        if part.value
        for mix, speeds in part.value.speeds.items()
    }
    rows = []
    for least, contestant, mix in TARGETS:
        ours, theirs = medians.get(("Lorikeet", "distinct")), medians.get((contestant, mix))
        cells = ["", "not measured"]
        if ours and theirs:
            cells = [f"{ours / theirs:.3f}", "met" if ours / theirs >= least else "**missed**"]
        rows.append([f"{contestant}'s `{mix}`", str(least), *cells])
    return ["## Targets", _table(["Lorikeet's `distinct` over", "At least", "Measured", "Verdict"], rows)]


def _parity(report: Report) -> list[str]:
    counts = re.findall(r"^\d+ [a-z]+.* in [\d.]+s", _read(report.parity), re.MULTILINE)
    which = "A few of the tests" if report.sizes.toy else "The tests"
    return [
        "## 1. Parity",
        f"{which} of the GPU back end, with graphs on and off: {counts[-1] if counts else 'no result'}.",
    ]


def _timings(part: Part[list[Timing]], batch: str, methods: Sequence[str]) -> str:
    rows = []
    for timing in part.value or []:
        errors = ", ".join(f"{error:.2%}" for error in timing.errors)
        times = [f"{microseconds:.1f}" for microseconds in timing.microseconds]
        rows.append([timing.batch, timing.projection, *times, errors, "yes" if timing.agrees else "**no**"])
    return _table([batch, "Projection", *methods, "Errors", "Agree"], rows)


def _lora(report: Report) -> list[str]:
    return [
        "## 2. LoRA kernels",
        f"Microseconds for one projection's shrink and expand, at {report.sizes.workload.model}'s shapes and "
        f"rank {LORA_RANK}, in {DTYPE}. On a GPU each method is one CUDA graph over all blocks, timed with "
        "events. The loop takes two products for each adapter, and `bmm` gathers A and B for each sequence. "
        f"They agree if no row of any of them is more than {TOLERANCE:.0%} from the result in float32.",
        _timings(report.lora, "Batch", METHODS),
    ]


def _quantized(report: Report) -> list[str]:
    return [
        "## 3. Quantised kernels",
        "Microseconds for one projection's base product, timed in the same way, with the preparing of its "
        "inputs. Each is compared with the product in float32 of the weights that it holds.",
        _timings(report.quantized, "Rows", quantized.METHODS),
    ]


def _throughput(report: Report) -> list[str]:
    workload, rows, notes = report.sizes.workload, [], []
    for part in report.contestants:
        if part.value:
            notes.append(f"- {part.name}: {part.value.details}.")
            for mix, speeds in part.value.speeds.items():
                median, span = f"{statistics.median(speeds):.1f}", f"{min(speeds):.1f} to {max(speeds):.1f}"
                rows.append([part.name, mix, median, span, str(len(speeds))])
    if all(part.name != "vLLM" for part in report.contestants):
        notes.append("- vLLM: not run. It takes part where it is installed, on a GPU.")
    return [
        "## 4. Throughput",
        f"{workload.model} with random weights, in {DTYPE}: {workload.concurrency} streams, "
        f"{workload.prompt_tokens} tokens in and {workload.new_tokens} out, with no adapter (`base`), one "
        f"(`identical`) and {workload.adapters} (`distinct`). Tokens/s is output tokens over the whole time, "
        "prefill included: the median of the rounds. **HTTP and text are excluded** for every contestant; "
        "Lorikeet runs as its router's engine and a shard process.",
        _table(["Contestant", "Mix", "Tokens/s", "Range", "Rounds"], rows),
        "\n".join(notes),
    ]


def _failure(part: Part[Any]) -> list[str]:
    lines = _read(part).splitlines()[-LOG_LINES:]
    return [
        f"## {part.name}: {part.failure}",
        f"The end of {part.log.name}:",
        "\n".join(f"    {line}" for line in lines),
    ]


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(markdown_table([head, *rows])) if rows else "Nothing was measured."


def _read(part: Part[Any]) -> str:
    return part.log.read_text(encoding="utf-8", errors="replace")
