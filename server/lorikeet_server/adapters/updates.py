"""Turns an adapter's placed tensors into one form: for each site, low-rank terms, gains and shifts.

A replaced matrix becomes a term too: its difference from the base's. So the kernels know no special case.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorikeet_kernels.interface import LowRank, Update
from lorikeet_server.adapters.base import ReadBase
from lorikeet_server.adapters.placement import Placed, Placement
from lorikeet_server.adapters.tensor_names import Role
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError

# Returns a tensor by its name. Unless its values are `needed`, it may be on the meta device.
Read = Callable[[str, bool], Tensor]


@dataclass
class _Site:
    terms: list[LowRank] = field(default_factory=list)
    gains: dict[int, Tensor] = field(default_factory=dict)
    shifts: dict[int, Tensor] = field(default_factory=dict)


class Updates:
    """Collects this shard's slice of the updates, and says in words what they are."""

    def __init__(self, share: Partition, base: ReadBase) -> None:
        self.changes: dict[str, dict[str, None]] = {}  # what was done -> the parts, as an ordered set
        self._share, self._spec, self._base = share, share.spec, base
        self._sites: dict[int, _Site] = {}

    def result(self) -> dict[int, Update]:
        return {
            number: Update(tuple(site.terms), site.gains, site.shifts) for number, site in self._sites.items()
        }

    def add(self, placement: Placement, read: Read) -> None:
        for placed in placement.modules:
            needed = {"weight", "bias", "rows"}  # equal copies of the base's take no room
            tensors = {role: read(name, role in needed) for role, name in placed.tensors.items()}
            if placed.module.linear:
                self._add_linear(placed, tensors, placement.vocab_size)
            else:
                self._add_norm(placed, tensors)

    def _add_norm(self, placed: Placed, tensors: dict[Role, Tensor]) -> None:
        module, (part,) = placed.module, placed.module.parts
        kind: Literal["weight", "bias"]
        for kind in ("weight", "bias"):
            if kind in tensors and not torch.equal(
                new := tensors[kind].float(), self._base(module, part, kind).float()
            ):
                site = self._site(self._spec.norm_site(module.layer, module.norm), "replaced", part)
                if kind == "weight":
                    site.gains[0] = new + self._spec.family.norm_offset
                else:
                    site.shifts[0] = new

    def _add_linear(self, placed: Placed, tensors: dict[Role, Tensor], vocab_size: int) -> None:
        module = placed.module
        if placed.transposed_pair:
            tensors["a"], tensors["b"] = tensors["a"].T, tensors["b"].T
        if module.transposed and "weight" in tensors:
            tensors["weight"] = tensors["weight"].T
        bs = {}
        for part in module.parts:
            own = {
                role: tensor if role in ("a", "rows") else self._part_of(placed, part, tensor)
                for role, tensor in tensors.items()
            }
            self._add_all_but_the_pair(placed, part, own, vocab_size)
            if "b" in own:
                bs[part] = own["b"]
        if bs:
            self._add_term(
                placed, "DoRA" if "magnitude" in tensors else "LoRA", tensors["a"], bs, placed.scale
            )

    def _part_of(self, placed: Placed, part: str, tensor: Tensor) -> Tensor:
        assert placed.module.linear
        whole = len(placed.module.parts) == 1
        return tensor if whole else Partition(self._spec).take(placed.module.linear, part, tensor.__getitem__)

    def _add_all_but_the_pair(
        self, placed: Placed, part: str, own: dict[Role, Tensor], vocab_size: int
    ) -> None:
        def base(kind: Literal["weight", "bias"]) -> Tensor:
            tensor = self._base(placed.module, part, kind).float()
            if placed.module.layer is None:
                tensor = _resized(tensor, 1 if part == "embedding" else 0, vocab_size)
            return tensor

        number, index = self._spec.site_of(placed.module.layer, part)
        weight = None
        if "weight" in own or "rows" in own:
            old = base("weight")
            weight = own.get("weight", old).to(torch.float32, copy="rows" in own)
            if "rows" in own:
                (weight.T if part == "embedding" else weight)[list(placed.token_ids)] = own["rows"].float()
            if factors := _factors(weight - old):
                self._add_term(placed, "replaced", factors[0], {part: factors[1]}, 1.0)
        if "magnitude" in own:
            gain = own["magnitude"].float()
            if not gain.is_meta:
                weight = base("weight") if weight is None else weight
                gain = gain / torch.addmm(
                    weight, own["b"].float(), own["a"].float(), alpha=placed.scale
                ).norm(dim=1)
                if not gain.isfinite().all():
                    raise RefusalError(f"DoRA divides by zero in {placed.path}; use an earlier checkpoint")
            self._site(number, "DoRA", part).gains[index] = self._share.columns_of(part, gain)
        shifts = [placed.scale * own["b_bias"].float()] if "b_bias" in own else []
        if "bias" in own and (moved := own["bias"].float() - base("bias")).any():
            shifts.append(moved.to(shifts[0].device) if shifts else moved)
        if shifts:
            site = self._site(number, "bias", part)
            if self._share.adds_bias(part):
                site.shifts[index] = self._share.columns_of(part, torch.stack(shifts).sum(0))

    def _add_term(self, placed: Placed, change: str, a: Tensor, bs: dict[str, Tensor], scale: float) -> None:
        mine = {}
        for part, b in bs.items():
            number, index = self._spec.site_of(placed.module.layer, part)
            site, mine[index] = self._site(number, change, part), self._share.columns_of(part, b)
        site.terms.append(LowRank(self._share.inputs_of(part, a), mine, scale))

    def _site(self, number: int, change: str, part: str) -> _Site:
        self.changes.setdefault(change, {})[part] = None
        return self._sites.setdefault(number, _Site())


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut, or filled with zeros."""
    return pad(tensor.movedim(axis, -1), (0, size - tensor.shape[axis])).movedim(-1, axis)


def _factors(difference: Tensor) -> tuple[Tensor, Tensor] | None:
    """A and B whose product is the difference: its changed rows or columns, and ones that place them."""
    columns, inputs = (difference.any(dim=axis).nonzero().flatten() for axis in (1, 0))
    if not len(columns):
        return None
    if len(columns) <= len(inputs):
        return difference[columns], _ones_at(columns, len(difference)).T
    return _ones_at(inputs, difference.shape[1]), difference[:, inputs]


def _ones_at(places: Tensor, width: int) -> Tensor:
    return torch.zeros(len(places), width).scatter_(1, places[:, None], 1.0)
