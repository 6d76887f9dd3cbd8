"""The two sides of a comparison: the matrices, adapters and caches of the fast back end and the reference."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, LowRank, StateShape, Update
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.forward import LayerCache
from lorikeet_server.model.spec import ProjectionSpec
from lorikeet_server.model.weights import Weights
from lorikeet_server.runner.compiled_model import CompiledModel
from lorikeet_server.runner.self_test.weight_sample import WeightSample, sampled_rows

BLOCKS, SLOTS = 6, 8  # of the KV cache and of recurrent state that the steps use
_RANKS = (16, 3, 40)
_PERIOD = 16381  # a prime, so that a wrong stride doesn't land on the same values


def noise(key: object, *shape: int) -> Tensor:
    """Normal values that depend only on the arguments. They repeat, since copying is faster than drawing."""
    count, generator = math.prod(shape), torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    values = torch.randn(min(count, _PERIOD), generator=generator)
    return values.repeat(-(-count // _PERIOD))[:count].view(shape)


@dataclass
class Side:
    backend: Backend[Any, Any]
    dtype: torch.dtype  # of rows outside the residual stream
    is_sampled: bool  # whether its matrices have only their sampled rows
    matrices: Mapping[ProjectionSpec, tuple[Any, ...]]
    adapters: Sequence[Any]
    tokens: Sequence[int]  # the rows of its embedding that both sides have
    caches: Mapping[int, LayerCache]
    block_count: int = BLOCKS
    window_block_count: int = BLOCKS
    _states: dict[object, Tensor] = field(default_factory=dict)

    def state(self, key: object, shape: StateShape) -> Tensor:
        """A small pool of state, which is the same in each step."""
        if key not in self._states:
            (self._states[key],) = self.backend.make_states([shape], SLOTS)
        return self._states[key]

    def outputs(self, values: Tensor) -> Tensor:
        """Of a column for each output of a matrix, those that this side computes."""
        return values[..., sampled_rows(values.shape[-1])] if self.is_sampled else values


def make_sides(
    backend: Backend[Any, Any],
    dtype: torch.dtype,
    weights: Weights,
    sample: WeightSample,
    model: CompiledModel,
) -> tuple[Side, Side]:
    """The fast side, and the reference's."""
    partition, reference = sample.partition, ReferenceBackend(dtype)
    tokens = sample.tokens.tolist()
    adapters = _random_adapters(sample)

    def loaded(owner: Backend[Any, Any], terms: Mapping[ProjectionSpec, LowRank]) -> Any:
        updates = {parts[0].site: Update((term,)) for parts, term in terms.items()}
        return owner.upload_adapter(owner.pack_adapter(updates))

    has_room = model.window_block_count >= BLOCKS  # it is never the longer pool
    fast = Side(
        backend,
        dtype,
        is_sampled=False,
        matrices={parts: _packed(weights, parts) for parts in sample.kept},
        adapters=[loaded(backend, terms) for terms in adapters],
        tokens=tokens,
        caches=model.caches if has_room else _small_caches(backend, partition),
        block_count=model.block_count if has_room else BLOCKS,
        window_block_count=model.window_block_count if has_room else BLOCKS,
    )
    return fast, Side(
        reference,
        torch.float32,
        is_sampled=True,
        matrices={parts: _plain(sample, parts) for parts in sample.kept},
        adapters=[
            loaded(reference, {parts: _sampled(sample, parts, term) for parts, term in terms.items()})
            for terms in adapters
        ],
        tokens=range(len(tokens)),
        caches=_small_caches(reference, partition),
    )


def _packed(weights: Weights, parts: ProjectionSpec) -> tuple[Any, ...]:
    first = parts[0]
    if first.layer is None:
        return weights.head.weights if first.name == "head" else (weights.embedding,)
    projections = weights.layers[first.layer].projections.values()
    return next(each.weights for each in projections if each.site == first.site)


def _plain(sample: WeightSample, parts: ProjectionSpec) -> tuple[Any, ...]:
    """The reference's matrices. None stands for an expert that no row may choose."""
    if not (experts := sample.experts(parts)):
        return sample.kept[parts]
    stacks: Any = ReferenceBackend(torch.float32).pack_experts(sample.kept[parts], len(experts))
    kept = [dict(zip(experts, each, strict=True)) for each in stacks]
    return tuple([*map(each.get, range(parts[0].experts))] for each in kept)


def _small_caches(backend: Backend[Any, Any], partition: Partition) -> dict[int, LayerCache]:
    """One layer for each shape. Layers can share it, since each case writes what it reads."""
    caches = dict[int, LayerCache]()
    for shape, layers in partition.cache_groups():
        caches |= dict.fromkeys(layers, (backend.make_cache(replace(shape, layers=1), BLOCKS), 0))
    return caches


def _random_adapters(sample: WeightSample) -> list[dict[ProjectionSpec, LowRank]]:
    """An adapter of each rank, whose updates are about half as large as the weights."""
    adapters: dict[int, dict[ProjectionSpec, LowRank]] = {rank: {} for rank in _RANKS}
    for parts in sample.kept:
        shapes, site = [sample.partition.shape(part) for part in parts], parts[0].site
        stack = [len(experts)] if (experts := sample.experts(parts)) else []
        magnitude = sample.magnitude(parts)
        # Only the smallest adapter changes the embedding and the head, whose size makes a term costly.
        for rank in [min(_RANKS)] if parts[0].layer is None else _RANKS:
            a = noise(("a", site, rank), *stack, rank, shapes[0][1])
            b = {at: noise(("b", site, rank, at), *stack, size, rank) for at, (size, _) in enumerate(shapes)}
            adapters[rank][parts] = LowRank(a, b, 0.5 * magnitude / rank**0.5, experts)
    return list(adapters.values())


def _sampled(sample: WeightSample, parts: ProjectionSpec, term: LowRank) -> LowRank:
    """The term for the reference's rows of the matrices."""
    if parts[0].name == "embedding":
        return replace(term, a=term.a[:, sample.tokens])
    if term.experts:
        return term
    return replace(term, b={part: b[sampled_rows(len(b))] for part, b in term.b.items()})
