"""config.json, parsed once into what the forward pass needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorikeet_server.errors import RefusalError
from lorikeet_server.files import brief, parse_fields, read_json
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

    @property
    def block_parameters(self) -> int:
        return sum(columns * inputs for columns, inputs in map(self.fused_shape, PROJECTIONS))


def site_of(layer: int, part: str) -> tuple[int, int]:
    """The number by which the back end knows a part's projection, and the part's index in it."""
    number = next(number for number, parts in enumerate(PROJECTIONS) if part in parts)
    return layer * len(PROJECTIONS) + number, PROJECTIONS[number].index(part)


class _Config(BaseModel):
    """The fields that change the result. Defaults here are the same for every family."""

    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: Annotated[int, Field(ge=2, lt=2**31)]
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    sliding_window: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    tie_word_embeddings: bool | None = False
    attention_bias: bool = False
    mlp_bias: bool = False
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None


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
    config = parse_fields(_Config, {**family.defaults, **given}, "config.json")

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
        rope_theta=config.rope_theta,
        norm_epsilon=config.rms_norm_eps,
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
