"""The families that are Llama with one or two changes to its mathematics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from lorikeet_server.checkpoint.fields import Count, Positive
from lorikeet_server.errors import RefusalError
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import FULL, GROUPED, SLIDING, Family, ModelConfig, sizes
from lorikeet_server.model.spec import LayerSpec, ModelSpec


@dataclass(frozen=True)
class _GraniteConfig(ModelConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def _granite_layer(config: _GraniteConfig, index: int, usual: LayerSpec) -> LayerSpec:
    return replace(usual, mixer=replace(usual.attention, scale=config.attention_multiplier))


def _granite(config: _GraniteConfig, usual: ModelSpec) -> ModelSpec:
    """Instead of multiplying each branch, keep the residual stream divided by the multiplier.

    Only RMS norms read the stream, and they give the same if their epsilon is scaled too.
    """
    return replace(
        usual,
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        norm_epsilon=usual.norm_epsilon / config.residual_multiplier**2,
        logit_scale=1 / config.logits_scaling,
    )


@dataclass(frozen=True)
class _SmolLm3Config(ModelConfig):
    no_rope_layers: tuple[bool, ...] | None = None  # despite the name, true where a layer has RoPE
    no_rope_layer_interval: Count = 4

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise RefusalError(
                f"config.json has {self.num_hidden_layers} layers and {len(self.no_rope_layers)} "
                "`no_rope_layers`; make the two agree"
            )
        return self.no_rope_layers[index]

    def default_layer_type(self, index: int) -> str:
        return FULL if self.has_rope(index) else SLIDING


def _smollm3_layer(config: _SmolLm3Config, index: int, usual: LayerSpec) -> LayerSpec:
    return usual if config.has_rope(index) else replace(usual, mixer=replace(usual.attention, rotary=None))


def _olmo_3_layer(config: ModelConfig, index: int, usual: LayerSpec) -> LayerSpec:
    return replace(usual, mixer=replace(usual.attention, qk_norm=True, norms_span_heads=True))


@dataclass(frozen=True)
class _Ministral3Config(ModelConfig):
    scales_queries: ClassVar[bool] = True
    default_rope: ClassVar[Mapping[str, object]] = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }


_BIASES = {"attention_bias": False, "mlp_bias": False}

FAMILIES = {
    "granite": Family(
        (names.LLAMA,),
        sizes(32000, 4096, 11008, 32, 32, 2048) | GROUPED | _BIASES,
        config=_GraniteConfig,
        layer=_granite_layer,
        model=_granite,
    ),
    "smollm3": Family(
        (names.LLAMA,),
        sizes(128256, 2048, 11008, 36, 16, 32768)
        | GROUPED
        | _BIASES
        | {"num_key_value_heads": 4, "rope_theta": 2e6, "pad_token_id": 128004, "tie_word_embeddings": True}
        | {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
        config=_SmolLm3Config,
        layer=_smollm3_layer,
    ),
    "olmo3": Family(
        (names.GEMMA,),
        sizes(50304, 4096, 11008, 32, 32, 2048)
        | GROUPED
        | {"attention_bias": False, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "pad_token_id": 1}
        | {"sliding_window": 4096, "layer_types": None},
        # As in transformers, `rope_theta` and `rope_scaling` apply only to the layers without a window.
        fixed={"sliding_window_pattern": 4, "rope_local_base_freq": 5e5},
        layer=_olmo_3_layer,
        norms=("after_attention", "after_mlp"),
    ),
    "ministral3": Family(
        (names.LLAMA,),
        sizes(131072, 4096, 14336, 34, 32, 262144)
        | {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
        | {"pad_token_id": 11, "sliding_window": None},
        config=_Ministral3Config,
    ),
}
