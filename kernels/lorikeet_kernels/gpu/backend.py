"""The gpu back end, which holds weights, adapters and the KV cache on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from lorikeet_kernels.gpu.adapters import AdapterPacker, PackedAdapter
from lorikeet_kernels.gpu.batch import BatchMetadata
from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.flash import FlashAttention
from lorikeet_kernels.gpu.graphs import GpuForward, graph_buckets
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes
from lorikeet_kernels.gpu.kernels.tiles import DEFAULT_TILES, Tiles
from lorikeet_kernels.gpu.ops import GpuOps, Matrix
from lorikeet_kernels.gpu.persistent import BlockTables
from lorikeet_kernels.gpu.pinned import Arena
from lorikeet_kernels.gpu.sampler import GpuSampler
from lorikeet_kernels.gpu.table_rows import TableRows
from lorikeet_kernels.int8_adapters import rounded_to_int8
from lorikeet_kernels.interface import (
    AllReduce,
    CacheShape,
    CompiledForward,
    Forward,
    PendingSamples,
    SamplerOutput,
    SamplingMetadata,
    StateShape,
    Update,
    slot_bytes,
    state_views,
)
from lorikeet_kernels.kv_cache import BLOCK_SIZE, KvCache, block_bytes
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized

BLOCK_TABLE_LENGTH = 1 << 20  # for all sequences of a step: 16 million tokens of context
_MOST_PINNED = 4 << 30  # pinning slows the start, and the driver can copy from other memory too


class GpuBackend:
    block_size = BLOCK_SIZE

    def __init__(
        self,
        dtype: torch.dtype,
        device: Device,
        graph_sizes: Sequence[int] = (),
        flash: FlashAttention | None = None,
        tiles: Tiles = DEFAULT_TILES,
        int8_adapters: bool = False,
    ) -> None:
        self.device = device.torch_device.type
        self.eager_fallbacks = 0
        self.int8_adapters = int8_adapters
        self._dtype = dtype
        self._adapter_dtype = torch.int8 if int8_adapters else dtype
        self._device = device
        self._graph_sizes = graph_sizes
        self._flash = flash
        self._sampler = GpuSampler(device)
        self._tiles = tiles
        self._arena = Arena(torch.empty(0))
        with device.current():
            self._block_tables = BlockTables(device, BLOCK_TABLE_LENGTH)

    @property
    def description(self) -> str:
        graphs = f"graphs up to {max(self._graph_sizes)} rows" if self._graph_sizes else "no graphs"
        flash = f", flash-attn {self._flash.version}" if self._flash else ""
        tuned = "" if self._tiles is DEFAULT_TILES else ", tuned tiles"
        return f"gpu ({self._device.name}, {graphs}{flash}{tuned})"

    def pack(self, weight: Tensor) -> Matrix:
        return self.pack_parts([weight])[0]

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        out_features = [len(weight) for weight in weights]
        with self._device.current():
            fused = self._empty(sum(out_features), weights[0].shape[1])
            for part, weight in zip(torch.split(fused, out_features), weights, strict=True):
                part.copy_(weight)
        return tuple(Matrix(fused, count) for count in out_features)

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        with self._device.current():
            fused = PackedCodes.pack(weights, self._dtype, self._device.torch_device)
        return tuple(Matrix(fused, len(weight.codes)) for weight in weights)

    def pack_vector(self, values: Tensor) -> Tensor:
        with self._device.current():
            return values.to(self._device.torch_device, torch.float32, copy=True)

    def pack_experts(self, weights: Sequence[Tensor | Quantized | Mxfp4], experts: int) -> tuple[Matrix, ...]:
        if isinstance(weights[0], Tensor):
            return self.pack_parts(cast(Sequence[Tensor], weights))
        if isinstance(weights[0], Quantized):
            return self.pack_quantized(cast(Sequence[Quantized], weights))
        with self._device.current():
            fused = PackedCodes.pack_mxfp4(
                cast(Sequence[Mxfp4], weights), self._dtype, self._device.torch_device
            )
        return (Matrix(fused, len(weights[0].codes)),) * len(weights)

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        return AdapterPacker(updates, self._adapter_dtype).size

    def pin_host_memory(self, size: int) -> None:
        if size := min(size, _MOST_PINNED):
            with self._device.current():
                self._arena = Arena(self._device.pin(1 << size.bit_length() - 1))  # torch would round up

    def pack_adapter(self, updates: Mapping[int, Update]) -> PackedAdapter:
        updates = rounded_to_int8(updates) if self.int8_adapters else updates
        packed = AdapterPacker(updates, self._adapter_dtype).write()
        with self._device.current():
            pages, rest = self._arena.store(packed.data)
        return replace(packed, pages=pages, data=rest)

    def upload_adapter(self, packed: PackedAdapter) -> PackedAdapter:
        with self._device.current():
            return replace(packed, pages=(), data=self._device.upload([*packed.pages, packed.data]))

    def block_bytes(self, shape: CacheShape) -> int:
        return block_bytes(shape, self._dtype)

    def make_cache(self, shape: CacheShape, blocks: int) -> KvCache:
        with self._device.current():
            return KvCache.empty(shape, blocks, self._dtype, self._device.torch_device)

    def make_states(self, shapes: Sequence[StateShape], slots: int) -> list[Tensor]:
        with self._device.current():
            pool = torch.empty(slots, slot_bytes(shapes) // 4, device=self._device.torch_device)
            return state_views(pool, shapes)

    def compile(
        self,
        forward: Forward[Matrix, KvCache],
        all_reduce: AllReduce | None = None,
        step_tokens: int | None = 0,
    ) -> CompiledForward:
        def run(batch: BatchMetadata, table_rows: TableRows) -> Tensor:
            rows: Tensor = forward(
                GpuOps(batch, table_rows, self._flash, all_reduce, self._tiles, self.int8_adapters)
            ).settled()
            return rows

        def count_fallback() -> None:
            self.eager_fallbacks += 1

        buckets = [] if step_tokens is None else graph_buckets(self._graph_sizes, step_tokens)
        prefers_eager = self._flash.outweighs_a_graph if self._flash else lambda _: False
        return GpuForward(self._device, run, self._block_tables, buckets, prefers_eager, count_fallback)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return self.enqueue_sampling(logits, metadata).read()

    def enqueue_sampling(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> PendingSamples:
        with self._device.current():
            return self._sampler.enqueue(logits, metadata)

    def wait(self) -> None:
        self._device.wait()

    def _empty(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=self._dtype, device=self._device.torch_device)
