"""Qwen3.5 to 3.8, in which most layers have a gated delta net, and the others gated attention."""

from dataclasses import dataclass, replace
from typing import Literal

from lorikeet_server.checkpoint.fields import Count
from lorikeet_server.errors import RefusalError
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.families.experts import QwenExpertsConfig, experts_names, with_experts
from lorikeet_server.model.family import FULL, Family, ModelConfig, Taps, sizes
from lorikeet_server.model.spec import DeltaNetSpec, LayerSpec

_LINEAR = "linear_attention"
_NAMES = replace(
    names.LLAMA,
    linears={
        **names.LLAMA.linears,
        "self_attn.q_proj": ("q", "q_gate"),
        "linear_attn.in_proj_qkv": ("delta_q", "delta_k", "delta_v"),
        **{f"linear_attn.in_proj_{name}": (f"delta_{name}",) for name in "zab"},
        "linear_attn.out_proj": ("delta_out",),
    },
    norms={**names.LLAMA.norms, "delta": "linear_attn.norm"},
    tensors={
        "conv": "linear_attn.conv1d.weight",
        "log_rate": "linear_attn.A_log",
        "decay_bias": "linear_attn.dt_bias",
    },
    interleaved=("self_attn.q_proj",),
)
# Tinker trains the three parts of `in_proj_qkv` apart, each with its own A.
_TINKER = replace(_NAMES, linears={f"linear_attn.in_proj_{name}": (f"delta_{name}",) for name in "qkv"})


@dataclass(frozen=True)
class _Config(ModelConfig):
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution has it too, and its op knows no other
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Taps = 4
    full_attention_interval: Count = 4

    def default_layer_type(self, index: int) -> str:
        return _LINEAR if (index + 1) % self.full_attention_interval else FULL

    def biased(self) -> tuple[str, ...]:
        return super().biased() + ("q_gate",) * self.attention_bias


def _hybrid_layer(config: _Config, index: int, usual: LayerSpec) -> LayerSpec:
    if config.layer_type(index) != _LINEAR:
        return replace(usual, mixer=replace(usual.attention, gate="q_gate"))
    heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if value_heads % heads:
        raise RefusalError(
            f"config.json has {value_heads} `linear_num_value_heads`, which {heads} key heads don't divide; "
            "correct it"
        )
    head_sizes = config.linear_key_head_dim, config.linear_value_head_dim
    mixer = DeltaNetSpec(heads, value_heads, *head_sizes, config.linear_conv_kernel_dim)
    return replace(usual, mixer=mixer, tensors=mixer.tensors)


@dataclass(frozen=True)
class _ExpertsConfig(QwenExpertsConfig, _Config):
    num_experts: Count = 256
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512


_DENSE = Family(
    (_NAMES,),
    sizes(248320, 4096, 12288, 32, 16, 32768)
    | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "attention_bias": False,
        "layer_types": None,
    },
    fixed={"qk_layernorm": True},
    adapter_names=(_TINKER,),
    config=_Config,
    layer_types=(_LINEAR, FULL),
    layer=_hybrid_layer,
    norm_offset=1.0,
)

FAMILIES = {
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe_text": replace(
        _DENSE,
        weight_names=(experts_names("mlp", "gate", _NAMES),),
        defaults={**_DENSE.defaults, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
        fixed={**_DENSE.fixed, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
        config=_ExpertsConfig,
        layer=lambda config, index, usual: with_experts(config, index, _hybrid_layer(config, index, usual)),
    ),
}
