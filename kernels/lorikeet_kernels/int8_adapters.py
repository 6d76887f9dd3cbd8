"""Rounds an adapter's low-rank terms to int8, for --adapter-dtype int8.

Each row of A and each column of B has a scale. Both belong to one index of the rank, so their product
multiplies `A x`, and the kernels read no scale for an input or an output.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_kernels.interface import LowRank, Update


def rounded_to_int8(updates: Mapping[int, Update]) -> dict[int, Update]:
    """Gains and shifts stay as they are. Terms that pruning has left with a rank of 0 are dropped."""
    return {
        site: replace(update, terms=tuple(_rounded(term) for term in update.terms if term.rank))
        for site, update in updates.items()
    }


def _rounded(term: LowRank) -> LowRank:
    a, b = term.a.float(), {part: each.float() for part, each in term.b.items()}
    largest = [each.abs().amax(-2) for each in b.values()] or [torch.ones_like(a[..., 0])]
    if term.experts and min(map(len, largest)) == 1:  # experts that share a B must share its scales
        largest = [each.amax(0, keepdim=True) for each in largest]
    a_scales, b_scales = _scales(a.abs().amax(-1)), _scales(torch.stack(largest).amax(0))
    return replace(
        term,
        a=_levels(a, a_scales[..., None]),
        b={part: _levels(each, b_scales[..., None, :]) for part, each in b.items()},
        rank_scales=a_scales * b_scales,
    )


def _scales(largest: Tensor) -> Tensor:
    return largest.clamp(min=1e-30) / 127


def _levels(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().to(torch.int8)
