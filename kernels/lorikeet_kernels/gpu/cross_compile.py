"""Compiles a kernel's launch for a GPU that isn't there, and reports what the compiler made of it.

Triton's own front end specialises the arguments, so the result is the variant that the launch gets on that
GPU. Compiling needs a process without TRITON_INTERPRET; a `Launch` can be made in any.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

# An H100's multiprocessor. Registers come in units of 8 a thread, from four equal files, and the driver keeps
# 1 KiB of shared memory for each program.
_REGISTERS, _REGISTER_UNIT, _REGISTER_FILES = 65536, 8, 4
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10
_WARPS, _PROGRAMS = 64, 32


@dataclass(frozen=True)
class Pointer:
    """Stands in for a tensor. Triton looks only at its type and its alignment."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True)
class Launch:
    module: str
    kernel: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Self:
        named = tuple((name, _stand_in(value)) for name, value in options.items())
        return cls(kernel.fn.__module__, kernel.fn.__name__, tuple(map(_stand_in, args)), named)

    def variant(self) -> str:
        """The key under which Triton caches the compiled kernel."""
        keys = []

        def skip_compiling(key: object, **_: object) -> bool:
            keys.append(f"{self.module}.{self.kernel} {key}")
            return True

        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", skip_compiling):
            self._bind(_Driver(device=-1, arch=90))  # no kernel is ever cached for this device
        return keys[0]

    def build(self, arch: int) -> Any:
        """Triton's compiled kernel."""
        return self._bind(_Driver(device=-arch, arch=arch))

    def compile(self, arch: int) -> "Compiled":
        kernel = self.build(arch)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
        found = {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage.decode())}
        about = kernel.metadata
        return Compiled(
            about.name, found["REG"], found["STACK"], about.shared, about.num_warps, kernel.asm["ptx"]
        )

    def _bind(self, driver: "_Driver") -> Any:
        kernel = getattr(import_module(self.module), self.kernel)
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            return _RUN(kernel, *self.args, grid=(1,), warmup=True, **dict(self.options))


@dataclass(frozen=True)
class Compiled:
    name: str
    registers: int  # for each thread
    spilled: int  # bytes for each thread
    shared: int  # bytes
    warps: int
    ptx: str


def resident(kernel: Compiled) -> int:
    """How many of the kernel's programs an H100's multiprocessor holds at once."""
    warp_registers = 32 * -(-kernel.registers // _REGISTER_UNIT) * _REGISTER_UNIT
    warps = min(_WARPS, _REGISTERS // _REGISTER_FILES // warp_registers * _REGISTER_FILES)
    return min(warps // kernel.warps, _SHARED_BYTES // (kernel.shared + _RESERVED_BYTES), _PROGRAMS)


@dataclass(frozen=True)
class _Driver:
    device: int
    arch: int

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.arch, 32)


_RUN = triton.JITFunction.run


@contextmanager
def launches_recorded() -> Iterator[list[Launch]]:
    """A context in which launches are only written down, so their tensors may be on the meta device."""
    launches: list[Launch] = []

    def record(kernel: Any, *args: Any, grid: object, warmup: bool, **options: Any) -> None:
        launches.append(Launch.of(kernel, args, options))

    with mock.patch.object(triton.JITFunction, "run", record):
        yield launches


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Pointer(value.dtype, int(value.storage_offset()) * value.itemsize % 16)
    return value
