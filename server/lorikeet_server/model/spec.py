"""config.json, parsed once into what the forward pass needs."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lorikeet_server.errors import RefusalError
from lorikeet_server.fields import COUNT, FLAG, FRACTION, NULL, POSITIVE, Schema, list_of, parse_fields, whole
from lorikeet_server.files import brief, read_json
from lorikeet_server.model.families import FAMILIES, PROJECTIONS, Modules


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    modules: Modules
    vocab_size: int
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int  # the dimensions of a head that are rotated
    rope_theta: float
    norm_epsilon: float
    window: int | None  # the keys that a token sees, its own included
    context_length: int
    tied_head: bool
    biased_parts: frozenset[str]
    end_ids: frozenset[int]

    def shape(self, part: str) -> tuple[int, int]:
        """The columns and inputs of one part of a block's projections."""
        hidden, inner = self.hidden_size, self.inner_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (hidden, inner),
        }[part]

    def fused_shape(self, parts: tuple[str, ...]) -> tuple[int, int]:
        return sum(self.shape(part)[0] for part in parts), self.shape(parts[0])[1]

    def rows_of(self, part: str) -> tuple[str, range]:
        """The module of the checkpoint that holds a part, and the part's rows in it."""
        module, parts = next(item for item in self.modules.items() if part in item[1])
        first = sum(self.shape(earlier)[0] for earlier in parts[: parts.index(part)])
        return module, range(first, first + self.shape(part)[0])

    @property
    def block_parameters(self) -> int:
        return sum(columns * inputs for columns, inputs in map(self.fused_shape, PROJECTIONS))


def site_of(layer: int, part: str) -> tuple[int, int]:
    """The number by which the back end knows a part's projection, and the part's index in it."""
    number = next(number for number, parts in enumerate(PROJECTIONS) if part in parts)
    return layer * len(PROJECTIONS) + number, PROJECTIONS[number].index(part)


# The fields that change the result. Defaults here are the same for every family.
_SCHEMA: Schema = {
    "vocab_size": (COUNT, None),
    "hidden_size": (COUNT, None),
    "intermediate_size": (COUNT, None),
    "num_hidden_layers": (COUNT, None),
    "num_attention_heads": (COUNT, None),
    "num_key_value_heads": (COUNT | NULL, None),
    "head_dim": (COUNT | NULL, None),
    "max_position_embeddings": (whole(2), None),
    "rms_norm_eps": (POSITIVE, None),
    "rope_theta": (POSITIVE, 10000.0),
    "partial_rotary_factor": (FRACTION | NULL, None),
    "sliding_window": (COUNT | NULL, None),
    "tie_word_embeddings": (FLAG | NULL, False),
    "attention_bias": (FLAG, False),
    "mlp_bias": (FLAG, False),
    "eos_token_id": (whole(0) | list_of(whole(0)) | NULL, None),
}


def read_spec(folder: Path) -> ModelSpec:
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise RefusalError(
            f"{folder} is an adapter; give its base model as --model-id, and its parent as --adapter-root"
        )
    raw = read_json(folder / "config.json")
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise RefusalError(
            f"the model's type is {brief(model_type)}, which isn't supported; "
            f"choose a model whose `model_type` is {' or '.join(FAMILIES)}"
        )
    _refuse_other_mathematics(raw)
    family = FAMILIES[model_type]
    given = {name: value for name, value in (raw | _rotary_fields(raw)).items() if name not in family.ignored}
    config = SimpleNamespace(**parse_fields(_SCHEMA, {**family.defaults, **given}, "config.json"))

    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or config.hidden_size // heads
    rotary_size = int(head_size * (config.partial_rotary_factor or 1))
    if heads % kv_heads:
        raise RefusalError(
            f"config.json has {heads} heads, which {kv_heads} KV heads don't divide; correct it"
        )
    if rotary_size == 0 or rotary_size % 2:
        raise RefusalError(f"config.json rotates {rotary_size} dimensions of a head; make that number even")
    biased = ("q", "k", "v", "o") * config.attention_bias + ("gate", "up", "down") * config.mlp_bias
    end_ids = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    return ModelSpec(
        model_type=model_type,
        modules=family.modules,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotary_size=rotary_size,
        rope_theta=float(config.rope_theta),
        norm_epsilon=float(config.rms_norm_eps),
        window=config.sliding_window,
        context_length=config.max_position_embeddings,
        tied_head=bool(config.tie_word_embeddings),
        biased_parts=frozenset(biased),
        end_ids=frozenset(token for token in end_ids if token < config.vocab_size),
    )


def _refuse_other_mathematics(raw: dict[str, Any]) -> None:
    if raw.get("quantization_config") or raw.get("quantization"):
        raise RefusalError("the checkpoint is quantised, which isn't supported yet; use the original one")
    if not raw.get("is_causal", True):
        raise RefusalError("config.json turns `is_causal` off, so the model is an encoder; use a causal one")
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise RefusalError(
            f"the model's `hidden_act` is {brief(activation)}, which isn't supported yet; use one with silu"
        )


def _rotary_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 moves these fields into one block, and lets the block win."""
    block = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    fields = ("rope_theta", "partial_rotary_factor")
    if isinstance(block, dict):
        kind = block.get("rope_type", block.get("type"))
        if kind == "default" or (kind is None and set(block) <= set(fields)):
            return {name: block[name] for name in fields if name in block}
        block = kind or block
    raise RefusalError(
        f"the model scales its rotary positions ({brief(block)}), which isn't supported yet; "
        "choose a model without `rope_scaling`, such as Phi-3's 4k releases"
    )
