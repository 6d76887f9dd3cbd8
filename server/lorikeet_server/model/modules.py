"""Joins a spec with a weight-name map: the modules that transformers' model has, by their paths.

Checkpoints and adapters are both keyed by these paths.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from lorikeet_server.model.spec import LinearSpec, ModelSpec, NormSpec
from lorikeet_server.model.weight_names import EXPERTS, FUSED_EXPERTS, WeightNames
from lorikeet_server.model.wrappers import is_in_tower

_DRAFT_HEAD = re.compile(r"(^|\.)mtp\.")  # for multi-token prediction
_MAKES_KV = re.compile(r"\.layers\.(\d{1,4})\.self_attn\.[kv]_(?:proj|norm)\.")


@dataclass(frozen=True)
class Module:
    """A norm, or one or more linear layers that are stacked in one weight."""

    linears: tuple[LinearSpec, ...] = ()
    norm: NormSpec | None = None
    transposed: bool = False  # its weight is stored as [in_features, out_features]
    interleaved: bool = False  # its linear layers alternate head by head, or else output by output
    number: int | None = field(default=None, compare=False)  # its layer's, as its path has it

    @property
    def members(self) -> tuple[LinearSpec | NormSpec, ...]:
        return (self.norm,) if self.norm else self.linears

    @property
    def table(self) -> str:
        """Its name if it is the "embedding" or the "head", with a row for each token. Otherwise empty."""
        return next((linear.name for linear in self.linears if linear.layer is None), "")

    @property
    def features(self) -> tuple[int, int]:
        return sum(linear.out_features for linear in self.linears), self.linears[0].in_features

    @property
    def is_possible(self) -> bool:
        """Interleaved q, k and v can't have grouped queries."""
        return not self.interleaved or len({linear.heads for linear in self.linears}) == 1

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The stored shapes of its "weight" and, if it has one, its "bias"."""
        shape: tuple[int, ...] = (self.norm.width,) if self.norm else self.features
        bias = {"bias": shape[:1]} if self.members[0].bias else {}
        return {"weight": shape[::-1] if self.transposed else shape, **bias}

    def select(self, linear: LinearSpec, outputs: slice, read: Callable[[slice], Tensor]) -> Tensor:
        """Some outputs of one of its linear layers. `read` slices the whole weight, bias or LoRA B."""
        index, count = self.linears.index(linear), len(self.linears)
        if self.interleaved:
            heads = read(slice(count * outputs.start, count * outputs.stop))
            head_size = linear.out_features // linear.heads if linear.heads else 1
            return heads.reshape(-1, count, head_size, *heads.shape[1:])[:, index].flatten(0, 1)
        first = sum(earlier.out_features for earlier in self.linears[:index])
        return read(slice(first + outputs.start, first + outputs.stop))

    def select_stacked(self, linear: LinearSpec, outputs: slice, stack: Tensor) -> Tensor:
        """Like `select`, for a tensor whose first dimension is the experts. The result is a view."""
        return self.select(linear, outputs, stack.transpose(0, 1).__getitem__).transpose(0, 1)


class ExpertsModule(Module):
    """The module that holds a layer's experts, in one of the layouts that weight_names.py lists."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of its parameters, if it has the fused layout."""
        shapes = {}
        for name, linears in FUSED_EXPERTS.items():
            for kind, shape in self.part(linears).shapes().items():
                shape = shape[::-1] if self.transposed else shape
                shapes[name if kind == "weight" else f"{name}_bias"] = (self.linears[0].experts, *shape)
        return shapes

    def part(self, names: tuple[str, ...]) -> Module:
        """Some linear layers of one expert, as an ordinary module."""
        linears = tuple(linear for linear in self.linears if linear.name in names)
        return Module(linears, interleaved=self.interleaved and len(linears) > 1, number=self.number)


def modules_of(spec: ModelSpec, names: WeightNames) -> dict[str, Module]:
    end = names.first_layer + len(spec.layers)
    modules = {
        names.embedding: Module((spec.embedding,), transposed=True),
        names.head.format(end=end): Module((spec.head,)),
        names.final_norm.format(end=end): Module(norm=spec.norms[None, "final"]),
    }
    for layer, number in enumerate(range(names.first_layer, end)):
        for role, name in names.norms.items():
            if norm := spec.norms.get((layer, role)):
                modules[names.in_layer(layer, name)] = Module(norm=norm, number=number)
        for name, stacked in names.linears.items():
            if not all((layer, each) in spec.linears for each in stacked):
                continue
            linears = tuple(spec.linears[layer, each] for each in stacked)
            if stacked == EXPERTS:
                layout = names.interleaved_experts
                modules[names.in_layer(layer, name)] = ExpertsModule(linears, None, layout, layout, number)
            else:
                interleaved = name in names.interleaved
                modules[names.in_layer(layer, name)] = Module(
                    linears, None, names.transposed, interleaved, number
                )
    return modules


def checkpoint_shapes(spec: ModelSpec, names: WeightNames) -> dict[str, tuple[int, ...]]:
    """The tensors of an unquantised checkpoint. It lists the embedding and the head even if tied."""
    modules = modules_of(spec, names)
    shapes = {f"{path}.{kind}": shape for path in modules for kind, shape in modules[path].shapes().items()}
    for index, layer in enumerate(spec.layers):
        shapes |= {names.tensor(index, each.name): each.shape for each in layer.tensors}
    if spec.input_table_width:
        shapes[names.input_table] = spec.vocab_size, spec.input_table_width
    if spec.family.learned_positions:
        shapes[f"{names.positions}.weight"] = spec.context_length, spec.hidden_size
    return shapes


def is_unreached(tensor: str, spec: ModelSpec) -> bool:
    """Whether a checkpoint's or an adapter's tensor is for a module that no text passes through.

    Those are the towers, a draft head, and the key and value projections of a layer that shares KV.
    """
    found = _MAKES_KV.search(tensor)
    if found and int(found[1]) < len(spec.layers) and spec.layers[int(found[1])].kv_source is not None:
        return True
    return is_in_tower(tensor, spec.model_type) or bool(_DRAFT_HEAD.search(tensor))
