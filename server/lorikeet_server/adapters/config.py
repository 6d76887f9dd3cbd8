"""PEFT's or MLX's adapter_config.json. Each field is honoured, known to be harmless, or refused by name."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lorikeet_server.adapters.patterns import Patterns
from lorikeet_server.checkpoint.fields import (
    COUNT,
    FLAG,
    NULL,
    NUMBER,
    TEXT,
    Schema,
    list_of,
    map_to,
    one_of,
    parse_fields,
    whole,
)
from lorikeet_server.checkpoint.files import brief, read_json
from lorikeet_server.errors import RefusalError

CONFIG = "adapter_config.json"
MERGE = "merge it into its base with PEFT's merge_and_unload, and serve that as the model"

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
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "velora_config",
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
_REMEDIES = {
    "task_type": "use an adapter whose task is CAUSAL_LM, SEQ_CLS or FEATURE_EXTRACTION",
    "init_lora_weights": "it changes the base weights, so save it with "
    "path_initial_model_for_weight_conversion, or merge it into its base",
}

_TOKENS = list_of(whole(0))
# The fields that are honoured, with PEFT's defaults.
_HONOURED: Schema = {
    "r": (COUNT, 8),
    "lora_alpha": (NUMBER, 8),
    "use_rslora": (FLAG, False),  # to PEFT, the string "false" is true
    "rank_pattern": (map_to(COUNT), {}),
    "alpha_pattern": (map_to(NUMBER), {}),
    "target_modules": (TEXT | list_of(TEXT) | NULL, None),
    "exclude_modules": (TEXT | list_of(TEXT), []),
    "layers_to_transform": (whole(0) | list_of(whole(0)), []),
    "layers_pattern": (TEXT | list_of(TEXT), []),  # the served families have one list of blocks
    "use_dora": (FLAG, False),
    "lora_bias": (FLAG, False),
    "modules_to_save": (list_of(TEXT), []),
    "ensure_weight_tying": (FLAG, False),
    "trainable_token_indices": (_TOKENS | map_to(_TOKENS), []),
    "alora_invocation_tokens": (_TOKENS, []),
}


class LoraConfig:
    """Modules are named by their whole path, as in `model.layers.3.mlp.down_proj`."""

    def __init__(self, folder: Path) -> None:
        # Null means unset. But a guess at these two would be a guess at the scale.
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
        _refuse_unsupported(raw)
        fields = parse_fields(_HONOURED, raw, CONFIG)
        unordered = ("target_modules", "exclude_modules", "layers_to_transform", "modules_to_save")
        sets = {name: frozenset(fields[name]) for name in unordered if isinstance(fields[name], list)}
        self.task: str = raw.get("task_type") or "CAUSAL_LM"
        self._fields = SimpleNamespace(**fields | sets, task=self.task)
        self._patterns = Patterns()
        self.dora: bool = fields["use_dora"]
        self.lora_bias: bool = fields["lora_bias"]
        self.ties_tables: bool = fields["ensure_weight_tying"]
        self.modules_to_save: frozenset[str] = sets["modules_to_save"]
        self.trains_tokens = bool(fields["trainable_token_indices"])
        self.invocation: tuple[int, ...] = tuple(fields["alora_invocation_tokens"])
        if self.invocation and self.task != "CAUSAL_LM":
            raise RefusalError(
                f"its {CONFIG} sets `alora_invocation_tokens` for the task {self.task}, where PEFT doesn't "
                "look for them; train it with plain LoRA"
            )
        if self.dora and self.lora_bias:
            raise RefusalError(
                f"its {CONFIG} sets both `use_dora` and `lora_bias`, which PEFT refuses; correct it"
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoraConfig) and self._fields == other._fields

    def rank(self, module: str) -> int:
        key = self._first_key("rank_pattern", module)
        return int(self._fields.r if key is None else self._fields.rank_pattern[key])

    def scale(self, module: str) -> float:
        key, rank = self._first_key("alpha_pattern", module), self.rank(module)
        alpha = self._fields.lora_alpha if key is None else self._fields.alpha_pattern[key]
        return float(alpha) / (math.sqrt(rank) if self._fields.use_rslora else rank)

    def field_that_omits(self, module: str, layer: int | None) -> str | None:
        """The field because of which PEFT would leave the module alone, if there is one."""
        targets, layers = self._fields.target_modules, self._fields.layers_to_transform
        if self._selects(self._fields.exclude_modules, module, "exclude_modules"):
            return "exclude_modules"
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            pass
        elif not self._selects(targets, module, "target_modules"):
            return "target_modules"
        elif isinstance(targets, str) or module in targets:  # only names matched by their ending are limited
            return None
        layers = [layers] if isinstance(layers, int) else layers
        return "layers_to_transform" if layers and layer not in layers else None

    def saves(self, module: str) -> bool:
        return not self.modules_to_save.isdisjoint(endings(module))

    def token_ids(self, table: str, is_embedding: bool) -> tuple[int, ...]:
        """Those whose rows were trained. A plain list means the embedding's."""
        given = self._fields.trainable_token_indices
        by_module = given if isinstance(given, dict) else {table: given} if is_embedding else {}
        ids: list[int] = next((ids for name, ids in by_module.items() if name in endings(table)), [])
        if len(set(ids)) < len(ids):
            raise RefusalError(f"`trainable_token_indices` in its {CONFIG} names a token twice; correct it")
        return tuple(ids)

    @property
    def named_targets(self) -> frozenset[str]:
        targets = self._fields.target_modules
        return targets if isinstance(targets, frozenset) else frozenset()

    def _selects(self, selection: str | frozenset[str], module: str, field: str) -> bool:
        if isinstance(selection, str):
            return self._patterns.matches(selection, module, field)
        return not selection.isdisjoint(endings(module))

    def _first_key(self, field: str, module: str) -> str | None:
        keys: dict[str, object] = getattr(self._fields, field)
        return next((key for key in keys if self._patterns.matches(rf"(.*\.)?({key})", module, field)), None)


def endings(module: str) -> list[str]:
    """The names by which a config's lists can mean the module."""
    names = module.split(".")
    return [".".join(names[first:]) for first in range(len(names))]


def _from_mlx(raw: dict[str, Any]) -> dict[str, Any]:
    """The rest of MLX's config is about training. Its `scale` is used as it stands, whatever `alpha` says."""
    kinds: Schema = {"fine_tune_type": (one_of("lora", "dora"), "lora"), "use_dora": (FLAG, False)}
    kind, given = parse_fields(kinds, raw, CONFIG), raw["lora_parameters"]
    lora = parse_fields(
        {"rank": (COUNT, None), "scale": (NUMBER, None)}, given if isinstance(given, dict) else {}, CONFIG
    )
    dora = kind["use_dora"] or kind["fine_tune_type"] == "dora"
    return {"r": lora["rank"], "lora_alpha": lora["scale"] * lora["rank"], "use_dora": dora}


def _remedy(name: str, value: object) -> str:
    for plain in _PLAIN_VALUES.get(name, ()):
        if isinstance(plain, str) and plain.lower() == str(value).lower():
            return f"PEFT spells it {brief(plain)}"
    if name in _PLAIN_VALUES or name in _ON_WHEN_EMPTY:
        return _REMEDIES.get(name, MERGE)
    return f"remove the field if it is only a note; if it changes what the adapter computes, {MERGE}"


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    # The method first: another one's fields would only mislead.
    for name in sorted(raw, key=lambda name: (name != "peft_type", name not in _PLAIN_VALUES)):
        if name in _HONOURED or name in _WITHOUT_EFFECT:
            continue
        if raw[name] not in _UNSET + _PLAIN_VALUES.get(name, ()) or (
            name in _ON_WHEN_EMPTY and raw[name] == {}
        ):
            raise RefusalError(
                f"its {CONFIG} sets {brief(name)} to {brief(raw[name])}, which isn't served; "
                + _remedy(name, raw[name])
            )
