"""Linear layers with a chunk's adapter, alone and as a mixture of experts."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from lorikeet_kernels.interface import Chunk, ClampedSwiglu, Experts, Projection, Routing, Update, Weight
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized
from lorikeet_kernels.reference.rowwise import activate

Matrix = Weight | list[Weight]  # the list has a weight for each expert


def product(x: Tensor, weight: Matrix) -> Tensor:
    assert not isinstance(weight, list)
    if isinstance(weight, Quantized):
        return weight.product(x)
    return linear(x, weight.floats() if isinstance(weight, Mxfp4) else weight.float())


def update_at(chunk: Chunk, site: int) -> Update:
    updates: dict[int, Update] = chunk.adapter or {}
    return updates.get(site, Update())


def with_update(base: Tensor, update: Update, part: int, shrink: Callable[[Tensor], Tensor]) -> Tensor:
    """One part's base output with an adapter's update. `shrink` multiplies the input by an A."""
    for term in update.terms:
        if part in term.b:
            scale = term.scale if term.rank_scales is None else term.scale * term.rank_scales
            base = base + (scale * shrink(term.a.float())) @ term.b[part].float().T
    return base * update.gains.get(part, 1) + update.shifts.get(part, 0)


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts and their weights, both [rows, top_k]."""
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    chosen, weights = order[:, : routing.top_k], []
    for place in range(routing.top_k):
        own = ranked[:, place, None]
        rivals = ranked[:, : routing.top_k] if routing.among == "chosen" else ranked
        if routing.among == "near":
            left = ranked[:, place:]
            rivals = left.masked_fill((own - left) / left.abs().maximum(own) > routing.margin, -torch.inf)
        weights.append(1 / (rivals - own).exp().sum(1))
    return chosen, torch.stack(weights, dim=1) * (1 if routing.scales is None else routing.scales[chosen])


def mix_experts(experts: Experts[Matrix], x: Tensor, logits: Tensor, chunk: Chunk) -> Tensor:
    def parts(projection: Projection[Matrix], expert: int, inputs: Tensor) -> Iterator[Tensor]:
        terms = [term for term in update_at(chunk, projection.site).terms if expert in term.experts]
        update = Update(tuple(term.of_expert(term.experts.index(expert)) for term in terms))
        for part, (weights, biases) in enumerate(zip(projection.weights, projection.biases, strict=True)):
            assert isinstance(weights, list)
            y = with_update(product(inputs, weights[expert]), update, part, partial(linear, inputs))
            yield y if biases is None else y + biases[expert]

    chosen, weights = _route(logits, experts.routing)
    activation, out = experts.activation, torch.zeros_like(x)
    for expert in set(chosen.flatten().tolist()):
        rows, places = torch.where(chosen == expert)
        gate, up = parts(experts.up, expert, x[rows])
        if isinstance(activation, ClampedSwiglu):
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            inner = (up + 1) * gate * torch.sigmoid(activation.alpha * gate)
        else:
            inner = activate(gate, activation) * up
        (down,) = parts(experts.down, expert, inner)
        out[rows] += weights[rows, places, None] * down
    return out
