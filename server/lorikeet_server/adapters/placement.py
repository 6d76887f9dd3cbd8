"""Finds the place of every tensor of an adapter in the model, or refuses the adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lorikeet_server.adapters.config import CONFIG, MERGE, LoraConfig
from lorikeet_server.adapters.tensor_names import Role, is_saved_copy, is_unused, meaning_of
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import EMBEDDING, HEAD, SCORE, Module, Modules
from lorikeet_server.model.spec import ModelSpec

Shapes = Mapping[str, tuple[int, ...]]

_OTHER_BASE = "serve it on the model that it was trained on"
_OF_A_PAIR: set[Role] = {"a", "b", "b_bias", "magnitude"}


@dataclass
class Placed:
    """One module's tensors, by their names in the file."""

    path: str
    module: Module
    tensors: dict[Role, str] = field(default_factory=dict)
    scale: float = 0.0
    transposed_pair: bool = False
    token_ids: tuple[int, ...] = ()  # of its "rows"


@dataclass(frozen=True)
class Placement:
    modules: list[Placed]
    vocab_size: int
    classifier: Placed | None = None


def place(shapes: Shapes, config: LoraConfig, spec: ModelSpec) -> Placement:
    known = Modules(spec, config.task_type)
    modules = _group(shapes, known, spec)
    _check_overlaps(modules)
    _check_promises(modules, config, known)
    embedding = next((each.path for each in modules if each.module == EMBEDDING), "")
    for placed in modules:
        if placed.tensors.keys() & _OF_A_PAIR:
            _check_pair(placed, config)
            placed.scale = config.scale(placed.path)
        if "rows" in placed.tensors:
            placed.token_ids = config.token_ids(placed.path, is_embedding=placed.module == EMBEDDING)
            if spec.tied_head and not placed.token_ids:  # PEFT may save the embedding's rows for the head too
                placed.token_ids = config.token_ids(embedding, is_embedding=True)
    classifier = _take_classifier(modules, shapes, config, spec) if config.task_type == "SEQ_CLS" else None
    vocab_size = _vocab_size(modules, shapes, spec)
    for placed in modules:
        _check_shapes(
            placed, shapes, config.rank(placed.path) if "a" in placed.tensors else 0, spec, vocab_size
        )
    if spec.tied_head and not classifier:
        _share_between_tables(modules, config)
    _check_new_tokens(modules, (EMBEDDING,) if classifier else (EMBEDDING, HEAD), spec, vocab_size)
    return Placement(modules, vocab_size, classifier)


def _group(shapes: Shapes, known: Modules, spec: ModelSpec) -> list[Placed]:
    modules: dict[str, Placed] = {}
    for name in sorted(name for name in shapes if not is_unused(name)):
        meaning = meaning_of(name)
        module = known.at(meaning.module) if meaning else None
        if meaning and module is None and meaning.module == "score":
            raise RefusalError(
                f"it has a head of its own in {brief(name)}, and its `task_type` isn't SEQ_CLS; "
                f"if it classifies whole texts, set that in {CONFIG}"
            )
        if meaning is None or module is None or (meaning.transposed and module == EMBEDDING):
            raise RefusalError(
                f"the tensor {brief(name)} has no place in a {spec.model_type} model's linear layers, "
                f"embedding or norms; {_OTHER_BASE}, or {MERGE}"
            )
        if not 0 <= (module.layer or 0) < spec.layers:
            raise RefusalError(
                f"it adapts {meaning.module}, and the model has {spec.layers} blocks; {_OTHER_BASE}"
            )
        placed = modules.setdefault(meaning.module, Placed(meaning.module, module))
        placed.transposed_pair |= meaning.transposed
        first = placed.tensors.setdefault(meaning.role, name)
        if is_saved_copy(name) != is_saved_copy(first):  # PEFT writes both for a table that was resized
            placed.tensors[meaning.role] = max(name, first, key=is_saved_copy)
        elif first != name:
            raise RefusalError(f"one tensor is there twice, as {brief(first)} and {brief(name)}; keep one")
    if not modules:
        raise RefusalError(
            "its weights file holds no tensors, as happens when a model is saved while it is sharded "
            "by DeepSpeed or FSDP; save it again"
        )
    return [modules[path] for path in sorted(modules)]


def _check_overlaps(modules: list[Placed]) -> None:
    owners: dict[tuple[int | None, str], str] = {}
    for placed in modules:
        for part in placed.module.parts:
            if (owner := owners.setdefault((placed.module.layer, part), placed.path)) != placed.path:
                raise RefusalError(
                    f"it adapts both {owner} and {placed.path}, and no model has the two; "
                    "keep the tensors of one layout"
                )


def _check_promises(modules: list[Placed], config: LoraConfig, known: Modules) -> None:
    """What the config says was trained must be there."""
    saved = [placed.path for placed in modules if "weight" in placed.tensors]
    for name in sorted(config.modules_to_save):
        if known.exists(name) and not any(f".{name}." in f".{path}." for path in saved):
            raise RefusalError(
                f"`modules_to_save` names {brief(name)}, and its tensors are missing; save it again"
            )
    if config.trainable_token_indices and not any("rows" in placed.tensors for placed in modules):
        raise RefusalError(
            "`trainable_token_indices` is set, and the trained rows are missing; save it again"
        )
    others = [name for placed in modules for role, name in placed.tensors.items() if role not in ("a", "b")]
    if config.alora_invocation_tokens and (
        others := others + [each.path for each in modules if each.module == EMBEDDING]
    ):
        raise RefusalError(
            f"it is an aLoRA (`alora_invocation_tokens`) that also changes {brief(others[0])}, which acts "
            "before its invocation; train it with plain LoRA on linear layers"
        )


def _check_pair(placed: Placed, config: LoraConfig) -> None:
    path, roles = placed.path, placed.tensors.keys()
    if not placed.module.linear:
        raise RefusalError(f"it has LoRA tensors for the norm {path}; {_OTHER_BASE}")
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
    follows_embedding = placed.module == HEAD and config.ensure_weight_tying
    if not follows_embedding and (omitting := config.field_that_omits(path, placed.module.number)):
        raise RefusalError(
            f"it has tensors for {path}, which `{omitting}` in {CONFIG} omits; make the two agree"
        )


def _take_classifier(modules: list[Placed], shapes: Shapes, config: LoraConfig, spec: ModelSpec) -> Placed:
    head = next((placed for placed in modules if placed.module == SCORE), None)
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


def _vocab_size(modules: list[Placed], shapes: Shapes, spec: ModelSpec) -> int:
    """The first that a table's tensors show. The others are checked against it."""
    tables = [placed for placed in modules if placed.module in (EMBEDDING, HEAD)]
    for placed in tables:
        pair: tuple[Role, int] = ("a", -1) if placed.module == EMBEDDING else ("b", -placed.transposed_pair)
        axes: list[tuple[Role, int]] = [("weight", 0), pair]
        for role, axis in axes:
            if role in placed.tensors and len(shape := shapes[placed.tensors[role]]) == 2 and shape[axis]:
                return shape[axis]
    return max([spec.vocab_size, *(token + 1 for placed in tables for token in placed.token_ids)])


def _check_shapes(placed: Placed, shapes: Shapes, rank: int, spec: ModelSpec, vocab_size: int) -> None:
    module, tensors, wanted = placed.module, placed.tensors, dict[Role, tuple[int, ...]]()
    if module.linear:
        tables = {EMBEDDING: (spec.hidden_size, vocab_size), HEAD: (vocab_size, spec.hidden_size)}
        columns, inputs = tables.get(module) or spec.fused_shape(module.parts)
        order = -1 if placed.transposed_pair else 1
        wanted = {
            "a": (rank, inputs)[::order],
            "b": (columns, rank)[::order],
            "b_bias": (columns,),
            "magnitude": (columns,),
        }
        wanted["weight"] = (inputs, columns) if module.transposed else (columns, inputs)
        if module.parts[0] in spec.biased_parts:
            wanted["bias"] = (columns,)
        if module in tables and max(placed.token_ids, default=0) < vocab_size:
            wanted["rows"] = (len(placed.token_ids), spec.hidden_size)
        if (
            "a" in tensors
            and len(a := shapes[tensors["a"]][::order]) == 2
            and a[0] != rank
            and a[1] == inputs
        ):
            raise RefusalError(
                f"the tensor {tensors['a']} has rank {a[0]}, and its {CONFIG} says {rank} "
                "(`r`, `rank_pattern`), so its scale is in doubt; take both files from the same run"
            )
    else:
        wanted["weight"] = (spec.norm_width(module.norm),)
        if spec.family.layer_norm:
            wanted["bias"] = wanted["weight"]
    for role, name in tensors.items():
        if role not in wanted:
            raise RefusalError(
                f"the model has nothing that the tensor {brief(name)} could replace; {_OTHER_BASE}"
            )
        _check_shape(name, shapes[name], wanted[role])


def _check_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise RefusalError(
            f"the tensor {name} has the shape {brief(shape)}, where this model needs {list(wanted)}; "
            f"{_OTHER_BASE}"
        )


def _share_between_tables(modules: list[Placed], config: LoraConfig) -> None:
    """In a tied model, what overwrites one table overwrites both. `modules_to_save` makes a copy first."""
    tables = {placed.module: placed for placed in modules if placed.module in (EMBEDDING, HEAD)}
    for source, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
        if source not in tables or (config.saves(tables[source].path) and not config.ensure_weight_tying):
            continue
        if other not in tables:
            modules.append(tables.setdefault(other, Placed(tables[source].path, other)))
        giver, taker = tables[source], tables[other]
        if "weight" in giver.tensors:
            taker.tensors.setdefault("weight", giver.tensors["weight"])
        if (
            source == EMBEDDING
            and "rows" in giver.tensors
            and "rows" not in taker.tensors
            and not config.saves(taker.path)
        ):
            taker.tensors["rows"], taker.token_ids = giver.tensors["rows"], giver.token_ids


def _check_new_tokens(
    modules: list[Placed], tables: tuple[Module, ...], spec: ModelSpec, vocab_size: int
) -> None:
    added = max(0, vocab_size - spec.vocab_size)
    for table in tables:
        placed = next((each for each in modules if each.module == table), Placed("", table))
        rows = (
            added
            if "weight" in placed.tensors
            else sum(token >= spec.vocab_size for token in placed.token_ids)
        )
        if rows < added or (added and table.parts[0] in spec.biased_parts and "bias" not in placed.tensors):
            raise RefusalError(
                f"it has {vocab_size} tokens and the model {spec.vocab_size}, but the new ones' rows of the "
                f"{table.parts[0]} are missing; save it with save_embedding_layers=True, or {_OTHER_BASE}"
            )
