"""Families that have a mixture of experts in place of the MLP: Qwen's, Mixtral and Phi-MoE."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from lorikeet_kernels.interface import Activation, Routing
from lorikeet_server.checkpoint.fields import Count, Index, Limit
from lorikeet_server.errors import RefusalError
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import FULL, GROUPED, SLIDING, Family, ModelConfig, sizes
from lorikeet_server.model.spec import ExpertsSpec, LayerSpec
from lorikeet_server.model.weight_names import WeightNames


@dataclass(frozen=True)
class ExpertsConfig(ModelConfig):
    """The defaults are Mixtral's."""

    num_experts: Index = 8
    num_experts_per_tok: Count = 2

    def experts(self, size: int) -> ExpertsSpec:
        """A layer's experts. `size` is the usual MLP's inner size."""
        routing = Routing(self.num_experts_per_tok, "chosen")
        return ExpertsSpec(self.num_experts, size, Activation(self.activation), routing)

    def is_sparse(self, index: int) -> bool:
        return True


@dataclass(frozen=True)
class QwenExpertsConfig(ExpertsConfig):
    num_experts: Index = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    shared_expert_intermediate_size: Index = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[Index, ...] | None = None

    def experts(self, size: int) -> ExpertsSpec:
        return replace(
            super().experts(self.moe_intermediate_size),
            routing=Routing(self.num_experts_per_tok, "chosen" if self.norm_topk_prob else "all"),
            shared_size=self.shared_expert_intermediate_size,
        )

    def is_sparse(self, index: int) -> bool:
        is_on_step = (index + 1) % self.decoder_sparse_step == 0
        return is_on_step and self.num_experts > 0 and index not in (self.mlp_only_layers or ())


@dataclass(frozen=True)
class _Qwen2Config(QwenExpertsConfig):
    sliding_window: Index | None = None  # transformers saves 0 for none
    qkv_bias: bool = True

    def layer_type(self, index: int) -> str:
        return super().layer_type(index) if self.sliding_window else FULL

    def default_layer_type(self, index: int) -> str:
        return SLIDING if index % 2 == 0 and index < self.max_window_layers else FULL

    def biased(self) -> tuple[str, ...]:
        return ("q", "k", "v") * self.qkv_bias


@dataclass(frozen=True)
class _PhiConfig(ExpertsConfig):
    states_rotary_magnitude: ClassVar[bool] = True

    num_experts: Index = 16
    router_jitter_noise: Annotated[float, Limit("from 0 up", lambda value: value >= 0)] = 0.01
    lm_head_bias: bool = False

    def experts(self, size: int) -> ExpertsSpec:
        return replace(super().experts(size), routing=Routing(2, "near", 2 * self.router_jitter_noise))

    def biased(self) -> tuple[str, ...]:
        return super().biased() + ("head",) * self.lm_head_bias


def with_experts(config: ExpertsConfig, index: int, usual: LayerSpec) -> LayerSpec:
    """A Family's `layer`, which puts the config's experts in place of the MLP."""
    if not config.is_sparse(index):
        return usual
    assert usual.feed_forward
    experts = config.experts(usual.feed_forward.intermediate_size)
    if experts.routing.top_k > experts.count:
        raise RefusalError(
            f"config.json has {experts.count} experts, and {experts.routing.top_k} for each token; correct it"
        )
    return replace(usual, feed_forward=None, experts=experts)


def experts_names(block: str, router: str, dense: WeightNames = names.LLAMA) -> WeightNames:
    """A dense model's names, with those of the experts and their router in the module `block`."""
    linears = {
        f"{block}.{router}": ("router",),
        f"{block}.experts": names.EXPERTS,
        f"{block}.shared_expert_gate": ("shared_router",),
        **{f"{block}.shared_expert.{name}_proj": (f"shared_{name}",) for name in ("gate", "up", "down")},
    }
    return replace(dense, linears={**dense.linears, **linears})


# transformers 5 has `mlp` in memory, and so in adapters, where these checkpoints have `block_sparse_moe`.
_MLP, _BLOCK_SPARSE = experts_names("mlp", "gate"), experts_names("block_sparse_moe", "gate")
EXPERTS_SPELLINGS = {"num_experts": ("num_local_experts", "num_experts")}

_QWEN_3 = Family(
    (_MLP,),
    sizes(151936, 2048, 6144, 24, 32, 32768)
    | GROUPED
    | {
        "num_key_value_heads": 4,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
    },
    fixed={"qk_layernorm": True, "shared_expert_intermediate_size": 0},
    spellings=EXPERTS_SPELLINGS,
    config=QwenExpertsConfig,
    layer=with_experts,
)
_SIXTY_EXPERTS = GROUPED | {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_MIXTRAL_LIKE = GROUPED | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
}

FAMILIES = {
    "qwen2_moe": Family(
        (_MLP,),
        sizes(151936, 2048, 5632, 24, 16, 32768)
        | _SIXTY_EXPERTS
        | {
            "shared_expert_intermediate_size": 5632,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "max_window_layers": 28,
            "layer_types": None,
        },
        config=_Qwen2Config,
        layer=with_experts,
    ),
    "qwen3_moe": _QWEN_3,
    "qwen3_vl_moe_text": replace(
        _QWEN_3,
        defaults=sizes(151936, 2048, 5632, 24, 16, 128000)
        | _SIXTY_EXPERTS
        | {"attention_bias": False, "rope_theta": 5e5},
        fixed={**_QWEN_3.fixed, "norm_topk_prob": True},
    ),
    "mixtral": Family(
        (_MLP, _BLOCK_SPARSE),
        sizes(32000, 4096, 14336, 32, 32, 131072) | _MIXTRAL_LIKE,
        spellings=EXPERTS_SPELLINGS,
        config=ExpertsConfig,
        layer=with_experts,
    ),
    "phimoe": Family(
        (experts_names("mlp", "router"), _BLOCK_SPARSE),
        sizes(32064, 4096, 6400, 32, 32, 131072) | _MIXTRAL_LIKE | {"attention_bias": False},
        spellings={"num_experts": ("num_local_experts",)},
        config=_PhiConfig,
        layer=with_experts,
        layer_norm=True,
    ),
}
