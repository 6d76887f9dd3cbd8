"""Pools a prompt's final hidden states, which arrive chunk by chunk, into one vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorikeet_server.adapters.classifier import Classifier


@dataclass(frozen=True)
class Pooler:
    positions: range  # the mean of their states is taken
    classifier: Classifier | None
    total: Tensor | None = None  # the sum of the states so far

    def added(self, states: Tensor) -> "Pooler":
        # Row by row on a CPU, so that the sum doesn't depend on where the chunks end.
        rows = states.sum(0, keepdim=True).cpu() if states.is_cuda else states
        total = torch.zeros(rows.shape[1], dtype=torch.float64) if self.total is None else self.total.clone()
        for row in rows:
            total += row
        return replace(self, total=total)

    def vector(self) -> Tensor:
        assert self.total is not None
        mean = self.total / len(self.positions)
        return (self.classifier.logits(mean) if self.classifier else mean).float()


def pooler_for(pooling: str, prompt: Sequence[int], classifier: Classifier | None) -> Pooler:
    """The pooler for "mean", "last" or "classify". The last needs the adapter's `classifier`."""
    last = len(prompt) - 1
    if pooling != "classify":
        return Pooler(range(0 if pooling == "mean" else last, last + 1), None)
    assert classifier is not None
    last = next((at for at in range(last, 0, -1) if prompt[at] != classifier.pad_id), 0)
    return Pooler(range(last, last + 1), classifier)
