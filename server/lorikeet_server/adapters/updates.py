"""Turns an adapter's placed tensors into one form: for each site, low-rank terms, gains and shifts.

A replaced matrix becomes a term too: its difference from the base's. So the kernels know no special case.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorikeet_kernels.interface import LowRank, Update
from lorikeet_server.adapters.experts import AdaptedExperts
from lorikeet_server.adapters.placement import AdaptedModule, AdapterPlacement
from lorikeet_server.adapters.tensor_names import Role
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import LinearSpec, NormSpec

# Returns an adapter's tensor by name. Unless the flag asks for its values, it may be on the meta device.
Read = Callable[[str, bool], Tensor]
# Returns the base model's whole "weight" or "bias", as Checkpoint.read does.
ReadBase = Callable[[LinearSpec | NormSpec, str], Tensor]


@dataclass
class _Site:
    terms: list[LowRank] = field(default_factory=list)
    gains: dict[int, Tensor] = field(default_factory=dict)
    shifts: dict[int, Tensor] = field(default_factory=dict)


class UpdateBuilder:
    """Collects this rank's slice of an adapter's updates, and a description of them."""

    def __init__(self, partition: Partition, base: ReadBase) -> None:
        self.changes: dict[
            str, dict[str, None]
        ] = {}  # a kind of change -> the layers' names, as an ordered set
        self._partition, self._base = partition, base
        self._sites: dict[int, _Site] = {}

    def result(self) -> dict[int, Update]:
        return {
            number: Update(tuple(site.terms), site.gains, site.shifts) for number, site in self._sites.items()
        }

    def add(self, placement: AdapterPlacement, read: Read) -> None:
        for placed in placement.modules:
            # The values of these decide the size, since a copy of the base's takes none.
            needed = {"weight", "bias", "rows"}
            tensors = {role: read(name, role in needed) for role, name in placed.tensors.items()}
            if placed.module.norm:
                self._add_norm(placed.module.norm, tensors)
            else:
                self._add_linears(placed, tensors, placement.vocab_size)
        for experts in placement.experts:
            self._add_experts(experts, *experts.factors(lambda name: read(name, False)))

    def _add_experts(self, placed: AdaptedExperts, a: Tensor, b: Tensor) -> None:
        bs = {}
        for linear in placed.module.linears:
            site = self._site(linear.site, "LoRA", linear.name)
            outputs, inputs = self._partition.window(linear)
            bs[linear.part] = placed.module.select_stacked(linear, outputs, b)
        site.terms.append(LowRank(a[..., inputs], bs, placed.scale, placed.experts))

    def _add_norm(self, norm: NormSpec, tensors: dict[Role, Tensor]) -> None:
        for kind, tensor in tensors.items():
            if not torch.equal(new := tensor.float(), self._base(norm, kind).float()):
                site = self._site(norm.site, "replaced", f"{norm.name} norm")
                if kind == "weight":
                    site.gains[0] = new + norm.offset
                else:
                    site.shifts[0] = new

    def _add_linears(self, placed: AdaptedModule, tensors: dict[Role, Tensor], vocab_size: int) -> None:
        module = placed.module
        if placed.transposed_pair:
            tensors["a"], tensors["b"] = tensors["a"].T, tensors["b"].T
        if module.transposed and "weight" in tensors:
            tensors["weight"] = tensors["weight"].T
        bs = {}
        for linear in module.linears:
            own, outputs = dict(tensors), slice(0, linear.out_features)
            if len(module.linears) > 1:
                for role in own.keys() - {"a"}:
                    own[role] = module.select(linear, outputs, own[role].__getitem__)
            self._add_all_but_lora(placed, linear, own, vocab_size)
            if "b" in own:
                bs[linear] = own["b"]
        if bs:
            self._add_term("DoRA" if "magnitude" in tensors else "LoRA", tensors["a"], bs, placed.scale)

    def _add_all_but_lora(
        self, placed: AdaptedModule, linear: LinearSpec, own: dict[Role, Tensor], vocab_size: int
    ) -> None:
        """Add one linear layer's replaced weight or rows, its DoRA magnitudes and its biases."""
        partition, table = self._partition, placed.module.table

        def base(kind: str) -> Tensor:
            tensor = self._base(linear, kind).float()
            return _resized(tensor, 1 if table == "embedding" else 0, vocab_size) if table else tensor

        factors = None
        if table and ("weight" in own or "rows" in own):
            factors = _table_factors(self._base(linear, "weight"), own, placed, vocab_size)
        elif "weight" in own:
            factors = _factors(own["weight"].float() - base("weight"))
        if factors:
            self._add_term("replaced", factors[0], {linear: factors[1]}, 1.0)
        if "magnitude" in own:
            gain = own["magnitude"].float()
            if not gain.is_meta:
                weight = torch.addmm(base("weight"), *factors[::-1]) if factors else base("weight")
                merged = torch.addmm(weight, own["b"].float(), own["a"].float(), alpha=placed.scale)
                gain = gain / merged.norm(dim=1)
                if not gain.isfinite().all():
                    raise RefusalError(f"DoRA divides by zero in {placed.path}; use an earlier checkpoint")
            self._site(linear.site, "DoRA", linear.name).gains[linear.part] = partition.slice_outputs(
                linear, gain
            )
        shifts = [placed.scale * own["b_bias"].float()] if "b_bias" in own else []
        if "bias" in own and (moved := own["bias"].float() - base("bias")).any():
            shifts.append(moved.to(shifts[0].device) if shifts else moved)
        if shifts:
            site = self._site(linear.site, "bias", linear.name)
            if partition.adds_bias(linear):
                site.shifts[linear.part] = partition.slice_outputs(linear, torch.stack(shifts).sum(0))

    def _add_term(self, change: str, a: Tensor, bs: dict[LinearSpec, Tensor], scale: float) -> None:
        """The linear layers in `bs` share `a`, and are parts of one projection."""
        sliced = {}
        for linear, b in bs.items():
            site = self._site(linear.site, change, linear.name)
            sliced[linear.part] = self._partition.slice_outputs(linear, b)
        site.terms.append(LowRank(self._partition.slice_inputs(linear, a), sliced, scale))

    def _site(self, number: int, change: str, name: str) -> _Site:
        self.changes.setdefault(change, {})[name] = None
        return self._sites.setdefault(number, _Site())


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut an axis to `size`, or pad it with zeros."""
    return pad(tensor.movedim(axis, -1), (0, size - tensor.shape[axis])).movedim(-1, axis)


def _factors(difference: Tensor) -> tuple[Tensor, Tensor] | None:
    """An A and a B whose product is exactly `difference`: its nonzero rows or columns, and a 0/1 matrix."""
    outputs, inputs = (difference.any(dim=axis).nonzero().flatten() for axis in (1, 0))
    if not len(outputs):
        return None
    if len(outputs) <= len(inputs):
        return difference[outputs], _ones_at(outputs, len(difference)).T
    return _ones_at(inputs, difference.shape[1]), difference[:, inputs]


def _table_factors(
    base: Tensor, own: dict[Role, Tensor], placed: AdaptedModule, vocab_size: int
) -> tuple[Tensor, Tensor] | None:
    """Like `_factors`, for the embedding or the head. Only changed rows are converted to float32.

    A whole table would take gigabytes, which the caches may not have left, and most adapters change few rows.
    """
    is_embedding = placed.module.table == "embedding"
    old, new = base.T if is_embedding else base, own.get("weight")
    changed = torch.full([vocab_size], new is not None)
    if new is not None:
        new, shared = new.T if is_embedding else new, min(len(old), vocab_size)
        for flags, ours, theirs in zip(
            *(torch.split(each[:shared], 4096) for each in (changed, new, old)), strict=True
        ):
            flags.copy_((ours != theirs).any(dim=1))
    changed[list(placed.token_ids)] = True
    tokens = changed.nonzero().flatten()
    difference = torch.zeros(len(tokens), old.shape[1]) if new is None else new[tokens].float()
    if "rows" in own:
        difference[torch.searchsorted(tokens, torch.tensor(placed.token_ids))] = own["rows"].float()
    known = tokens[tokens < len(old)]
    difference[: len(known)] -= old[known]
    if not (factors := _factors(difference)):
        return None
    a, b = factors[0], torch.zeros(vocab_size, len(factors[0])).index_copy_(0, tokens, factors[1])
    return (b.T, a.T) if is_embedding else (a, b)


def _ones_at(indices: Tensor, width: int) -> Tensor:
    return torch.zeros(len(indices), width).scatter_(1, indices[:, None], 1.0)
