"""Weight-name maps: what checkpoints and adapters call a model's modules.

A map holds only names. Which of those modules a model has is up to its spec.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class WeightNames:
    """Paths of modules, without `.weight` or `.bias`. `{end}` is the number after the last layer's.

    A name in a layer that starts with `../` is that of a module beside the list of layers.
    """

    embedding: str
    layers: str
    linears: Mapping[str, tuple[str, ...]]  # a module in a layer -> the linear layers stacked in its weight
    norms: Mapping[str, str]  # a norm's role -> its module in a layer
    final_norm: str
    head: str = "lm_head"
    positions: str = ""  # the table of learned positions
    # A TensorSpec's role -> its whole name in a layer.
    tensors: Mapping[str, str] = field(default_factory=dict)
    first_layer: int = 0
    transposed: bool = False  # the layers' weights are [in_features, out_features]
    interleaved: tuple[str, ...] = ()  # the modules whose linear layers alternate head by head
    # Fused experts are [experts, in_features, out_features], and their gate's and up's outputs alternate.
    interleaved_experts: bool = False

    def tensor(self, layer: int, role: str) -> str:
        return self.in_layer(layer, self.tensors[role])

    def in_layer(self, layer: int, name: str) -> str:
        if name.startswith("../"):
            return f"{self.layers.rpartition('.')[0]}.{name.removeprefix('../')}"
        return f"{self.layers}.{self.first_layer + layer}.{name}"

    @property
    def input_table(self) -> str:
        """The tensor that holds the per-layer inputs."""
        return f"{self.embedding}_per_layer.weight"


def _modules(pattern: str, *linears: str) -> dict[str, tuple[str, ...]]:
    return {pattern.format(name): (name,) for name in linears}


_QKV = ("q", "k", "v")

LLAMA = WeightNames(
    embedding="model.embed_tokens",
    layers="model.layers",
    linears=_modules("self_attn.{}_proj", *"qkvo") | _modules("mlp.{}_proj", "gate", "up", "down"),
    norms={"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
    | {"q": "self_attn.q_norm", "k": "self_attn.k_norm"},
    final_norm="model.norm",
)
PHI_3 = replace(
    LLAMA,
    linears={
        "self_attn.qkv_proj": _QKV,
        "self_attn.o_proj": ("o",),
        "mlp.gate_up_proj": ("gate", "up"),
        "mlp.down_proj": ("down",),
    },
)
GEMMA = replace(
    LLAMA,
    norms={
        **LLAMA.norms,
        "after_attention": "post_attention_layernorm",
        "mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    },
)

EXPERTS = ("expert_gate", "expert_up", "expert_down")  # in `linears`, the module that holds all the experts
_GATE, _UP, _DOWN = ((name,) for name in EXPERTS)
# That module has either two parameters that stack all the experts, or modules for each expert `{}`.
FUSED_EXPERTS = {"gate_up_proj": _GATE + _UP, "down_proj": _DOWN}
SEPARATE_EXPERTS = {
    "{}.gate_proj": _GATE,
    "{}.up_proj": _UP,
    "{}.down_proj": _DOWN,
    "{}.w1": _GATE,
    "{}.w3": _UP,
    "{}.w2": _DOWN,
    "gate_up_projs.{}": _GATE + _UP,
    "down_projs.{}": _DOWN,  # Unsloth's 4-bit gpt-oss
}


def _gpt_2(prefix: str) -> WeightNames:
    return WeightNames(
        embedding=f"{prefix}wte",
        positions=f"{prefix}wpe",
        layers=f"{prefix}h",
        linears={"attn.c_attn": _QKV, "attn.c_proj": ("o",)} | _mlp("mlp.c_fc", "mlp.c_proj"),
        norms={"attention": "ln_1", "mlp": "ln_2"},
        final_norm=f"{prefix}ln_f",
        transposed=True,
    )


def _mlp(up: str, down: str) -> dict[str, tuple[str, ...]]:
    return {up: ("up",), down: ("down",)}


GPT_2 = (_gpt_2("transformer."), _gpt_2(""))

# Phi-1, Phi-1.5 and Phi-2 are one network, which was published under four sets of names.
_PHI_MLP = _mlp("mlp.fc1", "mlp.fc2")
_DENSE = {"self_attn.dense": ("o",)}
_MIXER = {"mixer.Wqkv": _QKV, "mixer.out_proj": ("o",)}
_PHI = replace(
    LLAMA,
    linears=_modules("self_attn.{}_proj", *"qkv") | _DENSE | _PHI_MLP,
    norms={"attention": "input_layernorm", "q": "self_attn.q_layernorm", "k": "self_attn.k_layernorm"},
    final_norm="model.final_layernorm",
)
_PHI_FIRST_PORT = replace(
    _PHI,
    linears={"self_attn.query_key_value": _QKV} | _DENSE | _PHI_MLP,
    interleaved=("self_attn.query_key_value",),
)
_PHI_MSFT = WeightNames(
    embedding="transformer.embd.wte",
    layers="transformer.h",
    linears=_MIXER | _PHI_MLP,
    norms={**_PHI.norms, "attention": "ln"},
    final_norm="lm_head.ln",
    head="lm_head.linear",
)
_MIXFORMER = replace(
    _PHI_MSFT,
    embedding="layers.0.wte",
    layers="layers",
    first_layer=1,
    final_norm="layers.{end}.ln",
    head="layers.{end}.linear",
)
PHI = (
    _PHI,
    _PHI_FIRST_PORT,
    _PHI_MSFT,
    _MIXFORMER,
    replace(_MIXFORMER, linears=_MIXER | _mlp("mlp.fc_in", "mlp.fc_out")),
    replace(_MIXFORMER, linears=_MIXER | _mlp("mlp.mlp.fc1", "mlp.mlp.fc2")),
)
