"""How many programs of the decode LoRA kernels an H100's multiprocessor holds at once. It needs no GPU."""

import torch

from benchmarks.gpu.sizes import projections
from benchmarks.models import PHI_3_MINI
from lorikeet_kernels.gpu.cross_compile import launches_recorded, resident
from lorikeet_kernels.gpu.kernels.lora import LoraKernels
from lorikeet_kernels.gpu.kernels.tiles import DEFAULT_TILES
from lorikeet_kernels.gpu.segments import Capacity, SegmentBuilder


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
