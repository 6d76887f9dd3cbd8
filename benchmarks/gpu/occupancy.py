"""How many programs of the decode LoRA kernels an H100's multiprocessor holds at once. It needs no GPU."""

import torch

from benchmarks.checkpoints import PHI_3_MINI
from benchmarks.gpu.compiler import Compiled, launches_recorded
from benchmarks.gpu.sizes import projections
from lorikeet_kernels.gpu.kernels.lora import LoraKernels
from lorikeet_kernels.gpu.kernels.tiles import DEFAULT_TILES
from lorikeet_kernels.gpu.segments import Capacity, SegmentBuilder

# An H100's multiprocessor. Registers come in units of 8 a thread, from four equal files, and the driver keeps
# 1 KiB of shared memory for each program.
_REGISTERS, _REGISTER_UNIT, _REGISTER_FILES = 65536, 8, 4
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10
_WARPS, _PROGRAMS = 64, 32


def resident(kernel: Compiled) -> int:
    warp_registers = 32 * -(-kernel.registers // _REGISTER_UNIT) * _REGISTER_UNIT
    warps = min(_WARPS, _REGISTERS // _REGISTER_FILES // warp_registers * _REGISTER_FILES)
    return min(warps // kernel.warps, _SHARED_BYTES // (kernel.shared + _RESERVED_BYTES), _PROGRAMS)


def resident_programs() -> dict[str, int]:
    """For `shrink` and `expand`, the fewest at any of Phi-3-mini's sites, in bfloat16 with 32 rows."""
    capacity = Capacity(rows=32, sequences=32, adapters=True, decode=True)
    with torch.device("meta"), launches_recorded() as launches:
        views = {name: torch.empty(size).long() for name, size in SegmentBuilder.lengths(capacity).items()}
        segments = SegmentBuilder().describe(views, capacity)
        for in_features, out_features in projections(PHI_3_MINI).values():
            x, y = (
                torch.empty(capacity.rows, width).bfloat16() for width in (in_features, sum(out_features))
            )
            LoraKernels(DEFAULT_TILES).add_updates(y, x, out_features, segments, site=0)
    return {
        name: min(resident(launch.compile(90)) for launch in launches if name in launch.kernel)
        for name in ("shrink", "expand")
    }
