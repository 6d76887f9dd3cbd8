"""Compiles for real GPUs each kernel that a model's warm-up launches, and prints the findings as JSON.

It needs no GPU and no memory: the tensors are on the meta device, and launches are only written down.
Run it without TRITON_INTERPRET, as `python -m tests.gpu.compile_ahead FOLDER QUANTIZE KERNELS ARCH...`,
where FOLDER has a config.json, QUANTIZE may be empty, and KERNELS is a pattern for their names.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.device import Interpreter
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes, product
from lorikeet_kernels.interface import Chunk, LowRank, Update
from lorikeet_kernels.quantized import Quantized
from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.modules import checkpoint_shapes
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner import warm_up as warming
from lorikeet_server.runner.compiled_model import CompiledModel

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.int64: "*i64"}
POINTERS |= {torch.int32: "*i32", torch.int8: "*i8", torch.uint8: "*u8"}


class Meta(Interpreter):
    torch_device = torch.device("meta")

    def send(self, values, into=None):
        return torch.from_numpy(values).to(self.torch_device)

    def capture(self, work):
        work()
        return lambda: None


class EmptyFile:
    def __init__(self, shapes):
        self._shapes = shapes

    def describe(self, name):
        return torch.empty(self._shapes[name], device="meta")

    def read(self, name, rows, columns):
        whole = self.describe(name)
        return whole[(rows, columns)[: whole.dim()]]


def variant(kernel, args, options):
    """What Triton tells compiled kernels apart by: types, constants, and which values 16 divides."""
    values = dict(zip(kernel.arg_names, args, strict=False)) | options
    types, constants, divisible = {}, {}, []
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values.pop(parameter.name)
        special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            types[name], constants[name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            types[name] = POINTERS[value.dtype]
            divisible += [index] * (value.storage_offset() * value.itemsize % 16 == 0)
        else:
            types[name] = "fp32" if isinstance(value, float) else "i32"
            divisible += [index] * (special and value % 16 == 0)
    return kernel, *(tuple(each.items()) for each in (types, constants, values)), tuple(divisible)


def recorded():
    """From now on, launches only add their variants to the result."""
    launched = set()

    def record(kernel, *args, grid, warmup, **options):
        launched.add(variant(kernel, args, options))

    triton.JITFunction.run = record
    return launched


def record_kept_codes():
    """The products with a checkpoint's own groups, in act-order, in the types that the models above lack."""
    launched, width = recorded(), 3072
    for dtype, group in itertools.product([torch.float16, torch.float32], [32, 128]):
        with Meta.torch_device:
            codes, scales = torch.empty(width, width).byte(), torch.empty(width, width // group)
            weight = Quantized(4, width, codes, scales, scales.byte(), order=torch.arange(width).int())
            product(
                torch.empty(100, width, dtype=dtype), PackedCodes.pack([weight], dtype, Meta.torch_device)
            )
    return launched, launched


def record_launches(folder, dtype, quantize):
    """The variants that the start launches, and those that later steps do."""
    launched = recorded()
    spec = read_spec(folder)
    backend = GpuBackend(dtype, Meta(), [4])
    backend.sample = warming.sample = warming.score = lambda *_, **__: None
    shapes = checkpoint_shapes(spec, spec.family.weight_names[0])
    del shapes["lm_head.weight"]
    checkpoint = Checkpoint(dict.fromkeys(shapes, EmptyFile(shapes)), replace(spec, tied_head=True))
    weights = load_weights(checkpoint, choose_precision(Partition(spec), quantize, checkpoint), backend, int)
    model = CompiledModel(Partition(spec), weights, backend, 100, None)
    warming.warm_up(model, backend, Partition(spec), batch_size=300, step_tokens=512)
    at_start = set(launched)

    launched.clear()
    hidden = spec.hidden_size
    for rank, lengths in [(1, [1] * 5), (3, [1, 2, 1]), (16, [16]), (200, [33, 700]), (2, [1] * 300)]:
        term = LowRank(torch.zeros(rank, hidden), {0: torch.zeros(hidden, rank)}, 1.0)
        adapter = backend.pack_adapter({site: Update((term,)) for site in range(len(spec.projections))})
        model.forward([Chunk([0] * count, 7, [0] * 45, adapter, count % 2) for count in lengths])
    return at_start, launched


def compile_for(arch, kernel, types, constants, options, divisible):
    attributes = {(index,): [["tt.divisibility", 16]] for index in divisible}
    source = ASTSource(kernel, dict(types), dict(constants), attributes)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), dict(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = compiled.asm["ptx"]
    return {
        "kernel": kernel.__name__,
        "arch": arch,
        "constants": dict(constants),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in ptx,
        "two_byte_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
    }


if __name__ == "__main__":
    folder, quantize, kernels, *archs = sys.argv[1:]
    kept = quantize == "gptq"
    at_start, later = record_kept_codes() if kept else record_launches(Path(folder), torch.bfloat16, quantize)
    chosen = [each for each in sorted(at_start, key=str) if re.search(kernels, each[0].__name__)]
    compiled = [compile_for(int(arch), *each) for each in chosen for arch in archs]
    print(json.dumps({"compiled": compiled, "later": len(later), "cold": sorted(map(str, later - at_start))}))
