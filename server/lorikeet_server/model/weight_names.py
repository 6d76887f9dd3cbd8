"""How checkpoints name a model's tensors. Adapters name their modules in the same ways."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Linear:
    """A block's linear module."""

    parts: tuple[str, ...]  # in the order of its rows
    interleaved: bool = False  # the parts take turns, head by head


@dataclass(frozen=True)
class WeightNames:
    """Names of modules, without `.weight` or `.bias`. `{end}` is the number after the last block's."""

    embedding: str
    blocks: str
    linears: Mapping[str, Linear]
    # Some of: attention and mlp (before each), after_attention, after_mlp, and q and k (for each head).
    norms: Mapping[str, str]
    final_norm: str
    head: str = "lm_head"
    positions: str | None = None  # a table that is added to the embedding, in place of rotary positions
    first_block: int = 0
    transposed: bool = False  # blocks' weights are [in_features, out_features]

    def in_block(self, layer: int, module: str) -> str:
        return f"{self.blocks}.{self.first_block + layer}.{module}"

    def after_blocks(self, layers: int, module: str) -> str:
        return module.format(end=self.first_block + layers)


def _modules(pattern: str, *parts: str) -> dict[str, Linear]:
    return {pattern.format(part): Linear((part,)) for part in parts}


_QKV = Linear(("q", "k", "v"))

LLAMA = WeightNames(
    embedding="model.embed_tokens",
    blocks="model.layers",
    linears=_modules("self_attn.{}_proj", *"qkvo") | _modules("mlp.{}_proj", "gate", "up", "down"),
    norms={"attention": "input_layernorm", "mlp": "post_attention_layernorm"},
    final_norm="model.norm",
)
PHI_3 = replace(
    LLAMA,
    linears={
        "self_attn.qkv_proj": _QKV,
        "self_attn.o_proj": Linear(("o",)),
        "mlp.gate_up_proj": Linear(("gate", "up")),
        "mlp.down_proj": Linear(("down",)),
    },
)
_HEAD_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
QWEN_3 = replace(LLAMA, norms={**LLAMA.norms, **_HEAD_NORMS})
GEMMA_2 = replace(
    LLAMA,
    norms={
        "attention": "input_layernorm",
        "after_attention": "post_attention_layernorm",
        "mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    },
)
GEMMA_3 = replace(GEMMA_2, norms={**GEMMA_2.norms, **_HEAD_NORMS})


def _gpt_2(prefix: str) -> WeightNames:
    return WeightNames(
        embedding=f"{prefix}wte",
        positions=f"{prefix}wpe",
        blocks=f"{prefix}h",
        linears={"attn.c_attn": _QKV, "attn.c_proj": Linear(("o",))} | _mlp("mlp.c_fc", "mlp.c_proj"),
        norms={"attention": "ln_1", "mlp": "ln_2"},
        final_norm=f"{prefix}ln_f",
        transposed=True,
    )


def _mlp(up: str, down: str) -> dict[str, Linear]:
    return {up: Linear(("up",)), down: Linear(("down",))}


GPT_2 = (_gpt_2("transformer."), _gpt_2(""))

# Phi-1, Phi-1.5 and Phi-2 are one network, which was published under four sets of names.
_PHI_MLP = _mlp("mlp.fc1", "mlp.fc2")
_DENSE = {"self_attn.dense": Linear(("o",))}
_MIXER = {"mixer.Wqkv": _QKV, "mixer.out_proj": Linear(("o",))}
_PHI = replace(
    LLAMA,
    linears=_modules("self_attn.{}_proj", *"qkv") | _DENSE | _PHI_MLP,
    norms={"attention": "input_layernorm", "q": "self_attn.q_layernorm", "k": "self_attn.k_layernorm"},
    final_norm="model.final_layernorm",
)
_PHI_FIRST_PORT = replace(
    _PHI, linears={"self_attn.query_key_value": replace(_QKV, interleaved=True)} | _DENSE | _PHI_MLP
)
_PHI_MSFT = WeightNames(
    embedding="transformer.embd.wte",
    blocks="transformer.h",
    linears=_MIXER | _PHI_MLP,
    norms={**_PHI.norms, "attention": "ln"},
    final_norm="lm_head.ln",
    head="lm_head.linear",
)
_MIXFORMER = replace(
    _PHI_MSFT,
    embedding="layers.0.wte",
    blocks="layers",
    first_block=1,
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
