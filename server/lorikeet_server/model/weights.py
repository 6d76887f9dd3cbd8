"""Reads a checkpoint one tensor at a time, and has the back end pack it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Projection, RmsNorm
from lorikeet_server.files import ALL
from lorikeet_server.model.checkpoint import (
    ATTENTION_NORM,
    BLOCKS,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MLP_NORM,
    Checkpoint,
)
from lorikeet_server.model.families import PROJECTIONS
from lorikeet_server.model.share import Share
from lorikeet_server.model.spec import site_of


@dataclass(frozen=True)
class Block:
    attention_norm: RmsNorm
    mlp_norm: RmsNorm
    qkv: Projection[Any]
    out: Projection[Any]
    gate_up: Projection[Any]
    down: Projection[Any]


@dataclass(frozen=True)
class Weights:
    embedding: Any
    rotary_frequencies: Tensor
    blocks: tuple[Block, ...]
    final_norm: RmsNorm
    head: Projection[Any]


def load_weights(
    checkpoint: Checkpoint, share: Share, backend: Backend[Any, Any], advance: Callable[[int], object]
) -> Weights:
    """Reads only this shard's slices. `advance` is told how many parameters each read brought."""
    spec = share.spec

    def read(name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        tensor = checkpoint.read(name, rows, columns)
        advance(tensor.numel())
        return tensor

    def norm(name: str) -> RmsNorm:
        return RmsNorm(backend.pack_vector(read(name)), spec.norm_epsilon)

    def projection(layer: int, parts: tuple[str, ...]) -> Projection[Any]:
        weights, biases = [], []
        for part in parts:
            (module, whole), (columns, inputs) = spec.rows_of(part), share.of(part)
            name, rows = f"{BLOCKS}.{layer}.{module}", slice(whole[columns].start, whole[columns].stop)
            weights.append(read(f"{name}.weight", rows, inputs))
            biased = part in spec.biased_parts and share.adds_bias(part)
            biases.append(backend.pack_vector(read(f"{name}.bias", rows)) if biased else None)
        return Projection(site_of(layer, parts[0])[0], backend.pack_parts(weights), tuple(biases))

    def block(layer: int) -> Block:
        norms = [norm(f"{BLOCKS}.{layer}.{name}") for name in (ATTENTION_NORM, MLP_NORM)]
        return Block(norms[0], norms[1], *(projection(layer, parts) for parts in PROJECTIONS))

    def table(name: str) -> Tensor:
        mine = read(name, slice(share.tokens.start, share.tokens.stop))
        spare = share.table_rows - len(mine)
        return torch.nn.functional.pad(mine, (0, 0, 0, spare)) if spare else mine

    # A tied checkpoint may hold either table or both. As in transformers, two that differ are both used.
    tables = [table(name) for name in (EMBEDDING, HEAD) if name in checkpoint]
    embedding = backend.pack(tables[0])
    head = embedding if len(tables) == 1 or torch.equal(*tables) else backend.pack(tables[1])
    del tables
    exponents = torch.arange(0, spec.rotary_size, 2, dtype=torch.float32) / spec.rotary_size
    return Weights(
        embedding=embedding,
        rotary_frequencies=backend.pack_vector((spec.rope_theta**exponents).reciprocal()),
        blocks=tuple(map(block, range(spec.layers))),
        final_norm=norm(FINAL_NORM),
        head=Projection(spec.layers * len(PROJECTIONS), (head,), (None,)),
    )
