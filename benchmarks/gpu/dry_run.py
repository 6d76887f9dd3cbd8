"""`make gpu-dry-run`: what the host does in a GPU step of Phi-3-mini, counted and timed without a GPU.

The real model runner and back end run on meta tensors. Triton binds and specialises each launch as it would
on an H100, and only compiling and launching are stubs. So the times lack the driver's share of each launch.
Run it without TRITON_INTERPRET.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from benchmarks.checkpoints import LORA_RANK
from benchmarks.gpu.occupancy import resident_programs
from benchmarks.models import PHI_3_MINI
from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.device import Interpreter
from lorikeet_kernels.interface import LowRank, Update
from lorikeet_proto.shard_pb2 import InfoResponse, SamplingParams, Start, StepRequest, Work
from lorikeet_server.adapters.loader import LoadedAdapter
from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.modules import checkpoint_shapes
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner.compiled_model import CompiledModel, LoadedModel
from lorikeet_server.runner.model_runner import ModelRunner

ROWS, PROMPT_TOKENS, BLOCK_COUNT = 32, 64, 4096
STEPS = 32  # of each kind; a sequence needs a new block in every 16th
MOST_LAUNCHES, FEWEST_RESIDENT = 12, 4


class DryDevice(Interpreter):
    torch_device = torch.device("meta")

    def __init__(self, launches: Counter[str]) -> None:
        super().__init__()
        self._launches = launches

    def receive(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._launches["copy to the host"] += 1
        return lambda: torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return lambda: self._launches.update(["graph replay"])


class _TorchLaunches(TorchDispatchMode):
    """Counts each torch op on the device as one launch, unless it only allocates or makes a view."""

    def __init__(self, launches: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._launches = launches

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        on_device = any(isinstance(each, Tensor) and each.is_meta for each in (result, *args))
        if on_device and not op.is_view and "empty" not in op.__name__:
            self._launches[op.__name__] += 1
        return result


@contextmanager
def stubbed_launcher(launches: Counter[str]) -> Iterator[None]:
    def compile_stub(kernel: Any, key: object, signature: object, device: int, *_: object) -> object:
        stub = kernel.device_caches[device][0][key] = SimpleNamespace(
            run=lambda *_: launches.update([kernel.__name__]),
            launch_metadata=lambda *_: None,
            function=None,
            packed_metadata=None,
        )
        return stub

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "_do_compile", compile_stub),
    ):
        yield


def phi_3_runner(launches: Counter[str]) -> ModelRunner:
    """A runner with adapters 0 to 31, each of them on every linear layer."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PHI_3_MINI))
        partition = Partition(spec := read_spec(Path(folder)))
    shapes = checkpoint_shapes(spec, spec.family.weight_names[0])
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    file: Any = SimpleNamespace(
        describe=tensors.get, read=lambda name, *cuts: tensors[name][cuts[: tensors[name].dim()]]
    )
    del shapes["lm_head.weight"]  # it would be compared with the embedding, and a tied one launches the same
    checkpoint = Checkpoint(dict.fromkeys(shapes, file), replace(spec, tied_head=True))
    backend = GpuBackend(torch.bfloat16, DryDevice(launches), [ROWS])
    weights = load_weights(checkpoint, choose_precision(partition, "", checkpoint), backend, int)
    compiled = CompiledModel(partition, weights, backend, BLOCK_COUNT, None, PROMPT_TOKENS)

    updates = {}
    for parts in spec.projections.values():
        b = {at: torch.zeros(partition.shape(part)[0], LORA_RANK) for at, part in enumerate(parts)}
        a = torch.zeros(LORA_RANK, partition.shape(parts[0])[1])
        updates[parts[0].site] = Update((LowRank(a, b, 1.0),))
    adapter = LoadedAdapter(backend.pack_adapter(updates), 0, b"", spec.vocab_size)
    packed: Any = adapter.packed
    adapters = {number: replace(adapter, packed=backend.upload_adapter(packed)) for number in range(ROWS)}
    info = InfoResponse(
        block_size=backend.block_size,
        block_count=BLOCK_COUNT,
        context_length=spec.context_length,
        vocab_size=spec.vocab_size,
    )
    return ModelRunner(LoadedModel(Path(), partition, backend, compiled, info, 0), adapters)


def steps(kind: str) -> Iterator[StepRequest]:
    """All rows' prompts, and then decode steps. In a `mixed` one, a new request takes one row's place."""
    positions, sampling = [0] * ROWS, SamplingParams(top_p=1, repetition_penalty=1)
    for step in range(STEPS + 1):
        new = range(ROWS) if step == 0 else [step % ROWS] * (kind == "mixed")
        request = StepRequest(releases=new)
        for row in range(ROWS):
            if row in new:
                positions[row], tokens = 0, [5] * PROMPT_TOKENS
                request.starts.append(
                    Start(
                        sequence=row, tokens=tokens, prompt_length=len(tokens), sampling=sampling, adapter=row
                    )
                )
            span = range(positions[row], positions[row] + (PROMPT_TOKENS if row in new else 1))
            blocks = [row * BLOCK_COUNT // ROWS + at // 16 for at in span if at % 16 == 0]
            request.work.append(
                Work(sequence=row, position=span.start, count=len(span), new_blocks=blocks, sample=True)
            )
            positions[row] = span.stop
        yield request


def step_milliseconds(step: Callable[[StepRequest], Any], request: StepRequest) -> float:
    start = time.process_time()
    response = step(request)
    elapsed = time.process_time() - start
    if sum(outcome.HasField("token") for outcome in response.outcomes) != ROWS:
        raise RuntimeError(f"a step failed: {response}")
    return 1000 * elapsed


def measure_steps() -> dict[str, Any]:
    """For each kind of step, the most launches in any one, what those were, and the median CPU time."""
    launches = Counter[str]()
    report: dict[str, Any] = {"host_launches": {}, "host_ms": {}, "launched": {}}
    with stubbed_launcher(launches):
        runner = phi_3_runner(launches)
        for kind in ("decode", "mixed"):
            # Counting slows torch down, so the steps run once to be counted and once to be timed.
            counts = []
            for request in steps(kind):
                launches.clear()
                with _TorchLaunches(launches):
                    step_milliseconds(runner.step, request)
                counts.append(launches.copy())
            most = max(counts[1:], key=Counter.total)
            times = [step_milliseconds(runner.step, request) for request in steps(kind)]
            report["host_launches"][kind], report["launched"][kind] = most.total(), dict(most)
            report["host_ms"][kind] = round(median(times[1:]), 3)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-dry-run"), help="the report's folder")
    out = parser.parse_args().out
    torch.set_num_threads(1)  # as in a shard
    report = measure_steps() | {"resident_programs": resident_programs()}
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.json").write_text(text := json.dumps(report, indent=2) + "\n")
    print(text, end="")
    if max(report["host_launches"].values()) > MOST_LAUNCHES:
        raise SystemExit(f"A step has more than {MOST_LAUNCHES} host launches; `launched` lists them.")
    if min(report["resident_programs"].values()) < FEWEST_RESIDENT:
        raise SystemExit(f"A multiprocessor holds fewer than {FEWEST_RESIDENT} programs of a decode kernel.")


if __name__ == "__main__":
    main()
