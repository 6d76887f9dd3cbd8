"""Puts weights, adapters and the KV cache on the device, and compiles the pass into steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_kernels.gpu.adapters import Adapter, Layout
from lorikeet_kernels.gpu.batch import BLOCK_SIZE, Tables
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.flash import FlashAttention
from lorikeet_kernels.gpu.graphs import GpuStep
from lorikeet_kernels.gpu.kernels.quantized import Codes
from lorikeet_kernels.gpu.ops import GpuOps, Matrix
from lorikeet_kernels.gpu.sampler import sample
from lorikeet_kernels.interface import CacheShape, Choice, Chosen, Forward, Step, SumShards, Update
from lorikeet_kernels.quantized import Quantized


class GpuBackend:
    block_size = BLOCK_SIZE

    def __init__(
        self,
        dtype: torch.dtype,
        device: Device,
        graph_sizes: Sequence[int] = (),
        flash: FlashAttention | None = None,
    ) -> None:
        self.device = device.place.type
        self.outgrown_steps = 0
        self._dtype = dtype
        self._device = device
        self._graph_sizes = graph_sizes
        self._flash = flash

    @property
    def description(self) -> str:
        graphs = f"graphs up to {max(self._graph_sizes)} rows" if self._graph_sizes else "no graphs"
        flash = f", flash-attn {self._flash.version}" if self._flash else ""
        return f"gpu ({self._device.name}, {graphs}{flash})"

    def pack(self, weight: Tensor) -> Matrix:
        return self.pack_parts([weight])[0]

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        columns = [len(weight) for weight in weights]
        fused = torch.empty(sum(columns), weights[0].shape[1], dtype=self._dtype, device=self._device.place)
        for part, weight in zip(torch.split(fused, columns), weights, strict=True):
            part.copy_(weight)
        return tuple(Matrix(fused, count) for count in columns)

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        fused = Codes.pack(weights, self._dtype, self._device.place)
        return tuple(Matrix(fused, len(weight.codes)) for weight in weights)

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self._device.place, torch.float32, copy=True)

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        return Layout(updates, self._dtype).size

    def pack_adapter(self, updates: Mapping[int, Update]) -> Adapter:
        with self._device.current():
            return Layout(updates, self._dtype).write(self._device.host_bytes)

    def upload_adapter(self, packed: Adapter) -> Adapter:
        with self._device.current():
            return replace(packed, data=self._device.copy_beside_steps(packed.data))

    def block_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_size * BLOCK_SIZE * self._dtype.itemsize

    def make_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.heads, shape.head_size)
        return torch.empty(size, dtype=self._dtype, device=self._device.place)

    def compile(
        self, forward: Forward[Matrix, Tensor], sum_shards: SumShards | None = None, rare: bool = False
    ) -> Step:
        def run(tables: Tables) -> Tensor:
            rows: Tensor = forward(GpuOps(tables, self._flash, sum_shards)).settled()
            return rows

        def count_outgrown() -> None:
            self.outgrown_steps += 1

        return GpuStep(self._device, run, () if rare else self._graph_sizes, count_outgrown)

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> list[Chosen]:
        with self._device.current():
            return sample(logits, choices, self._device)

    def wait(self) -> None:
        self._device.wait()
