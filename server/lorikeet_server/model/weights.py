"""Reads a checkpoint one tensor at a time, and has the back end pack it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Projection, RmsNorm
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
from lorikeet_server.model.spec import ModelSpec, site_of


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
    blocks: tuple[Block, ...]
    final_norm: RmsNorm
    head: Projection[Any]


def load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, backend: Backend[Any, Any], advance: Callable[[int], object]
) -> Weights:
    """`advance` is told how many parameters each read brought."""

    def read(name: str) -> Tensor:
        tensor = checkpoint.read(name)
        advance(tensor.numel())
        return tensor

    def norm(name: str) -> RmsNorm:
        return RmsNorm(read(name).float(), spec.norm_epsilon)

    def block(layer: int) -> Block:
        prefix = f"{BLOCKS}.{layer}"
        weights: dict[str, Any] = {}
        biases: dict[str, Tensor] = {}
        for module, parts in spec.modules.items():
            columns = [spec.shape(part)[0] for part in parts]
            slices = torch.split(read(f"{prefix}.{module}.weight"), columns)
            weights.update(zip(parts, map(backend.pack, slices), strict=True))
            if parts[0] in spec.biased_parts:
                slices = torch.split(read(f"{prefix}.{module}.bias").float(), columns)
                biases.update(zip(parts, slices, strict=True))
        projections = [
            Projection(
                site_of(layer, parts[0])[0], tuple(map(weights.get, parts)), tuple(map(biases.get, parts))
            )
            for parts in PROJECTIONS
        ]
        return Block(norm(f"{prefix}.{ATTENTION_NORM}"), norm(f"{prefix}.{MLP_NORM}"), *projections)

    # A tied checkpoint may hold either table or both. As in transformers, two that differ are both used.
    tables = [read(name) for name in (EMBEDDING, HEAD) if name in checkpoint]
    embedding = backend.pack(tables[0])
    head = embedding if len(tables) == 1 or torch.equal(*tables) else backend.pack(tables[1])
    del tables
    return Weights(
        embedding=embedding,
        blocks=tuple(map(block, range(spec.layers))),
        final_norm=norm(FINAL_NORM),
        head=Projection(spec.layers * len(PROJECTIONS), (head,), (None,)),
    )
