"""Keeps weights, adapters and caches as plain tensors, on any device."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_kernels.int8_adapters import rounded_to_int8
from lorikeet_kernels.interface import (
    AllReduce,
    CacheShape,
    Chunk,
    CompiledForward,
    Forward,
    HostBackend,
    LowRank,
    SamplerOutput,
    SamplingMetadata,
    StateShape,
    Update,
    Weight,
    slot_bytes,
    state_views,
)
from lorikeet_kernels.kv_cache import BLOCK_SIZE, KvCache, block_bytes
from lorikeet_kernels.quantized import Quantized
from lorikeet_kernels.reference.linear import Matrix
from lorikeet_kernels.reference.ops import Observer, ReferenceOps
from lorikeet_kernels.reference.sampler import sample_row


class ReferenceBackend(HostBackend[Matrix]):
    block_size = BLOCK_SIZE

    def __init__(
        self,
        dtype: torch.dtype,
        device: str = "cpu",
        observe: Observer | None = None,
        int8_adapters: bool = False,
    ) -> None:
        self.int8_adapters = int8_adapters
        self._observe = observe
        self._dtype = dtype
        self._device = torch.device(device)
        self.device = self._device.type

    @property
    def description(self) -> str:
        return "reference" if self.device == "cpu" else f"reference ({self._device})"

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, self._dtype, copy=True)

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        return tuple(weight.to(self._device) for weight in weights)

    def pack_experts(self, weights: Sequence[Weight], experts: int) -> tuple[Matrix, ...]:
        def split(weight: Weight) -> list[Weight]:
            packed = self.pack(weight) if isinstance(weight, Tensor) else weight.to(self._device)
            rows = len(packed) // experts
            return [packed[first : first + rows] for first in range(0, len(packed), rows)]

        return tuple(map(split, weights))

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        terms = [term for update in updates.values() for term in update.terms]
        elements = sum(matrix.numel() for term in terms for matrix in (term.a, *term.b.values()))
        vectors = sum(vector.numel() for update in updates.values() for vector in update.vectors)
        if self.int8_adapters:
            return elements + 4 * (vectors + sum(term.rank * (len(term.experts) or 1) for term in terms))
        return elements * self._dtype.itemsize + 4 * vectors

    def pack_adapter(self, updates: Mapping[int, Update]) -> dict[int, Update]:
        def packed(term: LowRank) -> LowRank:
            pack = self.pack if term.rank_scales is None else lambda levels: levels.to(self._device)
            scales = None if term.rank_scales is None else self.pack_vector(term.rank_scales)
            return replace(
                term, a=pack(term.a), b={part: pack(b) for part, b in term.b.items()}, rank_scales=scales
            )

        def copied(vectors: Mapping[int, Tensor]) -> dict[int, Tensor]:
            return {part: self.pack_vector(vector) for part, vector in vectors.items()}

        return {
            site: Update(tuple(map(packed, update.terms)), copied(update.gains), copied(update.shifts))
            for site, update in (rounded_to_int8(updates) if self.int8_adapters else updates).items()
        }

    def block_bytes(self, shape: CacheShape) -> int:
        return block_bytes(shape, self._dtype)

    def make_cache(self, shape: CacheShape, blocks: int) -> KvCache:
        return KvCache.empty(shape, blocks, self._dtype, self._device)

    def make_states(self, shapes: Sequence[StateShape], slots: int) -> list[Tensor]:
        return state_views(torch.empty(slots, slot_bytes(shapes) // 4, device=self._device), shapes)

    def compile(
        self,
        forward: Forward[Matrix, KvCache],
        all_reduce: AllReduce | None = None,
        step_tokens: int | None = 0,
    ) -> CompiledForward:
        def run(chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
            # The ops' indices and masks are then made on the device too.
            with nullcontext() if self.device == "cpu" else self._device:
                return torch.cat(forward(ReferenceOps(chunks, all_reduce, self._observe)))

        return run

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return [sample_row(row, params) for row, params in zip(logits.cpu(), metadata, strict=True)]

    def wait(self) -> None:
        if self.device == "cuda":  # a GPU that has failed must stop the shard, and not fail every request
            torch.cuda.synchronize(self._device)
