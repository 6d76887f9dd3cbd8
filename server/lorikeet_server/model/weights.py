"""Reads a checkpoint one tensor at a time, and has the back end pack it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Norm, Projection, Rotary
from lorikeet_server.model.checkpoint import Checkpoint
from lorikeet_server.model.frequencies import frequencies_of
from lorikeet_server.model.rotary import RotarySpec
from lorikeet_server.model.share import ALL, Share


@dataclass(frozen=True)
class Block:
    norms: Mapping[str, Norm]  # see Naming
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
    checkpoint: Checkpoint, share: Share, backend: Backend[Any, Any], advance: Callable[[int], object]
) -> Weights:
    """Reads only this shard's slices. `advance` is told how many parameters each read brought."""
    spec, naming = share.spec, checkpoint.naming
    modules = {part: (name, linear) for name, linear in naming.linears.items() for part in linear.parts}

    def read(name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        tensor = checkpoint.read(name, rows, columns)
        advance(tensor.numel())
        return tensor

    def read_linear(name: str, inputs: slice, columns: slice) -> Tensor:
        return read(name, inputs, columns).T if naming.transposed else read(name, columns, inputs)

    def norm(module: str) -> Norm:
        weight = backend.pack_vector(read(f"{module}.weight").float() + spec.family.norm_offset)
        bias = backend.pack_vector(read(f"{module}.bias")) if spec.family.layer_norm else None
        return Norm(weight, spec.norm_epsilon, bias)

    def projection(layer: int, parts: tuple[str, ...]) -> Projection[Any]:
        weights, biases = [], []
        for part in parts:
            module, linear = naming.in_block(layer, modules[part][0]), modules[part][1]
            take = partial(share.take, linear, part)
            weights.append(take(partial(read_linear, f"{module}.weight", share.of(part)[1])))
            biased = part in spec.biased_parts and share.adds_bias(part)
            biases.append(backend.pack_vector(take(partial(read, f"{module}.bias"))) if biased else None)
        return Projection(spec.site_of(layer, parts[0])[0], backend.pack_parts(weights), tuple(biases))

    def block(layer: int) -> Block:
        norms = {role: norm(naming.in_block(layer, naming.norms[role])) for role in spec.norms}
        return Block(norms, *(projection(layer, parts) for parts in spec.projections))

    def table(name: str) -> Tensor:
        mine = read(name, slice(share.tokens.start, share.tokens.stop))
        spare = share.table_rows - len(mine)
        return torch.cat([mine, mine.new_zeros(spare, *mine.shape[1:])]) if spare else mine

    # A tied checkpoint may hold either table or both. As in transformers, two that differ are both used.
    tables = [table(name) for name in checkpoint.tables]
    embedding = backend.pack(tables[0])
    head = embedding if len(tables) == 1 or torch.equal(*tables) else backend.pack(tables[1])
    del tables
    head_bias = None
    if "head" in spec.biased_parts:
        head_bias = backend.pack_vector(table(f"{naming.after_blocks(spec.layers, naming.head)}.bias"))
    return Weights(
        embedding=embedding,
        positions=backend.pack(read(f"{naming.positions}.weight")) if naming.positions else None,
        rotaries={
            each: Rotary(backend.pack_vector(frequencies_of(each)), each.switch, each.magnitude)
            for each in spec.rotaries
        },
        blocks=tuple(map(block, range(spec.layers))),
        final_norm=norm(naming.after_blocks(spec.layers, naming.final_norm)),
        head=Projection(spec.layers * len(spec.projections), (head,), (head_bias,)),
    )
