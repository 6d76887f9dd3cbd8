"""Matches an adapter's LoRA on experts to the model, in each layout that trainers write.

docs/reference/adapters.md describes the layouts. Each becomes A as [experts, rank, in_features] and B as
[experts, out_features, rank], which are views of the stored tensors wherever those stack the experts.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lorikeet_server.adapters.config import CONFIG, MERGE, OTHER_BASE, LoraConfig, omitted_error
from lorikeet_server.adapters.tensor_names import Shapes, parse_name
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import ExpertsModule, Module
from lorikeet_server.model.spec import LinearSpec
from lorikeet_server.model.weight_names import FUSED_EXPERTS, SEPARATE_EXPERTS

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]*)(?![^.])")
_NESTED = ("base_layer", "")  # PEFT wraps the module once for each parameter; this is the inner one first


@dataclass(frozen=True)
class AdaptedExperts:
    """LoRA of one rank and scale on some experts of a layer, by its tensors' names in the file."""

    paths: tuple[str, ...]  # of the modules or the parameter that the config targets
    module: Module  # the linear layers that B has outputs for
    experts: tuple[int, ...]
    a: tuple[str, ...]
    b: tuple[str, ...]
    rank: int
    scale: float
    # A pair for each expert; a pair in three dimensions; or a flat pair, by the order of B's columns.
    layout: Literal["separate", "stacked", "rank_major", "grouped_by_expert"]
    exchanged: bool = False  # A holds the transpose of B, and B that of A

    def factors(self, read: Callable[[str], Tensor]) -> tuple[Tensor, Tensor]:
        if self.layout == "separate":
            return _stack([*map(read, self.a)]), _stack([*map(read, self.b)])
        a, b = read(self.a[0]), read(self.b[0])
        if self.layout == "stacked":
            return a, b
        a = a.view(len(self.experts), self.rank, -1)
        if self.layout == "rank_major":
            b = b.view(len(b), self.rank, -1).permute(2, 0, 1)
        else:
            b = b.view(len(b), -1, self.rank).transpose(0, 1)
        return (b.mT, a.mT) if self.exchanged else (a, b)


class _Pair(NamedTuple):
    """The names of an A and a B, on a module at or below a layer's experts."""

    parent: str  # the path of the module that holds the experts
    child: str  # the rest of its path
    module: ExpertsModule
    a: str
    b: str

    @property
    def path(self) -> str:
        return f"{self.parent}.{self.child}".rstrip(".")


def place_experts(shapes: Shapes, config: LoraConfig, known: Mapping[str, Module]) -> list[AdaptedExperts]:
    """Place every tensor that lies below one of the `known` ExpertsModules, or refuse the adapter."""
    pairs = list(_pairs(shapes, known))
    if pairs and (config.use_dora or config.lora_bias):
        option = "use_dora" if config.use_dora else "lora_bias"
        raise RefusalError(f"it sets `{option}` and adapts experts, which take only plain LoRA; {MERGE}")
    placed = _parameters([pair for pair in pairs if pair.child in _NESTED], shapes, config)
    placed += _modules([pair for pair in pairs if pair.child not in _NESTED], shapes, config)
    _check_overlaps(placed)
    return placed


def _pairs(shapes: Shapes, known: Mapping[str, Module]) -> Iterator[_Pair]:
    found: dict[tuple[str, str], dict[str, str]] = {}
    for name in sorted(name for name in shapes if ".experts." in name):
        if not (parsed := parse_name(name) or parse_name(f"{name}.weight")):  # a fused weight has no ending
            continue
        head, marker, child = parsed.module.partition(".experts")
        if not isinstance(known.get(head + marker), ExpertsModule) or child[:1] not in ("", "."):
            continue
        if parsed.role not in ("a", "b") or parsed.transposed:
            raise RefusalError(f"it has the tensor {brief(name)}, and experts take only plain LoRA; {MERGE}")
        if (first := found.setdefault((head + marker, child[1:]), {}).setdefault(parsed.role, name)) != name:
            raise RefusalError(f"one tensor is there twice, as {brief(first)} and {brief(name)}; keep one")
    for (parent, child), names in found.items():
        if len(names) < 2:
            raise RefusalError(f"the tensor {brief(*names.values())} lacks its other half; save it again")
        module = known[parent]
        assert isinstance(module, ExpertsModule)
        yield _Pair(parent, child, module, names["a"], names["b"])


def _modules(pairs: Sequence[_Pair], shapes: Shapes, config: LoraConfig) -> list[AdaptedExperts]:
    """Ordinary LoRA on each expert's modules, and Tinker's, whose path has no expert's number."""
    placed, groups = [], dict[tuple[str, str, int, float], list[tuple[int, _Pair]]]()
    for pair in pairs:
        path, number, count = pair.path, _NUMBER.search(pair.child), pair.module.linears[0].experts
        pattern = _NUMBER.sub("{}", pair.child) if number else "{}." + pair.child
        if pattern not in SEPARATE_EXPERTS or (number and int(number[0]) >= count):
            raise RefusalError(f"it adapts {brief(path)}, which none of the {count} experts is; {OTHER_BASE}")
        if omitting := config.field_that_omits(path, pair.module.number):
            raise omitted_error(path, omitting)
        rank, scale = config.rank(path), config.scale(path)
        if number:
            groups.setdefault((pair.parent, pattern, rank, scale), []).append((int(number[0]), pair))
            continue
        part, every = pair.module.part(SEPARATE_EXPERTS[pattern]), tuple(range(count))
        for name, wanted in ((pair.a, (rank, part.features[1])), (pair.b, (part.features[0], rank))):
            _check_shape(name, shapes, (1 if shapes[name][:1] == (1,) else count, *wanted), rank)
        placed.append(AdaptedExperts((path,), part, every, (pair.a,), (pair.b,), rank, scale, "stacked"))
    for (_, pattern, rank, scale), members in groups.items():
        part = members[0][1].module.part(SEPARATE_EXPERTS[pattern])
        outputs, inputs = part.features
        for _, pair in members:
            _check_shape(pair.a, shapes, (rank, inputs), rank)
            _check_shape(pair.b, shapes, (outputs, rank), rank)
        paths, experts, a, b = zip(*((pair.path, at, pair.a, pair.b) for at, pair in members), strict=True)
        placed.append(AdaptedExperts(paths, part, experts, a, b, rank, scale, "separate"))
    return placed


def _parameters(pairs: Sequence[_Pair], shapes: Shapes, config: LoraConfig) -> list[AdaptedExperts]:
    """PEFT's `target_parameters`. Shapes show whether A and B are exchanged, unless the matrix is square."""
    placed = [_parameter(pair, shapes, config) for pair in pairs]
    shown = {each.exchanged for each in placed if len(set(each.module.features)) == 2}
    for index, (pair, each) in enumerate(zip(pairs, placed, strict=True)):
        if len(set(each.module.features)) == 2:
            continue
        exchanged = min(shown) if len(shown) == 1 else _exchanges(config.peft_version, pair.module.transposed)
        if exchanged is None:
            raise RefusalError(
                f"{each.paths[0]} is square, so only PEFT's version tells which of A and B takes the input, "
                f"and `peft_version` is {brief(config.peft_version or None)}; in {CONFIG}, set it to the "
                "release whose layout the adapter was trained with"
            )
        placed[index] = replace(each, exchanged=exchanged)
    return placed


def _parameter(pair: _Pair, shapes: Shapes, config: LoraConfig) -> AdaptedExperts:
    """The tensors' names don't say which parameter they belong to, but the two never have the same sides."""
    parts = {f"{pair.parent}.{name}": pair.module.part(linears) for name, linears in FUSED_EXPERTS.items()}
    if not (targets := list(filter(config.targets_parameter, parts))):
        raise omitted_error(pair.parent, "target_parameters")
    sides = shapes[pair.b][:1] + shapes[pair.a][1:]
    by_nesting = targets[0 if pair.child else -1]
    path = next((each for each in targets if parts[each].features in (sides, sides[::-1])), by_nesting)
    part, rank, count = parts[path], config.rank(path), pair.module.linears[0].experts
    exchanged = sides == part.features[::-1]
    outputs, inputs = sides if exchanged else part.features
    _check_shape(pair.a, shapes, (count * rank, inputs), rank)
    _check_shape(pair.b, shapes, (outputs, rank * count), rank)
    layout = "rank_major" if rank == 1 else config.lora_B_layout[path.rpartition(".")[2]]  # 1 has one order
    if layout is None:
        raise RefusalError(
            "Unsloth saved it without `lora_B_layout`, and has ordered the experts in B in two ways; "
            f'add "lora_B_layout": "grouped_by_expert" to {CONFIG} if unsloth_zoo before 2026.9.6 trained '
            'it, or "rank_major" if a later one or PEFT alone did'
        )
    every, scale = tuple(range(count)), config.scale(path)
    return AdaptedExperts((path,), part, every, (pair.a,), (pair.b,), rank, scale, layout, exchanged)


def _exchanges(version: str, transposed: bool) -> bool | None:
    """Whether that PEFT exchanged A and B, if that can be told. `transposed` is how the model holds experts.

    At first PEFT took every stack for [experts, in_features, out_features]. 0.19.0 then swapped the sides of
    the wrong stacks, and 0.19.1 of the right ones. Each change came while a `dev` version stood still.
    """
    if not (found := re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})(.*dev)?", version)):
        return False if transposed and not version else None  # other tools name no version either
    release = tuple(map(int, found.groups()[:3]))
    if found[4] and (release == (0, 19, 1) or (transposed and release == (0, 18, 2))):
        return None
    return release == (0, 19, 0) if transposed else release < (0, 19, 1)


def _check_shape(name: str, shapes: Shapes, wanted: tuple[int, ...], rank: int) -> None:
    if shapes[name] != wanted:
        raise RefusalError(
            f"the tensor {name} has the shape {brief(shapes[name])}, where this model's experts need "
            f"{list(wanted)} at the rank of {rank} in its {CONFIG} (`r`, `rank_pattern`); "
            f"take both files from the same run, and {OTHER_BASE}"
        )


def _check_overlaps(placed: Sequence[AdaptedExperts]) -> None:
    earlier: dict[LinearSpec, list[AdaptedExperts]] = {}
    for each in placed:
        for linear in each.module.linears:
            for other in earlier.setdefault(linear, []):
                if not set(each.experts).isdisjoint(other.experts):
                    raise RefusalError(
                        f"it adapts an expert twice, with tensors such as {brief(other.a[0])} and "
                        f"{brief(each.a[0])}; keep the tensors of one layout"
                    )
            earlier[linear].append(each)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Like torch.stack, but a view if the tensors are evenly spaced views, as in the fast path's files."""
    first, offsets = tensors[0], [int(each.storage_offset()) for each in tensors]
    step = offsets[1] - offsets[0] if len(offsets) > 1 else 1
    is_even = step > 0 and offsets == list(range(offsets[0], offsets[-1] + 1, step))
    if is_even and all(each.untyped_storage() is first.untyped_storage() for each in tensors):
        return first.as_strided((len(tensors), *first.shape), (step, *first.stride()))
    return torch.stack(list(tensors))
