"""A model's forward passes, compiled for its back end, with their KV cache and state pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Chunk, CompiledForward, Ops
from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.model.forward import LayerCache, body, head
from lorikeet_server.model.weights import Weights

Residuals = tuple[Tensor, object]  # rows that `body` returned, and the adapter that they ran under


class CompiledModel:
    """`forward` gives a step's logits. Each result is valid until the same method's next call.

    A step that scores or pools a prompt runs in two halves instead, with the same arithmetic. `body` runs
    once for the batch, and `logits` takes a few of its rows at a time, which bounds their memory.
    """

    def __init__(
        self,
        partition: Partition,
        weights: Weights,
        backend: Backend[Any, Any],
        blocks: int,
        group: TpGroup | None,
        step_tokens: int = 0,
        state_slots: int = 1,
        window_blocks: int = 0,
        draft_weights: Weights | None = None,
    ) -> None:
        spec, caches = partition.spec, dict[int, LayerCache]()
        self.window_block_count = window_blocks or blocks
        for shape, layers in partition.cache_groups():
            is_windowed = layers[0] in spec.windowed_layers
            cache = backend.make_cache(shape, self.window_block_count if is_windowed else blocks)
            caches |= {layer: (cache, index) for index, layer in enumerate(layers)}
        self.caches, self.block_count = caches, blocks
        shapes, states = partition.state_shapes(), dict[int, dict[str, Tensor]]()
        for (layer, name), state in zip(
            shapes, backend.make_states([*shapes.values()], state_slots), strict=True
        ):
            states.setdefault(layer, {})[name] = state
        self.state_slots = state_slots
        run_body, run_head = partial(body, spec, weights, caches, states), partial(head, spec, weights)
        rows = self._rows = list[Tensor]()

        def given(ops: Ops[Any, Any, Any]) -> Any:
            return ops.external_input(spec.hidden_size, rows.pop)

        all_reduce = group.all_reduce if group else None
        self.forward = backend.compile(lambda ops: run_head(run_body(ops), ops), all_reduce, step_tokens)
        self.body = backend.compile(run_body, all_reduce, step_tokens=None)
        self._head = backend.compile(lambda ops: run_head(given(ops), ops), step_tokens=None)
        self._norm = backend.compile(
            lambda ops: ops.normalize(given(ops), weights.final_norm), step_tokens=None
        )
        self.draft: CompiledForward | None = None  # `forward` for single tokens, with the 4-bit weights
        if copy := draft_weights:
            draft = backend.compile(
                lambda ops: head(spec, copy, body(spec, copy, caches, states, ops), ops), all_reduce
            )
            self.draft = group.with_gathered_logits(draft) if group else draft
        if group:
            self.forward, self._head = map(group.with_gathered_logits, (self.forward, self._head))
            self.body = group.with_local_tokens(self.body)

    def logits(self, residuals: Sequence[Residuals]) -> Tensor:
        return self._run(self._head, residuals)

    def hidden_states(self, residuals: Residuals) -> Tensor:
        return self._run(self._norm, [residuals])

    def _run(self, forward: CompiledForward, residuals: Sequence[Residuals]) -> Tensor:
        self._rows[:] = [torch.cat([rows for rows, _ in residuals])]  # a copy, which the ops may overwrite
        return forward([Chunk([0] * len(rows), 0, (), adapter, 0) for rows, adapter in residuals])


@dataclass(frozen=True)
class LoadedModel:
    """All that a shard holds of its model once it has started."""

    folder: Path
    partition: Partition
    backend: Backend[Any, Any]
    compiled: CompiledModel
    info: InfoResponse
    host_tier_bytes: int
