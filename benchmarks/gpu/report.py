"""The check's results, as Markdown."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.checkpoints import LORA_RANK
from benchmarks.gpu import quantized
from benchmarks.gpu.lora import METHODS, TOLERANCE, Timing
from benchmarks.gpu.parts import Part
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.steps import ADAPTED, BASE, Steps
from benchmarks.gpu.throughput import DTYPE
from lorikeet.commands.bench.table import markdown_table

# The targets, which are set for an H100.
MOST_ADDED_MS, LEAST_BANDWIDTH_SHARE = 0.7, 0.7
PROFILED_KERNELS = 15  # for each kind of step
LOG_LINES = 25  # of a part that failed
TOY_NOTICE = (
    "**This was a toy run under Triton's interpreter. It shows only that the check works: "
    "its times mean nothing, and it judges no target.**"
)


@dataclass
class Report:
    sizes: Sizes
    hardware: str
    versions: dict[str, str]
    parts: dict[str, Part[Any]] = field(default_factory=dict)  # those that have ended
    seconds: float = 0
    finished: bool = False

    @property
    def failures(self) -> list[Part[Any]]:
        return [part for part in self.parts.values() if part.failure and not part.excused]

    def value(self, key: str) -> Any:
        return self.parts[key].value if key in self.parts else None


def format_report(report: Report) -> str:
    failed = ", ".join(part.name for part in report.failures)
    rows = [
        [part.name, _result(part), f"{part.seconds:.0f} s", part.log.name] for part in report.parts.values()
    ]
    paragraphs = [
        "# GPU check",
        *([TOY_NOTICE] if report.sizes.toy else []),
        *([] if report.finished else ["**The check has not finished. These are its results so far.**"]),
        (f"**Failed: {failed}.**" if failed else "No part failed.") + f" It took {report.seconds:.0f} s.",
        f"Hardware: {report.hardware}.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report.versions.items()) + ".",
        _table(["Part", "Result", "Time", "Log"], rows),
        *targets(report.value("steps")),
        *_steps(report),
        *_throughput(report),
        *_lora(report),
        *_quantized(report),
        *(paragraph for part in report.failures for paragraph in _failure(part)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _result(part: Part[Any]) -> str:
    counts = re.findall(r"^(\d+ [a-z]+.*) in [\d.]+s", _read(part), re.MULTILINE)  # pytest's last line
    return (part.failure or "ok") + (f": {counts[-1]}" if counts else "")


def targets(steps: Steps | None) -> list[str]:
    if not steps or not steps.peak_bandwidth:
        return []
    added = steps.milliseconds[ADAPTED] - steps.milliseconds[BASE]
    share = 1000 * steps.base_bytes / steps.milliseconds[BASE] / steps.peak_bandwidth
    verdict = {True: "met", False: "**missed**"}
    rows = [
        [f"The adapters add at most {MOST_ADDED_MS} ms", f"{added:.2f} ms", verdict[added <= MOST_ADDED_MS]],
        [
            f"Without adapters, it reaches {LEAST_BANDWIDTH_SHARE:.0%} of memory bandwidth",
            f"{share:.1%} of {steps.peak_bandwidth / 1e9:.0f} GB/s",
            verdict[share >= LEAST_BANDWIDTH_SHARE],
        ],
    ]
    return ["## Targets", _table(["A decode step on an H100", "Measured", "Verdict"], rows)]


def _steps(report: Report) -> list[str]:
    steps: Steps | None = report.value("steps")
    if not steps:
        return []
    paragraphs = [
        "## Steps",
        f"The forward pass and greedy sampling for {report.sizes.workload.concurrency} sequences. "
        "Each time is a median, and a profile is of one step. Under steady arrivals, most have a prompt.",
    ]
    for name, kernels in steps.kernels.items():
        rest = kernels[PROFILED_KERNELS:]
        others = (
            [("all others", sum(each[1] for each in rest), sum(each[2] for each in rest))] if rest else []
        )
        rows = [
            [f"`{kernel[:70]}`", str(launches), f"{microseconds:.0f}"]
            for kernel, launches, microseconds in kernels[:PROFILED_KERNELS] + others
        ]
        paragraphs += [
            f"### {name}: {steps.milliseconds[name]:.2f} ms",
            _table(["Kernel", "Launches", "Microseconds"], rows),
        ]
    return paragraphs


def _timings(timings: list[Timing] | None, batch: str, methods: Sequence[str]) -> str:
    rows = []
    for timing in timings or []:
        errors = ", ".join(f"{error:.2%}" for error in timing.errors)
        times = [f"{microseconds:.1f}" for microseconds in timing.microseconds]
        rows.append([timing.batch, timing.projection, *times, errors, "yes" if timing.agrees else "**no**"])
    return _table([batch, "Projection", *methods, "Errors", "Agree"], rows)


def _lora(report: Report) -> list[str]:
    return [
        "## LoRA kernels",
        f"Microseconds for one projection's shrink and expand, at {report.sizes.workload.model}'s shapes and "
        f"rank {LORA_RANK}, in {DTYPE}. On a GPU each method is one CUDA graph over all blocks, timed with "
        "events. The loop takes two products for each adapter, and `bmm` gathers A and B for each sequence. "
        f"They agree if no row of any of them is more than {TOLERANCE:.0%} from the result in float32.",
        _timings(report.value("lora"), "Batch", METHODS),
    ]


def _quantized(report: Report) -> list[str]:
    return [
        "## Quantised kernels",
        "Microseconds for one projection's base product, timed in the same way, with the preparing of its "
        "inputs. Each is compared with the product in float32 of the weights that it holds.",
        _timings(report.value("quantized"), "Rows", quantized.METHODS),
    ]


def _throughput(report: Report) -> list[str]:
    workload, rows, notes = report.sizes.workload, [], []
    for part in (report.parts[key] for key in ("lorikeet", "peft", "vllm") if key in report.parts):
        if part.value:
            notes.append(f"- {part.name}: {part.value.details}.")
            for mix, speeds in part.value.speeds.items():
                median, span = f"{statistics.median(speeds):.1f}", f"{min(speeds):.1f} to {max(speeds):.1f}"
                rows.append([part.name, mix, median, span, str(len(speeds))])
    if "vllm" not in report.parts:
        notes.append("- vLLM: not run. It takes part where it is installed, on a GPU.")
    return [
        "## Throughput",
        f"{workload.model} with random weights, in {DTYPE}: {workload.concurrency} streams, "
        f"{workload.prompt_tokens} tokens in and {workload.new_tokens} out, with no adapter (`base`), one "
        f"(`identical`) and {workload.adapters} (`distinct`). Tokens/s is output tokens over the whole time, "
        "prefill included: the median of the rounds. All requests arrive at once, except in the `steady` "
        "mixes, where the streams end in turn and each then sends its next request. "
        "**HTTP and text are excluded** for every contestant; "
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
