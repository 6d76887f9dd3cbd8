"""Builds a ModelSpec from config.json, which is read as transformers reads it, or refused by name."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lorikeet_server.checkpoint.fields import parse_fields
from lorikeet_server.checkpoint.files import brief, read_json, refuse_gguf
from lorikeet_server.checkpoint.quantization.config import read_quantization_config
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.families import FAMILIES
from lorikeet_server.model.family import FULL, SLIDING, CommonConfig, Family, ModelConfig
from lorikeet_server.model.rotary import RopeOverride, RotarySpec, read_rotary
from lorikeet_server.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from lorikeet_server.model.wrappers import WRAPPERS, decoder_fields

logger = logging.getLogger(__name__)

# Fields that change the network. A family that doesn't read one refuses it.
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
    published = read_json(folder / "config.json")
    raw = decoder_fields(published)
    family = _family_of(raw)
    config = _parse(raw, family)
    if family.learned_positions and override:
        raise RefusalError("the model has no rotary positions; leave out --rope-scaling and --rope-factor")
    rotaries = {} if family.learned_positions else _rotaries(raw, config, override)
    context = config.max_position_embeddings
    if rotaries and (override or not config.rope_local_base_freq):  # Gemma 3 states the stretched length
        context = max(context, rotaries[FULL].stretched_length)
    spec = ModelSpec(
        model_type=published["model_type"],
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(
            family.layer(config, index, _usual_layer(config, family, index, rotaries))
            for index in range(config.num_hidden_layers)
        ),
        biased=frozenset(family.biased + config.biased()),
        embedding_scale=config.hidden_size**0.5 if family.scales_embedding else 1.0,
        tied_head=bool(config.tie_word_embeddings),
        norm_epsilon=config.rms_norm_eps,
        logit_softcap=config.final_logit_softcapping,
        context_length=context,
        eos_token_ids=_eos_token_ids(config),
        pad_token_id=config.pad_token_id,
        quantization=read_quantization_config(folder, raw | published),
    )
    if not spec.attentions:
        raise RefusalError("config.json has no attention layer; choose a model that has at least one")
    return family.model(config, spec)


def _family_of(raw: dict[str, Any]) -> Family:
    model_type = raw.get("model_type")
    choices = f"choose a model whose `model_type` is one of {', '.join([*FAMILIES, *WRAPPERS])}"
    choices = f"serve it slowly with --model-impl transformers, or {choices}"
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise RefusalError(f"the model's type is {brief(model_type)}, which isn't supported; {choices}")
    # For a while, Phi's config had today's `model_type` with the old fields.
    family = FAMILIES["phi-msft" if model_type == "phi" and "n_embd" in raw else model_type]
    read = {spelling for spellings in _spellings(family).values() for spelling in spellings}
    for name, network in _OTHER_NETWORKS.items():
        if raw.get(name) and name not in read:
            raise RefusalError(
                f"the model ({brief(model_type)}, with `{name}`) is {network}, which isn't served; {choices}"
            )
    if not raw.get("is_causal", True):
        raise RefusalError("config.json turns `is_causal` off, so the model is an encoder; use a causal one")
    return family


def _spellings(family: Family) -> dict[str, tuple[str, ...]]:
    """The fields that a family reads, with their names in config.json."""
    common, shared, own = (
        {field.name for field in fields(kind)} for kind in (CommonConfig, ModelConfig, family.config)
    )
    return {name: family.spellings.get(name, (name,)) for name in (*common, *family.defaults, *own - shared)}


def _parse(raw: dict[str, Any], family: Family) -> ModelConfig:
    spellings = {
        name: spelling
        for name, choices in _spellings(family).items()
        for spelling in reversed(choices)
        if spelling in raw
    }
    given = {name: raw[spelling] for name, spelling in spellings.items()}
    config = parse_fields(
        family.config, {**family.defaults, **given, **family.fixed}, "config.json", spellings
    )
    layers, types = config.num_hidden_layers, config.layer_types or ()
    if 0 < len(types) < layers:
        raise RefusalError(
            f"config.json has {layers} layers and {len(types)} `layer_types`; make the two agree"
        )
    if unknown := set(types) - set(family.layer_types):
        raise RefusalError(
            f"config.json has {brief(min(unknown))} in `layer_types`; "
            f"make each one of {', '.join(family.layer_types)}"
        )
    if "partial_rotary_factor" in family.defaults:  # a value tells read_rotary that the family heeds it
        return replace(config, partial_rotary_factor=config.partial_rotary_factor or 1)
    return config


def _eos_token_ids(config: ModelConfig) -> frozenset[int]:
    given = {config.eos_token_id} if isinstance(config.eos_token_id, int) else set(config.eos_token_id or ())
    if outside := {token for token in given if token >= config.vocab_size}:
        logger.warning("config.json's `eos_token_id` has ids outside the vocabulary: %s", sorted(outside))
    return frozenset(given - outside)


def _rotaries(
    raw: dict[str, Any], config: ModelConfig, override: RopeOverride | None
) -> dict[str, RotarySpec]:
    """The RoPE of each layer type. The two differ only in a family with a `rope_local_base_freq`."""
    scaling, parameters, local = raw.get("rope_scaling"), raw.get("rope_parameters"), None
    if config.rope_local_base_freq:
        blocks = parameters if isinstance(parameters, dict) else {}
        local = read_rotary(
            blocks.get(SLIDING) or {}, config, config.rope_local_base_freq, config.head_size(SLIDING)
        )
        if local.switch:
            raise RefusalError(
                f"config.json scales its sliding layers by {local.kind}; scale only the others"
            )
        parameters = blocks.get(FULL) if blocks.keys() & {FULL, SLIDING} else parameters
        if isinstance(scaling, dict) and isinstance(parameters, dict):
            scaling = parameters | scaling
    rotary = read_rotary(
        scaling or parameters or config.default_rope, config, config.rope_theta, config.head_size(FULL)
    )
    if override and rotary.kind != "default":
        logger.warning(
            "The model brings its own rotary scaling (%s) and keeps it; "
            "--rope-scaling and --rope-factor aren't needed",
            rotary.kind,
        )
    elif override:
        rotary = rotary.overridden(override)
    return {FULL: rotary, SLIDING: local or rotary}


def _usual_layer(
    config: ModelConfig, family: Family, index: int, rotaries: dict[str, RotarySpec]
) -> LayerSpec:
    layer_type = config.layer_type(index)
    heads, kv_heads = config.num_attention_heads, config.kv_heads(layer_type)
    if heads % kv_heads:
        raise RefusalError(
            f"config.json has {heads} heads, which {kv_heads} KV heads don't divide; correct it"
        )
    head_size = config.head_size(layer_type)
    scale = (config.query_pre_attn_scalar or head_size) ** -0.5 if config.scale_attn_weights else 1.0
    attention = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        softcap=config.attn_logit_softcapping,
        qk_norm=config.qk_layernorm,
        scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        window=config.sliding_window if config.use_sliding_window and layer_type == SLIDING else None,
        rotary=rotaries.get(layer_type),
    )
    mlp = MlpSpec(
        intermediate_size=config.intermediate_size or 4 * config.hidden_size,
        activation=config.activation,
        gated=family.gated_mlp,
    )
    return LayerSpec(attention, mlp, family.norms, family.parallel)
