"""LFM2, LFM2.5 and LFM3, in which most layers have a short convolution in place of attention."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from lorikeet_server.checkpoint.fields import Count, Index, Positive
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import FULL, GROUPED, SLIDING, Family, ModelConfig, Taps, sizes
from lorikeet_server.model.spec import LayerSpec, MlpSpec, ShortConvolutionSpec

_CONV = "conv"
_LINEARS = {
    **{f"self_attn.{name}_proj": (name,) for name in "qkv"},
    "conv.in_proj": ("conv_b", "conv_c", "conv_x"),
    "conv.out_proj": ("conv_out",),
    "feed_forward.w1": ("gate",),
    "feed_forward.w3": ("up",),
    "feed_forward.w2": ("down",),
}
_NORMS = {"attention": "operator_norm", "mlp": "ffn_norm"}
_LFM2_NAMES = replace(
    names.LLAMA,
    linears=_LINEARS | {"self_attn.out_proj": ("o",)},
    norms=_NORMS | {"q": "self_attn.q_layernorm", "k": "self_attn.k_layernorm"},
    tensors={"conv": "conv.conv.weight", "conv_bias": "conv.conv.bias"},
    final_norm="model.embedding_norm",
)
_LFM3_NAMES = tuple(
    replace(
        _LFM2_NAMES,
        linears=_LINEARS | {"self_attn.o_proj": ("o",), f"self_attn.{gate}": ("head_gate",)},
        norms={
            **names.LLAMA.norms,
            **_NORMS,
            "after_attention": "post_operator_norm",
            "after_mlp": "post_ffn_norm",
        },
    )
    for gate in ("g_proj", "gate_proj")  # in transformers, and in checkpoints
)


@dataclass(frozen=True)
class _Config(ModelConfig):
    conv_taps: Taps = 3
    conv_bias: bool = False

    def biased(self) -> tuple[str, ...]:
        return super().biased() + ("conv_b", "conv_c", "conv_x", "conv_out") * self.conv_bias


@dataclass(frozen=True)
class _Lfm2Config(_Config):
    full_attn_idxs: tuple[Index, ...] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def default_layer_type(self, index: int) -> str:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else _CONV

    def mlp_size(self, given: int) -> int:
        if not self.block_auto_adjust_ff_dim:
            return given
        size, multiplier, unit = 2 * given // 3, self.block_ffn_dim_multiplier, self.block_multiple_of
        return size if multiplier is None else -(-int(multiplier * size) // unit) * unit


@dataclass(frozen=True)
class _Lfm3Config(_Config):
    default_rope: ClassVar[Mapping[str, object]] = {"rope_type": "proportional", "partial_rotary_factor": 0.5}

    use_sandwich_norm: bool = True
    use_attention_gate: bool = True

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 4 == 2 else SLIDING if index and index % 4 == 0 else _CONV


def _with_mixer(config: _Config, index: int, layer: LayerSpec) -> LayerSpec:
    if config.layer_type(index) != _CONV:
        return layer
    mixer = ShortConvolutionSpec(config.hidden_size, config.conv_taps, config.conv_bias)
    return replace(layer, mixer=mixer, tensors=mixer.tensors)


def _lfm2_layer(config: _Lfm2Config, index: int, usual: LayerSpec) -> LayerSpec:
    assert usual.feed_forward
    mlp = MlpSpec(config.mlp_size(usual.feed_forward.intermediate_size), "silu", gated=True)
    return _with_mixer(config, index, replace(usual, feed_forward=mlp))


def _lfm3_layer(config: _Lfm3Config, index: int, usual: LayerSpec) -> LayerSpec:
    mixer = replace(usual.attention, gate="head_gate" if config.use_attention_gate else None)
    norms = usual.norms + ("after_attention", "after_mlp") * config.use_sandwich_norm
    return _with_mixer(config, index, replace(usual, mixer=mixer, norms=norms))


_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True, "layer_types": None}
_FIXED = {"qk_layernorm": True, "hidden_act": "silu"}
_SPELLINGS = {"rms_norm_eps": ("norm_eps",), "conv_taps": ("conv_L_cache",)}

FAMILIES = {
    "lfm2": Family(
        (_LFM2_NAMES,),
        sizes(65536, 2560, 12288, 32, 32, 128000)
        | GROUPED
        | _DEFAULTS
        | {"num_key_value_heads": 8, "pad_token_id": 0},
        fixed=_FIXED,
        spellings={
            **_SPELLINGS,
            "intermediate_size": ("block_ff_dim", "intermediate_size"),
            "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
        },
        adapter_names=(),
        config=_Lfm2Config,
        layer_types=(_CONV, FULL),
        layer=_lfm2_layer,
    ),
    "lfm3": Family(
        _LFM3_NAMES,
        sizes(128000, 2048, 7680, 24, 16, 128000)
        | _DEFAULTS
        | {"num_key_value_heads": 4, "head_dim": 128, "sliding_window": 256, "conv_taps": 7}
        | {"attention_bias": False, "pad_token_id": 124893},
        fixed=_FIXED | {"rope_local_base_freq": 1e4},
        spellings={**_SPELLINGS, "rms_norm_eps": ("rms_norm_eps", "norm_eps")},
        adapter_names=(),
        config=_Lfm3Config,
        layer_types=(_CONV, SLIDING, FULL),
        layer=_lfm3_layer,
    ),
}
