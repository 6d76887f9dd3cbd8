"""The parts of the check, in order, and the time that each may take."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.checkpoints import DEFAULT_WORK_DIR, prepare_files
from benchmarks.gpu.lora import Timing, time_lora
from benchmarks.gpu.lorikeet_side import time_lorikeet
from benchmarks.gpu.parity import parity_arguments
from benchmarks.gpu.parts import Part, run_function, run_python
from benchmarks.gpu.peft_side import time_peft
from benchmarks.gpu.quantized import time_quantized
from benchmarks.gpu.report import Report
from benchmarks.gpu.requirements import is_installed, versions
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.vllm_side import time_vllm
from benchmarks.machine import GIB, describe_hardware

# Each part's deadline, as a fraction of the whole time. What one leaves goes to the next, so vLLM,
# on which no target depends, has little but what all others have left.
DEADLINES = {
    "parity": 0.42,
    "lora": 0.49,
    "quantized": 0.55,
    "files": 0.61,
    "lorikeet": 0.77,
    "peft": 0.98,
    "vllm": 1.0,
}


def run_check(sizes: Sizes, out: Path, began: float) -> Report:
    def limits(key: str) -> tuple[Path, float]:
        return out / f"{key}.log", began + DEADLINES[key] * sizes.seconds

    for key in DEADLINES:
        limits(key)[0].unlink(missing_ok=True)
    hardware = ("no GPU" if sizes.toy else _describe_gpu()) + f"; {describe_hardware()}"

    parity = run_python("Parity tests", parity_arguments(sizes.toy), *limits("parity"))

    lora = _agreed(run_function("LoRA kernels", partial(time_lora, sizes), *limits("lora")))
    quantized = _agreed(
        run_function("Quantised kernels", partial(time_quantized, sizes), *limits("quantized"))
    )

    write = partial(prepare_files, sizes.workload, DEFAULT_WORK_DIR)
    files = run_function("Writing the model", write, *limits("files"))
    sides = {"Lorikeet": time_lorikeet, "PEFT": time_peft}
    if is_installed("vllm") and not sizes.toy:
        sides["vLLM"] = time_vllm
    contestants = [
        run_function(name, partial(side, sizes, files.value), *limits(name.lower()))
        for name, side in sides.items()
        if files.value
    ]
    seconds = time.monotonic() - began
    return Report(sizes, hardware, versions(), seconds, parity, lora, quantized, files, contestants)


def _agreed(part: Part[list[Timing]]) -> Part[list[Timing]]:
    agrees = all(timing.agrees for timing in part.value or [])
    return part if agrees else replace(part, failure="a method disagrees with float32")


def _describe_gpu() -> str:
    gpu = torch.cuda.get_device_properties(0)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}"
    )
