"""Reads a checkpoint one tensor at a time, and has the back end pack it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Norm, Projection, Rotary
from lorikeet_kernels.quantized import Bits, quantize_parts
from lorikeet_server.checkpoint.precision import Precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import ALL
from lorikeet_server.model.rotary import RotarySpec, frequencies_of


@dataclass(frozen=True)
class Block:
    norms: Mapping[str, Norm]  # see WeightNames
    qkv: Projection[Any]
    out: Projection[Any]
    up: Projection[Any]  # with the gate, if there is one
    down: Projection[Any]


@dataclass(frozen=True)
class Weights:
    embedding: Any
    positions: Any | None
    rotaries: Mapping[RotarySpec, Rotary]
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Projection[Any]


def load_weights(
    checkpoint: Checkpoint,
    precision: Precision,
    backend: Backend[Any, Any],
    advance: Callable[[int], object],
) -> Weights:
    """Reads only this shard's slices. `advance` is told how many parameters each read brought."""
    share, spec, naming = precision.share, precision.share.spec, checkpoint.naming

    def counted(tensor: Tensor) -> Tensor:
        advance(tensor.numel())
        return tensor

    def read(name: str, rows: slice = ALL) -> Tensor:
        return counted(checkpoint.read(name, rows, ALL))

    def pack(weights: Sequence[Tensor], bits: Bits | None) -> tuple[Any, ...]:
        if bits is None:
            return backend.pack_parts(weights)
        return backend.pack_quantized(quantize_parts([weight.to(backend.device) for weight in weights], bits))

    def norm(layer: int | None, role: str) -> Norm:
        module = checkpoint.norm_name(layer, role)
        weight = backend.pack_vector(read(f"{module}.weight").float() + spec.family.norm_offset)
        bias = backend.pack_vector(read(f"{module}.bias")) if spec.family.layer_norm else None
        return Norm(weight, spec.norm_epsilon, bias, spec.norm_site(layer, role))

    def matrices(layer: int, parts: tuple[str, ...]) -> tuple[Any, ...]:
        if placing := precision.kept.get((layer, parts)):
            kept = [checkpoint.read_codes(share, layer, part, placing) for part in parts]
            advance(placing.inputs * sum(len(each.codes) for each in kept))
            return backend.pack_quantized(kept)
        weights = [counted(checkpoint.read_part(share, layer, part, "weight")) for part in parts]
        return pack(weights, precision.bits)

    def projection(layer: int, parts: tuple[str, ...]) -> Projection[Any]:
        biases = tuple(
            backend.pack_vector(counted(checkpoint.read_part(share, layer, part, "bias")))
            if part in spec.biased_parts and share.adds_bias(part)
            else None
            for part in parts
        )
        return Projection(spec.site_of(layer, parts[0])[0], matrices(layer, parts), biases)

    def block(layer: int) -> Block:
        norms = {role: norm(layer, role) for role in spec.norms}
        return Block(norms, *(projection(layer, parts) for parts in spec.projections))

    def table(name: str) -> Tensor:
        return share.table_of(read(name, slice(share.tokens.start, share.tokens.stop)))

    # A tied checkpoint may hold either table or both. As in transformers, two that differ are both used.
    tables = [table(name) for name in checkpoint.tables]
    embedding = backend.pack(tables[0])
    tied = not precision.head_bits and (len(tables) == 1 or torch.equal(*tables))
    (head,) = (embedding,) if tied else pack(tables[-1:], precision.head_bits)
    del tables
    head_bias = backend.pack_vector(table(checkpoint.head_bias)) if "head" in spec.biased_parts else None
    return Weights(
        embedding=embedding,
        positions=backend.pack(read(f"{naming.positions}.weight")) if naming.positions else None,
        rotaries={
            each: Rotary(backend.pack_vector(frequencies_of(each)), each.switch, each.magnitude)
            for each in spec.rotaries
        },
        blocks=tuple(map(block, range(spec.layers))),
        final_norm=norm(None, "final"),
        head=Projection(spec.site_of(None, "head")[0], (head,), (head_bias,)),
    )
