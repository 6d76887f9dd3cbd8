"""LFM2 and LFM2.5, in which most layers have a short convolution in place of attention."""

from dataclasses import dataclass, replace

from lorikeet_server.checkpoint.fields import Count, Index, Positive
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import FULL, GROUPED, Family, ModelConfig, Taps, sizes
from lorikeet_server.model.spec import LayerSpec, MlpSpec, ShortConvolutionSpec

_CONV = "conv"
_NAMES = replace(
    names.LLAMA,
    linears={
        **{f"self_attn.{name}_proj": (name,) for name in "qkv"},
        "self_attn.out_proj": ("o",),
        "conv.in_proj": ("conv_b", "conv_c", "conv_x"),
        "conv.out_proj": ("conv_out",),
        "feed_forward.w1": ("gate",),
        "feed_forward.w3": ("up",),
        "feed_forward.w2": ("down",),
    },
    norms={
        "attention": "operator_norm",
        "mlp": "ffn_norm",
        "q": "self_attn.q_layernorm",
        "k": "self_attn.k_layernorm",
    },
    tensors={"conv": "conv.conv.weight", "conv_bias": "conv.conv.bias"},
    final_norm="model.embedding_norm",
)


@dataclass(frozen=True)
class Lfm2Config(ModelConfig):
    conv_taps: Taps = 3
    conv_bias: bool = False
    full_attn_idxs: tuple[Index, ...] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else _CONV

    def biased(self) -> tuple[str, ...]:
        return ("conv_b", "conv_c", "conv_x", "conv_out") * self.conv_bias

    def mlp_size(self, given: int) -> int:
        if not self.block_auto_adjust_ff_dim:
            return given
        size, multiplier, unit = 2 * given // 3, self.block_ffn_dim_multiplier, self.block_multiple_of
        return size if multiplier is None else -(-int(multiplier * size) // unit) * unit


def _layer(config: Lfm2Config, index: int, usual: LayerSpec) -> LayerSpec:
    assert usual.feed_forward
    mlp = MlpSpec(config.mlp_size(usual.feed_forward.intermediate_size), "silu", gated=True)
    if config.layer_type(index) != _CONV:
        return replace(usual, feed_forward=mlp)
    mixer = ShortConvolutionSpec(config.hidden_size, config.conv_taps, config.conv_bias)
    return replace(usual, mixer=mixer, feed_forward=mlp, tensors=mixer.tensors)


FAMILIES = {
    "lfm2": Family(
        (_NAMES,),
        sizes(65536, 2560, 12288, 32, 32, 128000)
        | GROUPED
        | {
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "layer_types": None,
        },
        fixed={"qk_layernorm": True},
        spellings={
            "rms_norm_eps": ("norm_eps",),
            "intermediate_size": ("block_ff_dim", "intermediate_size"),
            "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
            "conv_taps": ("conv_L_cache",),
        },
        adapter_names=(),
        config=Lfm2Config,
        layer_types=(_CONV, FULL),
        layer=_layer,
    ),
}
