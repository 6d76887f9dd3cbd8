"""Compiles for real GPUs each kernel that a model's warm-up launches, and prints the findings as JSON.

It needs no GPU and no memory: the tensors are on the meta device, and launches are only written down.
Run it without TRITON_INTERPRET, as `python -m tests.gpu.compile_ahead FOLDER QUANTIZE KERNELS ARCH...`,
where FOLDER has a config.json, QUANTIZE may be empty, and KERNELS is a pattern for their names.
"""

import itertools
import json
import re
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.cross_compile import launches_recorded, resident
from lorikeet_kernels.gpu.device import Interpreter
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes, product
from lorikeet_kernels.interface import Chunk, LowRank, SamplingMetadata, Update
from lorikeet_kernels.quantized import Quantized
from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.modules import checkpoint_shapes
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner import warm_up as warming
from lorikeet_server.runner.compiled_model import CompiledModel


class Meta(Interpreter):
    torch_device = torch.device("meta")

    def send(self, values, into=None):
        return torch.as_tensor(values).to(self.torch_device)

    def receive(self, tensor):
        return lambda: torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, work):
        work()
        return lambda: None


class EmptyFile:
    def __init__(self, shapes):
        self._shapes = shapes

    def describe(self, name):
        return torch.empty(self._shapes[name], device="meta")

    def read(self, name, rows, columns=slice(None)):
        whole = (
            torch.full([1], 0.5) if name.endswith("layer_scalar") else self.describe(name)
        )  # it is read as a float
        return whole[(rows, columns)[: whole.dim()]]


def record_kept_codes(launched):
    """The products with a checkpoint's own groups, in act-order, in the types that the models above lack."""
    width = 3072
    for dtype, group in itertools.product([torch.float16, torch.float32], [32, 128]):
        with Meta.torch_device:
            codes, scales = torch.empty(width, width).byte(), torch.empty(width, width // group)
            weight = Quantized(4, width, codes, scales, scales.byte(), order=torch.arange(width).int())
            product(
                torch.empty(100, width, dtype=dtype), PackedCodes.pack([weight], dtype, Meta.torch_device)
            )
    return launched, launched


def record_launches(folder, quantize, launched):
    """The launches of the start, and those of later steps."""
    spec = read_spec(folder)
    backend = GpuBackend(torch.bfloat16, Meta(), [4])
    warming.score = lambda *_, **__: None
    shapes = checkpoint_shapes(spec, spec.family.weight_names[0])
    del shapes["lm_head.weight"]
    checkpoint = Checkpoint(dict.fromkeys(shapes, EmptyFile(shapes)), replace(spec, tied_head=True))
    weights = load_weights(checkpoint, choose_precision(Partition(spec), quantize, checkpoint), backend, int)
    model = CompiledModel(Partition(spec), weights, backend, 100, None)
    warming.warm_up(model, backend, Partition(spec), batch_size=300, step_tokens=512)
    at_start = set(launched)

    launched.clear()
    hidden = spec.hidden_size
    sites = [parts[0].site for parts in spec.projections.values()] + [spec.embedding.site, spec.head.site]
    for rank, lengths in [(1, [1] * 5), (3, [1, 2, 1]), (16, [16]), (200, [33, 700]), (2, [1] * 300)]:
        term = LowRank(torch.zeros(rank, hidden), {0: torch.zeros(hidden, rank)}, 1.0)
        adapter = backend.pack_adapter({site: Update((term,)) for site in sites})
        logits = model.forward([Chunk([0] * count, 7, [0] * 45, adapter, count % 2) for count in lengths])
        if len(logits):
            backend.sample(logits, [SamplingMetadata(temperature=rank % 2, top_k=rank)] * len(logits))
    return at_start, launched


def findings(launch, arch):
    compiled = launch.compile(arch)
    ptx = compiled.ptx
    return asdict(compiled) | {
        "ptx": None,
        "arch": arch,
        "resident": resident(compiled),
        "tensor_cores": "mma" in ptx,
        "two_byte_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        # The 16-byte loads of each thread that start before the first barrier or wait that follows one.
        "loads_in_flight": max(
            len(re.findall(r"ld\.global\S*\.v4|cp\.async\.cg", run))
            for run in re.split("cp.async.wait" if "cp.async" in ptx else "bar.sync", ptx)
        ),
    }


if __name__ == "__main__":
    folder, quantize, kernels, *archs = sys.argv[1:]
    with launches_recorded() as launched:
        record = record_kept_codes if quantize == "gptq" else partial(record_launches, Path(folder), quantize)
        at_start, later = ({each.variant(): each for each in set(some)} for some in record(launched))
    chosen = [launch for _, launch in sorted(at_start.items()) if re.search(kernels, launch.kernel)]
    compiled = [findings(launch, int(arch)) for launch in chosen for arch in archs]
    print(json.dumps({"compiled": compiled, "later": len(later), "cold": sorted(later.keys() - at_start)}))
