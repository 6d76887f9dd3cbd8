"""The parts of the check, in order, and the time that each may take."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.checkpoints import DEFAULT_WORK_DIR, prepare_files
from benchmarks.gpu.lora import Timing, time_lora
from benchmarks.gpu.lorikeet_side import time_lorikeet
from benchmarks.gpu.parity import parity_arguments, smoke_arguments
from benchmarks.gpu.parts import OUT_OF_TIME, Part, run_function, run_python
from benchmarks.gpu.peft_side import time_peft
from benchmarks.gpu.quantized import time_quantized
from benchmarks.gpu.report import Report, format_report
from benchmarks.gpu.requirements import is_installed, versions
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.steps import time_steps
from benchmarks.gpu.vllm_side import time_vllm
from benchmarks.machine import GIB, describe_hardware

# Each part's name, and its deadline as a fraction of the whole time. What one leaves goes to the next, so the
# comparisons, on which no target depends, have little but what the others have left.
PARTS = {
    "smoke": ("Smoke test", 0.13),
    "files": ("Writing the model", 0.22),
    "steps": ("Steps and their profile", 0.39),
    "lorikeet": ("Lorikeet", 0.56),
    "parity": ("Parity tests", 0.86),
    "lora": ("LoRA kernels", 0.9),
    "quantized": ("Quantised kernels", 0.94),
    "peft": ("PEFT", 0.99),
    "vllm": ("vLLM", 1.0),
}


def run_check(sizes: Sizes, out: Path, began: float) -> Report:
    """The report is written again after each part, so a check that is cut short keeps its results."""
    for key in PARTS:
        (out / f"{key}.log").unlink(missing_ok=True)
    hardware = ("no GPU" if sizes.toy else _describe_gpu()) + f"; {describe_hardware()}"
    report = Report(sizes, hardware, versions())

    def run(
        key: str, work: list[str] | Callable[[], Any], judge: Callable[[Any], Any] = lambda part: part
    ) -> Any:
        name, fraction = PARTS[key]
        limits = out / f"{key}.log", began + fraction * sizes.seconds
        part = run_function(name, work, *limits) if callable(work) else run_python(name, work, *limits)
        report.parts[key], report.seconds = judge(part), time.monotonic() - began
        (out / "report.md").write_text(format_report(report), encoding="utf-8")
        return part.value

    run("smoke", smoke_arguments(sizes.toy))
    if files := run("files", partial(prepare_files, sizes.workload, DEFAULT_WORK_DIR)):
        run("steps", partial(time_steps, sizes, files))
        run("lorikeet", partial(time_lorikeet, sizes, files))
    run("parity", parity_arguments(sizes.toy))
    run("lora", partial(time_lora, sizes), _compared)
    run("quantized", partial(time_quantized, sizes), _compared)
    if files:
        run("peft", partial(time_peft, sizes, files), _optional)
    if files and is_installed("vllm") and not sizes.toy:
        run("vllm", partial(time_vllm, sizes, files), _optional)
    report.finished = True
    (out / "report.md").write_text(format_report(report), encoding="utf-8")
    return report


def _optional(part: Part[Any]) -> Part[Any]:
    return replace(part, excused=part.failure == OUT_OF_TIME)


def _compared(part: Part[list[Timing]]) -> Part[list[Timing]]:
    agrees = all(timing.agrees for timing in part.value or [])
    return _optional(part) if agrees else replace(part, failure="a method disagrees with float32")


def _describe_gpu() -> str:
    gpu = torch.cuda.get_device_properties(0)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}"
    )
