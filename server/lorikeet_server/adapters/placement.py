"""Matches every tensor of an adapter to a module of the model, or refuses the adapter."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lorikeet_server.adapters.config import CONFIG, MERGE, OTHER_BASE, LoraConfig, omitted_error
from lorikeet_server.adapters.experts import AdaptedExperts, place_experts
from lorikeet_server.adapters.tensor_names import Role, Shapes, is_saved_copy, parse_name
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import ExpertsModule, Module, is_unreached, modules_of
from lorikeet_server.model.spec import LinearSpec, ModelSpec, NormSpec
from lorikeet_server.model.wrappers import prefixes_in

_LORA_ROLES: set[Role] = {"a", "b", "b_bias", "magnitude"}
_SCORE = Module()  # a classifier's head, which the base model lacks
_LAYER_NUMBER = re.compile(r"\.(0|[1-9][0-9]*)\.")


@dataclass
class AdaptedModule:
    """An adapter's tensors for one module, by their names in the file."""

    path: str
    module: Module
    tensors: dict[Role, str] = field(default_factory=dict)
    scale: float = 0.0
    transposed_pair: bool = False  # A and B are stored transposed
    token_ids: tuple[int, ...] = ()  # the tokens that its "rows" replace


@dataclass(frozen=True)
class AdapterPlacement:
    modules: list[AdaptedModule]
    vocab_size: int
    classifier: AdaptedModule | None = None
    skipped: tuple[str, ...] = ()  # tensors for modules that no text passes through
    experts: Sequence[AdaptedExperts] = ()


def place(shapes: Shapes, config: LoraConfig, spec: ModelSpec) -> AdapterPlacement:
    if not shapes:
        raise RefusalError(
            "its weights file holds no tensors, as happens when a model is saved while it is sharded "
            "by DeepSpeed or FSDP; save it again"
        )
    skipped = _skipped(shapes, spec)
    shapes = {name: shapes[name] for name in shapes.keys() - skipped}
    known = _adaptable_modules(spec, config.task_type, shapes)
    experts = place_experts(shapes, config, known)
    known = {path: each for path, each in known.items() if not isinstance(each, ExpertsModule)}
    modules = _group(shapes.keys() - {name for each in experts for name in each.a + each.b}, known, spec)
    _check_overlaps(modules)
    _check_promises(modules, config, known)
    embedding = next((each.path for each in modules if each.module.table == "embedding"), "")
    for placed in modules:
        if placed.tensors.keys() & _LORA_ROLES:
            _check_pair(placed, config)
            placed.scale = config.scale(placed.path)
        if "rows" in placed.tensors:
            placed.token_ids = config.token_ids(placed.path, is_embedding=placed.module.table == "embedding")
            if spec.tied_head and not placed.token_ids:  # PEFT may save the embedding's rows for the head too
                placed.token_ids = config.token_ids(embedding, is_embedding=True)
    classifier = _take_classifier(modules, shapes, config, spec) if config.task_type == "SEQ_CLS" else None
    vocab_size = _vocab_size(modules, shapes, spec)
    if vocab_size > spec.vocab_size and spec.input_table_width:
        raise RefusalError(f"it adds tokens, for which the model has no per-layer inputs; {MERGE}")
    for placed in modules:
        _check_shapes(placed, shapes, config.rank(placed.path) if "a" in placed.tensors else 0, vocab_size)
    tables = {module.table: module for module in known.values() if module.table}
    if spec.tied_head and not classifier:
        _share_between_tables(modules, tables, config)
    for table in tables.values():
        _check_new_tokens(modules, table, spec, vocab_size)
    return AdapterPlacement(modules, vocab_size, classifier, skipped, experts)


def _skipped(shapes: Shapes, spec: ModelSpec) -> tuple[str, ...]:
    skipped = sorted(name for name in shapes if is_unreached(name, spec))
    if skipped and len(skipped) == len(shapes):
        raise RefusalError(
            f"it adapts only modules that no text passes through ({brief(skipped[0])}), such as a vision "
            "tower, so it would give the base model's answers; train it on the language model too"
        )
    return tuple(skipped)


def _adaptable_modules(spec: ModelSpec, task: str, shapes: Shapes) -> dict[str, Module]:
    """The modules under all the family's names. A LoRA on a fused module fits split ones, and back."""
    known: dict[str, Module] = {}
    for names in spec.family.adapter_names:
        known |= {
            path: each for path, each in modules_of(spec, names).items() if not (each.norm or each.table)
        }
    for names in spec.family.weight_names:
        known |= {path: each for path, each in modules_of(spec, names).items() if each.is_possible}
    prefixes = prefixes_in(shapes, spec.model_type)
    known |= {prefix.path(path): each for prefix in prefixes for path, each in known.items()}
    if task == "SEQ_CLS":
        return {path: each for path, each in known.items() if each.table != "head"} | {"score": _SCORE}
    if task == "FEATURE_EXTRACTION":  # trained on the model without its head, whose paths are shorter
        return {path.removeprefix("model."): each for path, each in known.items()} | known
    return known


def _group(names: Iterable[str], known: Mapping[str, Module], spec: ModelSpec) -> list[AdaptedModule]:
    modules: dict[str, AdaptedModule] = {}
    for name in sorted(names):
        parsed = parse_name(name)
        module = known.get(parsed.module) if parsed else None
        if parsed is None or module is None or (parsed.transposed and module.table == "embedding"):
            raise _no_place(name, parsed.module if parsed else "", known, spec)
        placed = modules.setdefault(parsed.module, AdaptedModule(parsed.module, module))
        placed.transposed_pair |= parsed.transposed
        first = placed.tensors.setdefault(parsed.role, name)
        if is_saved_copy(name) != is_saved_copy(first):  # PEFT writes both for a table that was resized
            placed.tensors[parsed.role] = max(name, first, key=is_saved_copy)
        elif first != name:
            raise RefusalError(f"one tensor is there twice, as {brief(first)} and {brief(name)}; keep one")
    return [modules[path] for path in sorted(modules)]


def _no_place(name: str, path: str, known: Mapping[str, Module], spec: ModelSpec) -> RefusalError:
    if path == "score":
        return RefusalError(
            f"it has a head of its own in {brief(name)}, and its `task_type` isn't SEQ_CLS; "
            f"if it classifies whole texts, set that in {CONFIG}"
        )
    count, names = len(spec.layers), spec.family.weight_names[0]
    kinds = {_LAYER_NUMBER.sub(".N.", each) for each in known}
    if (
        path not in known
        and (found := _LAYER_NUMBER.search(path))
        and _LAYER_NUMBER.sub(".N.", path) in kinds
    ):
        fault = "that block is of another kind" if int(found[1]) < count else f"the model has {count} blocks"
        return RefusalError(f"it adapts {path}, and {fault}; {OTHER_BASE}")
    fixed = [names.input_table.removeprefix("model."), *names.tensors.values()]
    if any(_occurs(each.removesuffix(".weight"), [name]) for each in fixed):
        return RefusalError(
            f"it has the tensor {brief(name)}, and only linear layers, norms and the main embedding can "
            f"differ between requests; train it without that module, or {MERGE}"
        )
    return RefusalError(
        f"the tensor {brief(name)} has no place in a {spec.model_type} model's linear layers, "
        f"embedding or norms; {OTHER_BASE}, or {MERGE}"
    )


def _check_overlaps(modules: list[AdaptedModule]) -> None:
    owners: dict[LinearSpec | NormSpec, str] = {}
    for placed in modules:
        for member in placed.module.members:
            if (owner := owners.setdefault(member, placed.path)) != placed.path:
                raise RefusalError(
                    f"it adapts both {owner} and {placed.path}, and no model has the two; "
                    "keep the tensors of one layout"
                )


def _check_promises(modules: list[AdaptedModule], config: LoraConfig, known: Mapping[str, Module]) -> None:
    """Refuse an adapter that lacks tensors which its config says were trained."""
    saved = [placed.path for placed in modules if "weight" in placed.tensors]
    for name in sorted(config.modules_to_save):
        if _occurs(name, known) and not _occurs(name, saved):
            raise RefusalError(
                f"`modules_to_save` names {brief(name)}, and its tensors are missing; save it again"
            )
    if config.trainable_token_indices and not any("rows" in placed.tensors for placed in modules):
        raise RefusalError(
            "`trainable_token_indices` is set, and the trained rows are missing; save it again"
        )
    others = [name for placed in modules for role, name in placed.tensors.items() if role not in ("a", "b")]
    if config.alora_invocation_tokens and (
        others := others + [each.path for each in modules if each.module.table == "embedding"]
    ):
        raise RefusalError(
            f"it is an aLoRA (`alora_invocation_tokens`) that also changes {brief(others[0])}, which acts "
            "before its invocation; train it with plain LoRA on linear layers"
        )


def _occurs(name: str, paths: Iterable[str]) -> bool:
    return any(f".{name}." in f".{path}." for path in paths)


def _check_pair(placed: AdaptedModule, config: LoraConfig) -> None:
    path, roles = placed.path, placed.tensors.keys()
    if placed.module.norm:
        raise RefusalError(f"it has LoRA tensors for the norm {path}; {OTHER_BASE}")
    if placed.module.transposed and config.targets_parameter(f"{path}.weight"):
        raise RefusalError(
            f"`target_parameters` names {path}.weight, which the model stores transposed; "
            f"train that layer through `target_modules`, or {MERGE}"
        )
    if not {"a", "b"} <= roles:
        raise RefusalError(
            f"the tensor {path}.lora_{'B' if 'a' in roles else 'A'}.weight is missing; save it again"
        )
    options = [
        ("magnitude", "lora_magnitude_vector", "use_dora", config.use_dora),
        ("b_bias", "lora_B.bias", "lora_bias", config.lora_bias),
    ]
    for role, tensor, option, wanted in options:
        if wanted != (role in roles):
            raise RefusalError(
                f"the tensor {path}.{tensor} is {'missing' if wanted else 'there'}, and `{option}` is "
                f"{brief(wanted)} in {CONFIG}; take both files from the same run"
            )
    follows_embedding = placed.module.table == "head" and config.ensure_weight_tying
    if not follows_embedding and (omitting := config.field_that_omits(path, placed.module.number)):
        raise omitted_error(path, omitting)


def _take_classifier(
    modules: list[AdaptedModule], shapes: Shapes, config: LoraConfig, spec: ModelSpec
) -> AdaptedModule:
    head = next((placed for placed in modules if placed.module is _SCORE), None)
    if head is None or "weight" not in head.tensors:
        raise RefusalError(
            "its task is SEQ_CLS, and the head's `score.weight` is missing, which the base doesn't have "
            "either; save it with `score` in `modules_to_save`"
        )
    modules.remove(head)
    labels, rank = max([1, *shapes[head.tensors["weight"]][:1]]), config.rank(head.path)
    wanted: dict[Role, tuple[int, ...]] = {
        "weight": (labels, spec.hidden_size),
        "bias": (labels,),
        "a": (rank, spec.hidden_size),
        "b": (labels, rank),
        "b_bias": (labels,),
    }
    for role, name in head.tensors.items():
        if role not in wanted or head.transposed_pair:
            raise RefusalError(
                f"a classification head with {brief(name)} isn't served; train it through `modules_to_save`"
            )
        _check_shape(name, shapes[name], wanted[role])
    return head


def _vocab_size(modules: list[AdaptedModule], shapes: Shapes, spec: ModelSpec) -> int:
    """The adapter's vocabulary size, from the first of its tables' tensors that shows one."""
    tables = [placed for placed in modules if placed.module.table]
    for placed in tables:
        pair: tuple[Role, int] = (
            ("a", -1) if placed.module.table == "embedding" else ("b", -placed.transposed_pair)
        )
        axes: list[tuple[Role, int]] = [("weight", 0), pair]
        for role, axis in axes:
            if role in placed.tensors and len(shape := shapes[placed.tensors[role]]) == 2 and shape[axis]:
                return shape[axis]
    return max([spec.vocab_size, *(token + 1 for placed in tables for token in placed.token_ids)])


def _check_shapes(placed: AdaptedModule, shapes: Shapes, rank: int, vocab_size: int) -> None:
    module, tensors = placed.module, placed.tensors
    wanted = module.shapes()
    if module.table:  # the adapter's own vocabulary counts
        hidden = wanted["weight"][1]
        wanted = {kind: (vocab_size, *shape[1:]) for kind, shape in wanted.items()}
        if max(placed.token_ids, default=0) < vocab_size:
            wanted["rows"] = (len(placed.token_ids), hidden)
    if module.linears:
        outputs, inputs = wanted["weight"][:: -1 if module.transposed else 1]
        order = -1 if placed.transposed_pair else 1
        wanted |= {"a": (rank, inputs)[::order], "b": (outputs, rank)[::order]}
        wanted |= {"b_bias": (outputs,), "magnitude": (outputs,)}
        a = shapes[tensors["a"]][::order] if "a" in tensors else ()
        if a[1:] == (inputs,) and a[0] != rank:
            raise RefusalError(
                f"the tensor {tensors['a']} has rank {a[0]}, and its {CONFIG} says {rank} "
                "(`r`, `rank_pattern`), so its scale is in doubt; take both files from the same run"
            )
    for role, name in tensors.items():
        if role not in wanted:
            raise RefusalError(
                f"the model has nothing that the tensor {brief(name)} could replace; {OTHER_BASE}"
            )
        _check_shape(name, shapes[name], wanted[role])


def _check_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise RefusalError(
            f"the tensor {name} has the shape {brief(shape)}, where this model needs {list(wanted)}; "
            f"{OTHER_BASE}"
        )


def _share_between_tables(
    modules: list[AdaptedModule], known: Mapping[str, Module], config: LoraConfig
) -> None:
    """In a tied model, what overwrites one table overwrites both. `modules_to_save` makes a copy first."""
    tables = {placed.module.table: placed for placed in modules if placed.module.table}
    for source, other in (("embedding", "head"), ("head", "embedding")):
        if source not in tables or (config.saves(tables[source].path) and not config.ensure_weight_tying):
            continue
        if other not in tables:
            modules.append(tables.setdefault(other, AdaptedModule(tables[source].path, known[other])))
        giver, taker = tables[source], tables[other]
        if "weight" in giver.tensors:
            taker.tensors.setdefault("weight", giver.tensors["weight"])
        if (
            source == "embedding"
            and "rows" in giver.tensors.keys() - taker.tensors
            and not config.saves(taker.path)
        ):
            taker.tensors["rows"], taker.token_ids = giver.tensors["rows"], giver.token_ids


def _check_new_tokens(modules: list[AdaptedModule], table: Module, spec: ModelSpec, vocab_size: int) -> None:
    added = max(0, vocab_size - spec.vocab_size)
    placed = next((each for each in modules if each.module == table), AdaptedModule("", table))
    rows = (
        added if "weight" in placed.tensors else sum(token >= spec.vocab_size for token in placed.token_ids)
    )
    if rows < added or (added and table.linears[0].bias and "bias" not in placed.tensors):
        raise RefusalError(
            f"it has {vocab_size} tokens and the model {spec.vocab_size}, but the new ones' rows of the "
            f"{table.table} are missing; save it with save_embedding_layers=True, or {OTHER_BASE}"
        )
