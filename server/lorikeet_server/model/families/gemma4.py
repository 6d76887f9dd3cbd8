"""Gemma 4. It has Gemma 3's layers, to which each size adds its own choice of parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from lorikeet_kernels.interface import Activation, Routing
from lorikeet_server.checkpoint.fields import Count, Index
from lorikeet_server.errors import RefusalError
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import FULL, Family, ModelConfig, sizes
from lorikeet_server.model.spec import ExpertsSpec, LayerInputSpec, LayerSpec, TensorSpec


@dataclass(frozen=True)
class _Config(ModelConfig):
    default_rope: ClassVar[Mapping[str, object]] = {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
    }

    use_bidirectional_attention: Literal["vision"] | None = None  # among an image's tokens
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: Mapping[str, Mapping[str, Count]] | None = None  # newer configs' form of those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Index | None = 256
    vocab_size_per_layer_input: Index = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def head_size(self, layer_type: str) -> int:
        return self._own_fields(layer_type).get("head_dim") or super().head_size(layer_type)

    def kv_heads(self, layer_type: str) -> int:
        return self._own_fields(layer_type).get("num_key_value_heads") or super().kv_heads(layer_type)

    def _own_fields(self, layer_type: str) -> Mapping[str, int | None]:
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = {"head_dim": self.global_head_dim, "num_key_value_heads": kv_heads}
            return own if layer_type == FULL else {}
        given = {key.lstrip("0") or "0": fields for key, fields in self.per_layer_config.items()}
        first, *others = [given.get(str(index), {}) for index in self._layers_of(layer_type)] or [{}]
        if first.keys() - {"head_dim", "num_key_value_heads"} or any(each != first for each in others):
            raise RefusalError(
                "config.json's `per_layer_config` isn't served; choose a model in which it sets only "
                "`head_dim` and `num_key_value_heads`, and alike for all layers of one type"
            )
        return first

    def _layers_of(self, layer_type: str) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if self.layer_type(index) == layer_type]

    def kv_source(self, index: int) -> int | None:
        """Each of the last layers reads the keys and values of the last other layer of its type."""
        first_shared, layer_type = self.num_hidden_layers - self.num_kv_shared_layers, self.layer_type(index)
        if index < first_shared:
            return None
        if not (sources := [each for each in self._layers_of(layer_type) if each < first_shared]):
            raise RefusalError(
                f"config.json leaves no {layer_type} layer to make keys; lower `num_kv_shared_layers`"
            )
        return sources[-1]


def _layer(config: _Config, index: int, usual: LayerSpec) -> LayerSpec:
    source, mlp = config.kv_source(index), usual.feed_forward
    assert mlp
    if source is not None and config.use_double_wide_mlp:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    k_as_v = config.attention_k_eq_v and config.layer_type(index) == FULL
    layer = replace(
        usual,
        mixer=replace(usual.attention, v_norm=True, k_as_v=k_as_v, kv_source=source),
        feed_forward=mlp,
        tensors=(TensorSpec("output_scale", (1,)),),
        own_input=_own_input(config, index, Activation(mlp.activation)),
    )
    return _with_experts(config, layer, Activation(mlp.activation)) if config.enable_moe_block else layer


def _own_input(config: _Config, index: int, activation: Activation) -> LayerInputSpec | None:
    if not (width := config.hidden_size_per_layer_input):
        return None
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise RefusalError(
            f"config.json has {config.vocab_size} tokens, and {config.vocab_size_per_layer_input} for "
            "`vocab_size_per_layer_input`; resize the model's two embeddings alike"
        )
    return LayerInputSpec(width, activation, config.num_hidden_layers * width if index == 0 else 0)


def _with_experts(config: _Config, layer: LayerSpec, activation: Activation) -> LayerSpec:
    count, top_k, size = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not (count and top_k and size and top_k <= count):
        raise RefusalError(
            "config.json sets `enable_moe_block`; give it `moe_intermediate_size`, `top_k_experts`, "
            "and at least as many `num_experts`"
        )
    router_norm = TensorSpec("router_norm", (config.hidden_size,), scale=config.hidden_size**-0.5)
    return replace(
        layer,
        experts=ExpertsSpec(count, size, activation, Routing(top_k, "chosen")),
        norms=(*layer.norms, "after_dense", "experts", "after_experts"),
        tensors=(*layer.tensors, router_norm, TensorSpec("expert_scales", (count,))),
    )


_NAMES = replace(
    names.GEMMA,
    linears={
        **names.GEMMA.linears,
        "router.proj": ("router",),
        "experts": names.EXPERTS,
        "per_layer_input_gate": ("input_gate",),
        "per_layer_projection": ("input_out",),
        "../per_layer_model_projection": ("all_inputs",),
    },
    norms={
        **names.GEMMA.norms,
        "after_dense": "post_feedforward_layernorm_1",
        "experts": "pre_feedforward_layernorm_2",
        "after_experts": "post_feedforward_layernorm_2",
        "after_input": "post_per_layer_input_norm",
        "all_inputs": "../per_layer_projection_norm",
    },
    tensors={
        "output_scale": "layer_scalar",
        "router_norm": "router.scale",
        "expert_scales": "router.per_expert_scale",
    },
)
_GEMMA_4 = Family(
    (_NAMES,),
    sizes(262144, 2304, 9216, 30, 8, 131072)
    | {"num_key_value_heads": 4, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e6}
    | {"pad_token_id": 0, "tie_word_embeddings": True, "attention_bias": False}
    | {"sliding_window": 512, "layer_types": None, "final_logit_softcapping": None},
    fixed={"qk_layernorm": True, "scale_attn_weights": False}
    | {"sliding_window_pattern": 6, "rope_local_base_freq": 1e4},
    spellings={"hidden_act": ("hidden_activation",)},
    config=_Config,
    layer=_layer,
    norms=("attention", "after_attention", "mlp", "after_mlp"),
    scales_embedding=True,
)

FAMILIES = {
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": replace(
        _GEMMA_4,
        defaults={**_GEMMA_4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024},
        fixed={**_GEMMA_4.fixed, "hidden_size_per_layer_input": 0, "enable_moe_block": False},
    ),
}
