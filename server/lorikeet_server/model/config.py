"""Builds a ModelSpec from config.json, which is read as transformers reads it, or refused by name."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lorikeet_server.checkpoint.fields import parse_fields
from lorikeet_server.checkpoint.files import brief, read_json, refuse_gguf
from lorikeet_server.checkpoint.quantization.config import read_quantization_config
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.families import FAMILIES, CommonConfig, Family, ModelConfig
from lorikeet_server.model.rotary import RopeOverride, RotarySpec, read_rotary
from lorikeet_server.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec

logger = logging.getLogger(__name__)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_OTHER_NETWORKS = {
    "vision_config": "a vision model",
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
    "use_bidirectional_attention": "an encoder",
    "add_cross_attention": "half of an encoder-decoder",
    "per_layer_config": "made of layers that differ",
}


def read_spec(folder: Path, override: RopeOverride | None = None) -> ModelSpec:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise RefusalError(
                f"{folder} is an adapter; give its base model as --model-id, and its parent as --adapter-root"
            )
        refuse_gguf(folder)
    raw = read_json(folder / "config.json")
    family = _family_of(raw)
    config = _parse(raw, family)
    head_size = config.head_dim or max(1, config.hidden_size // config.num_attention_heads)
    if family.learned_positions and override:
        raise RefusalError("the model has no rotary positions; leave out --rope-scaling and --rope-factor")
    rotaries = {} if family.learned_positions else _rotaries(raw, config, head_size, override)
    context = config.max_position_embeddings
    if rotaries and (override or not config.rope_local_base_freq):  # Gemma 3 states the stretched length
        context = max(context, rotaries[_FULL].stretched_length)
    mlp = MlpSpec(
        intermediate_size=config.intermediate_size or 4 * config.hidden_size,
        activation="gelu" if config.hidden_act.startswith("gelu") else "silu",
        gated=family.gated_mlp,
    )
    biased = ("q", "k", "v", "o") * config.attention_bias + ("gate", "up", "down") * config.mlp_bias
    return ModelSpec(
        model_type=raw["model_type"],
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(
            LayerSpec(mixer, mlp, family.norms, family.parallel)
            for mixer in _attentions(config, head_size, rotaries)
        ),
        biased=frozenset(family.biased + biased),
        tied_head=bool(config.tie_word_embeddings),
        norm_epsilon=config.rms_norm_eps,
        logit_softcap=config.final_logit_softcapping,
        context_length=context,
        eos_token_ids=_eos_token_ids(config),
        pad_token_id=config.pad_token_id,
        quantization=read_quantization_config(folder, raw),
    )


def _family_of(raw: dict[str, Any]) -> Family:
    model_type = raw.get("model_type")
    choices = f"choose a dense text model whose `model_type` is one of {', '.join(FAMILIES)}"
    for name, network in _OTHER_NETWORKS.items():
        if raw.get(name):
            raise RefusalError(
                f"the model ({brief(model_type)}, with `{name}`) is {network}, which isn't served; {choices}"
            )
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise RefusalError(f"the model's type is {brief(model_type)}, which isn't supported; {choices}")
    if not raw.get("is_causal", True):
        raise RefusalError("config.json turns `is_causal` off, so the model is an encoder; use a causal one")
    # For a while, Phi's config had today's `model_type` with the old fields.
    return FAMILIES["phi-msft" if model_type == "phi" and "n_embd" in raw else model_type]


def _parse(raw: dict[str, Any], family: Family) -> ModelConfig:
    spellings = {
        name: spelling
        for name in (*(field.name for field in fields(CommonConfig)), *family.defaults)
        for spelling in reversed(family.spellings.get(name, (name,)))
        if spelling in raw
    }
    given = {name: raw[spelling] for name, spelling in spellings.items()}
    config = parse_fields(ModelConfig, {**family.defaults, **given, **family.fixed}, "config.json", spellings)
    if "partial_rotary_factor" in family.defaults:  # a value tells read_rotary that the family heeds it
        return replace(config, partial_rotary_factor=config.partial_rotary_factor or 1)
    return config


def _eos_token_ids(config: ModelConfig) -> frozenset[int]:
    given = {config.eos_token_id} if isinstance(config.eos_token_id, int) else set(config.eos_token_id or ())
    if outside := {token for token in given if token >= config.vocab_size}:
        logger.warning("config.json's `eos_token_id` has ids outside the vocabulary: %s", sorted(outside))
    return frozenset(given - outside)


def _rotaries(
    raw: dict[str, Any], config: ModelConfig, head_size: int, override: RopeOverride | None
) -> dict[str, RotarySpec]:
    """The RoPE of each layer type. Only in Gemma 3 do the two differ."""
    scaling, parameters, local = raw.get("rope_scaling"), raw.get("rope_parameters"), None
    if config.rope_local_base_freq:
        blocks = parameters if isinstance(parameters, dict) else {}
        local = read_rotary(blocks.get(_SLIDING) or {}, config, config.rope_local_base_freq, head_size)
        if local.switch:
            raise RefusalError(
                f"config.json scales its sliding layers by {local.kind}; scale only the others"
            )
        parameters = blocks.get(_FULL) if blocks.keys() & {_FULL, _SLIDING} else parameters
        if isinstance(scaling, dict) and isinstance(parameters, dict):
            scaling = parameters | scaling
    rotary = read_rotary(scaling or parameters or {}, config, config.rope_theta, head_size)
    if override and rotary.kind != "default":
        logger.warning(
            "The model brings its own rotary scaling (%s) and keeps it; "
            "--rope-scaling and --rope-factor aren't needed",
            rotary.kind,
        )
    elif override:
        rotary = rotary.overridden(override)
    return {_FULL: rotary, _SLIDING: local or rotary}


def _attentions(
    config: ModelConfig, head_size: int, rotaries: dict[str, RotarySpec]
) -> tuple[AttentionSpec, ...]:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
    if heads % kv_heads:
        raise RefusalError(
            f"config.json has {heads} heads, which {kv_heads} KV heads don't divide; correct it"
        )
    layers, pattern = config.num_hidden_layers, config.sliding_window_pattern
    types = config.layer_types or [
        _FULL if layer < config.max_window_layers or (pattern and (layer + 1) % pattern == 0) else _SLIDING
        for layer in range(layers)
    ]
    if len(types) < layers:
        raise RefusalError(
            f"config.json has {layers} layers and {len(types)} `layer_types`; make the two agree"
        )
    window = config.sliding_window if config.use_sliding_window else None
    scale = (config.query_pre_attn_scalar or head_size) ** -0.5 if config.scale_attn_weights else 1.0
    return tuple(
        AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            softcap=config.attn_logit_softcapping,
            qk_norm=config.qk_layernorm,
            scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            window=window if types[layer] == _SLIDING else None,
            rotary=rotaries.get(types[layer]),
        )
        for layer in range(layers)
    )
