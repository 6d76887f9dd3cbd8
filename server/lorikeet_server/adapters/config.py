"""Parses PEFT's or MLX's adapter_config.json. A field is honoured, harmless, a tool's note, or refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lorikeet_server.adapters.patterns import Patterns
from lorikeet_server.checkpoint.fields import Count, Index, parse_fields
from lorikeet_server.checkpoint.files import brief, read_json
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.weight_names import FUSED_EXPERTS

CONFIG = "adapter_config.json"
MERGE = "merge it into its base with PEFT's merge_and_unload, and serve that as the model"
OTHER_BASE = "serve it on the model that it was trained on"
_UNSLOTH_EXPERTS = "unsloth_fused_expert_lora"

# These matter only in training, or only beside a field that is refused.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "monteclora_config",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "velora_config",
    _UNSLOTH_EXPERTS,  # it has been read into `lora_B_layout`
    # Settings of initialisations; `init_lora_weights` says whether one is in effect.
    "astra_config",
    "corda_config",
    "loftq_config",
    "lora_ga_config",
}
# The values that mean plain LoRA. For any other field those are null, false and empty.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"),
    "bias": ("none", "lora_only", "all"),  # the saved biases say the rest
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_UNSET: tuple[object, ...] = (None, False, "", [], {})
# PEFT fills an empty one of these with defaults, which turns its method on.
_ON_WHEN_EMPTY = {"arrow_config", "kasa_config", "use_bdlora"}
# Fields that turn on other mathematics: PEFT's own, and then those of its forks.
_SWITCHES = {
    *_ON_WHEN_EMPTY,
    *("enable_lora", "layer_replication", "use_qalora"),
    *("use_mora", "use_moslora", "lora_use_mixer", "dora_simple", "Wdecompose_target_modules"),
    *("lora_nums", "moe_type", "pissa", "rslora"),
}
_NEWEST_PEFT = (0, 22)  # whose fields are all listed here; a test compares them with the installed PEFT's
_REMEDIES = {
    "task_type": "use an adapter whose task is CAUSAL_LM, SEQ_CLS or FEATURE_EXTRACTION",
    "init_lora_weights": "it changes the base weights, so save it with "
    "path_initial_model_for_weight_conversion, or merge it into its base",
}


@dataclass(frozen=True)
class LoraConfig:
    """The fields that are honoured, with PEFT's defaults.

    The methods take a module's whole path, as in `model.layers.3.mlp.down_proj`.
    """

    task_type: str = "CAUSAL_LM"
    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: Mapping[str, Count] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: str | frozenset[str] | None = None
    exclude_modules: str | frozenset[str] = frozenset()
    layers_to_transform: Index | frozenset[Index] = frozenset()
    layers_pattern: str | frozenset[str] = frozenset()  # the served families have only one list of layers
    target_parameters: frozenset[str] = frozenset()
    peft_version: str = ""
    # Unsloth's field: the order of B's columns for each fused parameter. None if Unsloth left it out.
    lora_B_layout: Mapping[str, Literal["rank_major", "grouped_by_expert"] | None] = field(
        default_factory=dict
    )
    use_dora: bool = False
    lora_bias: bool = False
    modules_to_save: frozenset[str] = frozenset()
    ensure_weight_tying: bool = False
    trainable_token_indices: tuple[Index, ...] | Mapping[str, tuple[Index, ...]] = ()
    alora_invocation_tokens: tuple[Index, ...] = ()
    ignored_fields: tuple[str, ...] = ()  # not PEFT's: the names of the notes that other tools added

    def rank(self, module: str) -> int:
        key = self._first_key(self.rank_pattern, module, "rank_pattern")
        return self.r if key is None else self.rank_pattern[key]

    def scale(self, module: str) -> float:
        key, rank = self._first_key(self.alpha_pattern, module, "alpha_pattern"), self.rank(module)
        alpha = self.lora_alpha if key is None else self.alpha_pattern[key]
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def field_that_omits(self, module: str, layer: int | None) -> str | None:
        """The field because of which PEFT would leave the module alone, if there is one."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.targets_parameter(f"{module}.weight"):
            return None
        if self._selects(self.exclude_modules, module, "exclude_modules"):
            return "exclude_modules"
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            pass
        elif not self._selects(targets, module, "target_modules"):
            return "target_modules"
        elif isinstance(targets, str) or module in targets:  # only names matched by their ending are limited
            return None
        layers = frozenset([layers]) if isinstance(layers, int) else layers
        return "layers_to_transform" if layers and layer not in layers else None

    def targets_parameter(self, parameter: str) -> bool:
        return bool(self.target_parameters) and not self.target_parameters.isdisjoint(endings(parameter))

    def saves(self, module: str) -> bool:
        return not self.modules_to_save.isdisjoint(endings(module))

    def token_ids(self, table: str, is_embedding: bool) -> tuple[int, ...]:
        """The tokens whose rows of an embedding or head were trained. A plain list means the embedding's."""
        given = self.trainable_token_indices
        by_module = given if isinstance(given, Mapping) else {table: given} if is_embedding else {}
        ids = next((ids for name, ids in by_module.items() if name in endings(table)), ())
        if len(set(ids)) < len(ids):
            raise RefusalError(f"`trainable_token_indices` in its {CONFIG} names a token twice; correct it")
        return ids

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns()

    def _selects(self, selection: str | frozenset[str], module: str, name: str) -> bool:
        if isinstance(selection, str):
            return self._patterns.matches(selection, module, name)
        return not selection.isdisjoint(endings(module))

    def _first_key(self, keys: Mapping[str, object], module: str, name: str) -> str | None:
        if not keys:
            return None
        if self.targets_parameter(f"{module}.weight"):  # PEFT then matches the parameter's name
            module += ".weight"
        return self._patterns.first_key(keys, module, name)


def omitted_error(path: str, by: str) -> RefusalError:
    return RefusalError(f"it has tensors for {path}, which `{by}` in {CONFIG} omits; make the two agree")


def read_lora_config(folder: Path) -> LoraConfig:
    # Null means unset. But a guess at `r` or `lora_alpha` would be a guess at the scale.
    raw = {
        name: value
        for name, value in read_json(folder / CONFIG).items()
        if value is not None or name in ("r", "lora_alpha")
    }
    if "peft_type" not in raw and "lora_parameters" in raw:
        raw = _from_mlx(raw)
    if "peft_type" not in raw and not {"r", "lora_alpha"} <= raw.keys():
        raise RefusalError(
            f"its {CONFIG} has neither `peft_type` nor `r` and `lora_alpha`, "
            "so it is in neither PEFT's format nor MLX's; convert it"
        )
    raw["lora_B_layout"] = _b_layouts(raw)
    notes = _notes_in(raw)
    raw |= {
        "task_type": raw.get("task_type") or "CAUSAL_LM",
        "peft_version": str(raw.get("peft_version", "")),
    }
    config = parse_fields(LoraConfig, raw, CONFIG)
    if config.alora_invocation_tokens and config.task_type != "CAUSAL_LM":
        raise RefusalError(
            f"its {CONFIG} sets `alora_invocation_tokens` for the task {config.task_type}, where PEFT "
            "doesn't look for them; train it with plain LoRA"
        )
    if config.use_dora and config.lora_bias:
        raise RefusalError(
            f"its {CONFIG} sets both `use_dora` and `lora_bias`, which PEFT refuses; correct it"
        )
    return replace(config, ignored_fields=notes)


def endings(module: str) -> list[str]:
    """The suffixes of a module's path, any of which selects it in a config's list."""
    names = module.split(".")
    return [".".join(names[first:]) for first in range(len(names))]


@dataclass(frozen=True)
class _MlxConfig:
    rank: Count
    scale: float  # MLX uses it as it stands, whatever `alpha` says
    fine_tune_type: Literal["lora", "dora"] = "lora"
    use_dora: bool = False


def _from_mlx(raw: dict[str, Any]) -> dict[str, Any]:
    """PEFT's fields for an MLX config, the rest of which is about training."""
    given = raw["lora_parameters"] if isinstance(raw["lora_parameters"], dict) else {}
    mlx = parse_fields(_MlxConfig, raw | {name: given.get(name) for name in ("rank", "scale")}, CONFIG)
    return {
        "r": mlx.rank,
        "lora_alpha": mlx.scale * mlx.rank,
        "use_dora": mlx.use_dora or mlx.fine_tune_type == "dora",
    }


def _b_layouts(raw: dict[str, Any]) -> dict[str, object]:
    """Unsloth records the layout for each parameter and for all, and copies both into `auto_mapping`."""

    def at(*path: str) -> object:
        node: object = raw
        for key in path:
            node = node.get(key) if isinstance(node, dict) else None
        return node

    is_unsloths = at("auto_mapping", "unsloth_fixed") or any(name.startswith("unsloth") for name in raw)
    layouts: dict[str, object] = {}
    for name in FUSED_EXPERTS:
        recorded = (
            at(*root, *place, "lora_B_layout")
            for root in ((), ("auto_mapping",))
            for place in ((_UNSLOTH_EXPERTS, "parameters", name), (_UNSLOTH_EXPERTS,), ())
        )
        layouts[name] = next(filter(None, recorded), None if is_unsloths else "rank_major")
        if layouts[name] == "mixed":
            raise RefusalError(
                f'its {CONFIG} has "mixed" as the `lora_B_layout` of {name}, '
                "and doesn't say which layer has which; "
                "merge it into its base with Unsloth, and serve that as the model"
            )
    return layouts


def _notes_in(raw: dict[str, Any]) -> tuple[str, ...]:
    """Refuse fields that ask for other mathematics, and return the other unknown fields that are set.

    Those had no effect in training: the PEFT that wrote the file didn't know them, unless it is newer.
    """
    passed, notes = _WITHOUT_EFFECT | {each.name for each in fields(LoraConfig)} - {"task_type"}, []
    # The method comes first, since another method's fields would only mislead.
    for name in sorted(
        raw.keys() - passed, key=lambda name: (name != "peft_type", name not in _PLAIN_VALUES, name)
    ):
        value, plain = raw[name], _PLAIN_VALUES.get(name, ())
        if value in _UNSET + plain and not (name in _ON_WHEN_EMPTY and value == {}):
            continue
        if spelled := [
            each for each in plain if isinstance(each, str) and each.lower() == str(value).lower()
        ]:
            remedy = f"PEFT spells it {brief(spelled[0])}"
        elif plain or name in _SWITCHES:
            remedy = _REMEDIES.get(name, MERGE)
        elif _is_newer(raw.get("peft_version")) and not name.startswith("unsloth"):
            remedy = (
                f"PEFT {brief(raw['peft_version'])} is newer than this server knows, so remove the field "
                f"if it is only a note; if it changes what the adapter computes, {MERGE}"
            )
        else:
            notes.append(name)
            continue
        raise RefusalError(f"its {CONFIG} sets {brief(name)} to {brief(value)}, which isn't served; {remedy}")
    return tuple(notes)


def _is_newer(version: object) -> bool:
    """Whether that PEFT may have fields that ours lacks. Before 0.18, PEFT wrote no version."""
    if not (found := re.match(r"v?(\d{1,9})\.(\d{1,9})(\.[1-9]\d*\.dev)?", str(version))):
        return bool(version)
    # A patch release adds no field, but PEFT's main branch is called 0.22.1.dev0 after 0.22.0.
    return (int(found[1]), int(found[2]), bool(found[3])) > (*_NEWEST_PEFT, False)
