"""The forward pass in two halves, for the steps that read more than each sequence's next logits.

The body runs once for the whole batch. The head then takes a few of its rows at a time, or none, so a long
prompt's logits never exist at once. The arithmetic is that of the whole pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Chunk, CompiledForward, Ops
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.model.forward import body, head
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weights import Weights

Piece = tuple[Tensor, object]  # rows that the body returned, and the adapter that they ran under


class Readout:
    """Each result is valid until its method's next call."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        cache: object,
        backend: Backend[Any, Any],
        peers: TpGroup | None,
    ) -> None:
        rows: list[Tensor] = []

        def given(ops: Ops[Any, Any, Any]) -> Any:
            return ops.external_input(spec.hidden_size, rows.pop)

        all_reduce = peers.sum if peers else None
        run_body = backend.compile(lambda ops: body(spec, weights, cache, ops), all_reduce, eager=True)
        run_head = backend.compile(lambda ops: head(spec, weights, given(ops), ops), eager=True)
        self.body: CompiledForward = peers.on_own_tokens(run_body) if peers else run_body
        self._head = peers.whole(run_head) if peers else run_head
        self._norm = backend.compile(lambda ops: ops.normalize(given(ops), weights.final_norm), eager=True)
        self._rows = rows

    def logits(self, pieces: Sequence[Piece]) -> Tensor:
        return self._run(self._head, pieces)

    def hidden_states(self, piece: Piece) -> Tensor:
        return self._run(self._norm, [piece])

    def _run(self, step: CompiledForward, pieces: Sequence[Piece]) -> Tensor:
        self._rows[:] = [torch.cat([rows for rows, _ in pieces])]  # a copy, which the ops may overwrite
        return step([Chunk([0] * len(rows), 0, (), adapter, 0) for rows, adapter in pieces])
