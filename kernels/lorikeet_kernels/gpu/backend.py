"""The gpu back end, which holds weights, adapters and the KV cache on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_kernels.gpu.adapters import AdapterPacker, PackedAdapter
from lorikeet_kernels.gpu.batch import BLOCK_SIZE, BatchMetadata
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.flash import FlashAttention
from lorikeet_kernels.gpu.graphs import GpuForward
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes
from lorikeet_kernels.gpu.ops import GpuOps, Matrix
from lorikeet_kernels.gpu.sampler import sample
from lorikeet_kernels.interface import (
    AllReduce,
    CacheShape,
    CompiledForward,
    Forward,
    SamplerOutput,
    SamplingMetadata,
    Update,
)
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
        self.device = device.torch_device.type
        self.eager_fallbacks = 0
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
        out_features = [len(weight) for weight in weights]
        fused = torch.empty(
            sum(out_features), weights[0].shape[1], dtype=self._dtype, device=self._device.torch_device
        )
        for part, weight in zip(torch.split(fused, out_features), weights, strict=True):
            part.copy_(weight)
        return tuple(Matrix(fused, count) for count in out_features)

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        fused = PackedCodes.pack(weights, self._dtype, self._device.torch_device)
        return tuple(Matrix(fused, len(weight.codes)) for weight in weights)

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self._device.torch_device, torch.float32, copy=True)

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        return AdapterPacker(updates, self._dtype).size

    def pack_adapter(self, updates: Mapping[int, Update]) -> PackedAdapter:
        with self._device.current():
            return AdapterPacker(updates, self._dtype).write(self._device.pinned_bytes)

    def upload_adapter(self, packed: PackedAdapter) -> PackedAdapter:
        with self._device.current():
            return replace(packed, data=self._device.copy_on_side_stream(packed.data))

    def block_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_size * BLOCK_SIZE * self._dtype.itemsize

    def make_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.heads, shape.head_size)
        return torch.empty(size, dtype=self._dtype, device=self._device.torch_device)

    def compile(
        self, forward: Forward[Matrix, Tensor], all_reduce: AllReduce | None = None, eager: bool = False
    ) -> CompiledForward:
        def run(batch: BatchMetadata) -> Tensor:
            rows: Tensor = forward(GpuOps(batch, self._flash, all_reduce)).settled()
            return rows

        def count_fallback() -> None:
            self.eager_fallbacks += 1

        return GpuForward(self._device, run, () if eager else self._graph_sizes, count_fallback)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        with self._device.current():
            return sample(logits, metadata, self._device)

    def wait(self) -> None:
        self._device.wait()
