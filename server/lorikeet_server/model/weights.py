"""Loads one rank's weights from a checkpoint, a tensor at a time, and has the back end pack them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.conversion import as_type
from lorikeet_kernels.interface import Backend, DiskTable, Norm, Projection, Rotary, Weight
from lorikeet_kernels.quantized import Bits, quantize_parts
from lorikeet_server.checkpoint.precision import Precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.model.rotary import RotarySpec, frequencies_of, query_scales
from lorikeet_server.model.spec import AttentionSpec, LinearSpec, NormSpec, ProjectionSpec

_MOST_AHEAD = 4  # projections in memory before they are packed; one with experts can take gigabytes


@dataclass(frozen=True)
class LayerWeights:
    """One layer's weights, under the names that its spec gives them."""

    norms: dict[str, Norm] = field(default_factory=dict)
    projections: dict[str, Projection[Any]] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # This rank's heads among the outputs of a linear layer that every rank computes whole.
    own_heads: dict[str, slice] = field(default_factory=dict)
    output_scale: float = 1.0  # multiplies the residual stream at the layer's end


@dataclass(frozen=True)
class Weights:
    embedding: Any
    positions: Any | None
    query_scales: Any | None  # a table with one column, and a row for each position
    input_table: DiskTable | None  # of the per-layer inputs
    rotaries: Mapping[RotarySpec, Rotary]
    layers: Sequence[LayerWeights]
    final_norm: Norm
    head: Projection[Any]


@dataclass(frozen=True)
class _LazyLayers(Sequence[LayerWeights]):
    load: Callable[[int], LayerWeights]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        with torch.device("cpu"):  # files are read to the host, also in the middle of a GPU's forward pass
            return self.load(range(self.length)[index])


def _read_ahead(
    read: Callable[[ProjectionSpec], Sequence[Weight]], order: list[ProjectionSpec], threads: int
) -> Callable[[ProjectionSpec], Sequence[Weight]]:
    """Wrap `read` so that each call also starts to read the projections that follow in `order`."""
    pool, started = ThreadPoolExecutor(threads), dict[int, Future[Sequence[Weight]]]()
    places = {parts: at for at, parts in enumerate(order)}

    def result(parts: ProjectionSpec) -> Sequence[Weight]:
        first = places[parts]
        for at in range(first, min(first + threads + 1, len(order))):
            if at not in started:
                started[at] = pool.submit(read, order[at])
        return started.pop(first).result()

    return result


def load_weights(
    checkpoint: Checkpoint,
    precision: Precision,
    backend: Backend[Any, Any],
    advance: Callable[[int], object],
    before_packing: Callable[[ProjectionSpec, Sequence[Weight]], object] = lambda *_: None,
    lazily: bool = False,
    threads: int = 1,
    tables_from: Weights | None = None,
) -> Weights:
    """Read only this rank's slices. `advance` is told how many parameters each read brought.

    With `lazily`, a layer is loaded each time it is asked for, so the checkpoint must stay open.
    `threads` read, convert and quantise the next projections while this thread packs them in order.
    The embeddings are never quantised, so a second copy of the model takes those of `tables_from`.
    """
    partition, spec = precision.partition, precision.partition.spec
    device = torch.empty(0, device=backend.device).device  # with its index, which other threads don't know

    def read(member: LinearSpec | NormSpec, kind: str) -> Tensor:
        tensor = checkpoint.read(member, kind, partition)
        advance(tensor.numel())
        return tensor

    def converted(parts: ProjectionSpec, floats: Sequence[Tensor], bits: Bits | None) -> Sequence[Weight]:
        if not bits:
            return [as_type(weight, precision.dtype or weight.dtype) for weight in floats]
        floats = [weight.to(device) for weight in floats]
        return quantize_parts(floats, bits, precision.importance.get(parts[0].site))

    def read_weights(parts: ProjectionSpec) -> Sequence[Weight]:
        if plan := precision.kept.get(parts):
            kept = [checkpoint.read_codes(part, partition, plan) for part in parts]
            advance(plan.in_features * sum(map(len, kept)))
            return kept
        return converted(parts, [read(part, "weight") for part in parts], precision.bits_of(parts))

    weights_of = _read_ahead(read_weights, list(spec.projections.values()), min(threads, _MOST_AHEAD))

    def pack(parts: ProjectionSpec, weights: Sequence[Any]) -> tuple[Any, ...]:
        """`weights` are all of one type of Weight."""
        before_packing(parts, weights)
        if parts[0].experts:
            return backend.pack_experts(weights, parts[0].experts)
        return (backend.pack_parts if isinstance(weights[0], Tensor) else backend.pack_quantized)(weights)

    def load_bias(linear: LinearSpec) -> Tensor | None:
        if not (linear.bias and partition.adds_bias(linear)):
            return None
        bias = read(linear, "bias")
        return backend.pack_vector(bias.view(linear.experts, -1) if linear.experts else bias)

    def load_norm(norm: NormSpec) -> Norm:
        weight = backend.pack_vector(read(norm, "weight").float() + norm.offset)
        bias = backend.pack_vector(read(norm, "bias")) if norm.bias else None
        return Norm(weight, spec.norm_epsilon, bias, norm.site)

    def load_projection(parts: ProjectionSpec) -> Projection[Any]:
        return Projection(parts[0].site, pack(parts, weights_of(parts)), tuple(map(load_bias, parts)))

    def load_layer(index: int) -> LayerWeights:
        mixer = spec.layers[index].mixer
        norms = {role: load_norm(norm) for (layer, role), norm in spec.norms.items() if layer == index}
        projections = {
            name: load_projection(parts)
            for (layer, name), parts in spec.projections.items()
            if layer == index
        }
        stored = {
            each.name: checkpoint.read_tensor(index, each, partition) for each in spec.layers[index].tensors
        }
        output_scale, own_heads = float(stored.pop("output_scale", 1.0)), {}
        tensors = {name: backend.pack_vector(tensor) for name, tensor in stored.items()}
        if "router_norm" in tensors:
            norms["router"] = Norm(tensors.pop("router_norm"), spec.norm_epsilon)
        if isinstance(mixer, AttentionSpec) and mixer.v_norm:
            norms["v"] = Norm(backend.pack_vector(torch.ones(mixer.head_size)), spec.norm_epsilon)
        if isinstance(mixer, AttentionSpec) and mixer.norms_span_heads and partition.world_size > 1:
            own_heads = {name: partition.head_outputs(spec.linears[index, name]) for name in "qk"}
        return LayerWeights(norms, projections, tensors, own_heads, output_scale)

    def load_tables() -> tuple[Any, tuple[Any, ...]]:
        """The embedding and the head. A second thread reads and converts the head."""
        # A tied checkpoint may hold either table or both. As in transformers, two that differ are both used.
        with ThreadPoolExecutor(1) as helper:
            second = None
            if not checkpoint.has_one_table:
                second = helper.submit(lambda: partition.pad_vocab(read(spec.head, "weight")))
            table = partition.pad_vocab(read(spec.embedding, "weight").T)
            head_table = second.result() if second else table
            tied = not precision.head_bits and (head_table is table or torch.equal(table, head_table))
            own_head = (
                None if tied else helper.submit(converted, (spec.head,), [head_table], precision.head_bits)
            )
            if own_head and head_table is table:
                own_head.result()  # the next conversion may overwrite the table
            tables = converted((spec.embedding,), [table], None)
            (embedding,) = (tables_from.embedding,) if tables_from else pack((spec.embedding,), tables)
        if own_head:
            return embedding, pack((spec.head,), own_head.result())
        before_packing((spec.head,), tables)
        return embedding, (embedding,)

    embedding, head = load_tables()
    head_bias = backend.pack_vector(partition.pad_vocab(read(spec.head, "bias"))) if spec.head.bias else None
    positions = backend.pack(checkpoint.read_positions()) if spec.family.learned_positions else None

    growth = next((each.query_growth for each in spec.rotaries), None)
    input_table = tables_from.input_table if tables_from else None
    if spec.input_table_width and not tables_from:
        input_table = checkpoint.input_table(partition)
    advance(spec.vocab_size * spec.input_table_width // partition.world_size)
    layers = _LazyLayers(load_layer, len(spec.layers))
    return Weights(
        embedding=embedding,
        positions=positions,
        query_scales=backend.pack(query_scales(*growth, spec.context_length)) if growth else None,
        input_table=input_table,
        rotaries={
            each: Rotary(backend.pack_vector(frequencies_of(each)), each.switch, each.magnitude)
            for each in spec.rotaries
        },
        layers=layers if lazily else list(layers),
        final_norm=load_norm(spec.norms[None, "final"]),
        head=Projection(spec.head.site, head, (head_bias,)),
    )
