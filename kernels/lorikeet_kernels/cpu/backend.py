"""The cpu back end, which packs weights for the C++ kernels and calls them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lorikeet_kernels import _native
from lorikeet_kernels.cpu.recorder import Recorder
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
    slot_bytes,
    state_views,
)
from lorikeet_kernels.kv_cache import block_bytes
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized

_ARENA_RUN_BYTES = 256 << 20
_NONE = torch.empty(0)
_DTYPES = {torch.float32: _native.Dtype.float32, torch.bfloat16: _native.Dtype.bfloat16}


def variants() -> list[str]:
    """The builds of the kernels that this processor can run, fastest first."""
    return _native.variants()


def _padded(count: int) -> int:
    return -(-count // _native.STRIP) * _native.STRIP


def _elements(terms: Sequence[LowRank]) -> int:
    """The packed size of one site's terms."""

    def size(matrix: Tensor) -> int:
        return _padded(matrix.shape[-2]) * _padded(matrix.shape[-1])

    # An expert's A matrices are packed as one, so experts can only share all of them.
    shared = all(len(term.a) == 1 and term.experts == terms[0].experts for term in terms)
    of_a = sum(size(term.a) * (1 if shared else len(term.experts) or 1) for term in terms)
    return of_a + sum(size(b) * b.shape[:-2].numel() for term in terms for b in term.b.values())


def _rank_scales(term: LowRank) -> list[Any]:
    return [] if term.rank_scales is None else term.rank_scales.tolist()


class CpuBackend(HostBackend[_native.Matrix]):
    block_size = _native.BLOCK_TOKENS

    def __init__(
        self, dtype: torch.dtype, threads: int, variant: str | None = None, int8_adapters: bool = False
    ) -> None:
        variant = variant or variants()[0]
        self.description = f"cpu ({variant}, {threads} thread{'s' * (threads > 1)})"
        self.uses_amx = variant == "amx" and dtype == torch.bfloat16
        self.int8_adapters = int8_adapters
        self._dtype = dtype
        self._native_dtype = _DTYPES[dtype]
        self._machine = _native.Machine(variant, threads)
        self._arena = _native.Arena(_ARENA_RUN_BYTES)

    def pack(self, weight: Tensor) -> _native.Matrix:
        return self._arena.pack(self._array(weight))

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[_native.Matrix, ...]:
        def pack(weight: Quantized) -> _native.Matrix:
            codes, scales, zeros = (
                t.contiguous().numpy() for t in (weight.codes, weight.scales, weight.zeros)
            )
            order = [] if weight.order is None else weight.order.tolist()
            return self._arena.pack_codes(
                self._native_dtype,
                weight.bits,
                weight.in_features,
                codes,
                scales,
                zeros,
                weight.rotated,
                order,
                [] if weight.input_scales is None else weight.input_scales.tolist(),
            )

        return tuple(map(pack, weights))

    def pack_experts(
        self, weights: Sequence[Tensor | Quantized | Mxfp4], experts: int
    ) -> tuple[_native.Matrix, ...]:
        def aligned(rows: Tensor) -> Tensor:
            """Each expert starts a strip."""
            missing = -(len(rows) // experts) % _native.STRIP
            if missing:
                rows = pad(rows.reshape(experts, -1, rows.shape[1]), (0, 0, 0, missing)).flatten(0, 1)
            return rows.contiguous()

        def pack(weight: Tensor | Quantized | Mxfp4) -> _native.Matrix:
            if isinstance(weight, Tensor):
                return self.pack(aligned(weight))
            codes, scales = aligned(weight.codes), aligned(weight.scales)
            if isinstance(weight, Mxfp4):
                return self._arena.pack_mxfp4(self._native_dtype, codes.numpy(), scales.numpy())
            return self.pack_quantized(
                [replace(weight, codes=codes, scales=scales, zeros=aligned(weight.zeros))]
            )[0]

        return tuple(map(pack, weights))

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        matrices = sum(_elements(update.terms) for update in updates.values())
        vectors = sum(_padded(len(vector)) for update in updates.values() for vector in update.vectors)
        return matrices * (1 if self.int8_adapters else self._dtype.itemsize) + 4 * vectors

    def pack_adapter(self, updates: Mapping[int, Update]) -> _native.Adapter:
        adapter = _native.Adapter(self.adapter_bytes(updates))
        for site, update in sorted((rounded_to_int8(updates) if self.int8_adapters else updates).items()):
            if any(term.experts for term in update.terms):
                self._set_experts(adapter, site, update.terms)
                continue
            terms = [
                (
                    self._array(term.a),
                    term.scale,
                    [(part, self._array(b)) for part, b in term.b.items()],
                    _rank_scales(term),
                )
                for term in update.terms
                if term.rank  # pruning can leave a rank of 0
            ]
            vectors = [
                (part, update.gains.get(part, _NONE).tolist(), update.shifts.get(part, _NONE).tolist())
                for part in {*update.gains, *update.shifts}
            ]
            if terms or vectors:
                adapter.set(site, terms, vectors)
        return adapter

    def block_bytes(self, shape: CacheShape) -> int:
        return block_bytes(replace(shape, head_size=_padded(shape.head_size)), self._dtype)

    def make_cache(self, shape: CacheShape, blocks: int) -> _native.KvCache:
        return _native.KvCache(
            self._native_dtype, blocks, shape.layers, shape.heads, shape.head_size, shape.quantized
        )

    def make_states(self, shapes: Sequence[StateShape], slots: int) -> list[Tensor]:
        return state_views(torch.from_numpy(_native.zeros(slots, slot_bytes(shapes) // 4)), shapes)

    def compile(
        self,
        forward: Forward[_native.Matrix, _native.KvCache],
        all_reduce: AllReduce | None = None,
        step_tokens: int | None = 0,
    ) -> CompiledForward:
        program = _native.Program(self._machine)
        recorder = Recorder(program, all_reduce)
        result, tokens = forward(recorder).number, recorder.tokens

        def run(chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
            if tokens is not None:
                tokens[:] = [token for chunk in chunks for token in chunk.tokens]
            return torch.from_numpy(program.run(chunks, result))

        return run

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return list(map(SamplerOutput._make, self._machine.sample(logits.numpy(), metadata)))

    def _set_experts(self, adapter: _native.Adapter, site: int, terms: Sequence[LowRank]) -> None:
        def stack(matrices: Tensor) -> tuple[NDArray[Any], int]:
            # PEFT's B has the experts innermost. Flattened, it is transposed 4 to 6 times faster.
            return self._array(matrices.flatten(1)).reshape(-1, matrices.shape[2]), len(matrices)

        stacked = [
            (
                stack(term.a),
                term.scale,
                [(part, stack(b)) for part, b in term.b.items()],
                term.experts,
                _rank_scales(term),
            )
            for term in terms
            if term.rank
        ]
        if stacked:
            adapter.set_experts(site, stacked)

    def _array(self, weight: Tensor) -> NDArray[Any]:
        if weight.dtype == torch.int8:
            return weight.contiguous().numpy()
        weight = weight.to(self._dtype).contiguous()
        return (weight.view(torch.int16) if self._dtype == torch.bfloat16 else weight).numpy()
