"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from lorikeet_kernels.interface import ClampedSwiglu
from lorikeet_server.checkpoint.fields import Count, Index, Positive
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.families.experts import (
    EXPERTS_SPELLINGS,
    ExpertsConfig,
    experts_names,
    with_experts,
)
from lorikeet_server.model.family import Family, sizes
from lorikeet_server.model.spec import ExpertsSpec, LayerSpec, TensorSpec


@dataclass(frozen=True)
class _Config(ExpertsConfig):
    default_rope: ClassVar[Mapping[str, object]] = {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }

    num_experts: Index = 128
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def experts(self, size: int) -> ExpertsSpec:
        return replace(super().experts(size), activation=ClampedSwiglu(self.swiglu_limit, self.swiglu_alpha))


def _layer(config: _Config, index: int, usual: LayerSpec) -> LayerSpec:
    sinks = TensorSpec("sinks", (config.num_attention_heads,), split=True)
    return replace(with_experts(config, index, usual), tensors=(sinks,))


_DENSE = replace(names.LLAMA, tensors={"sinks": "self_attn.sinks"}, interleaved_experts=True)
_TINKER = replace(names.LLAMA, linears={f"attn.{name}_proj": (name,) for name in "qkvo"})

FAMILIES = {
    "gpt_oss": Family(
        tuple(experts_names("mlp", router, _DENSE) for router in ("router", "router.linear")),  # Unsloth's
        sizes(201088, 2880, 2880, 36, 64, 131072)
        | {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": None,
        },
        fixed={"sliding_window_pattern": 2},
        spellings=EXPERTS_SPELLINGS,
        adapter_names=(_TINKER,),
        config=_Config,
        layer=_layer,
        biased=("router", *names.EXPERTS),
    )
}
