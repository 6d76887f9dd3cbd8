"""Model families, as data. docs/reference/models.md says how to add one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from lorikeet_server.checkpoint.fields import Count, Fraction, Index, Length, Limit, Positive
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.weight_names import WeightNames


@dataclass(frozen=True)
class CommonConfig:
    """The fields of config.json that every family reads."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count | None
    num_hidden_layers: Annotated[int, Limit("from 1 to 4096", lambda value: 1 <= value <= 4096)]
    num_attention_heads: Count
    max_position_embeddings: Length
    original_max_position_embeddings: Length | None = None
    hidden_act: Literal["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    tie_word_embeddings: bool | None = False
    # No family has a default: transformers' 2 for Phi and Llama is "#" in Phi-2's and Llama 3's vocabularies.
    eos_token_id: Index | tuple[Index, ...] | None = None
    pad_token_id: int | None = None  # some configs have -1


@dataclass(frozen=True)
class ModelConfig(CommonConfig):
    """Adds the fields that only some families read. With these defaults they change nothing."""

    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    partial_rotary_factor: Fraction | None = None
    rotary_dim: Count | None = None
    rope_local_base_freq: Positive | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: Index = 0
    sliding_window_pattern: Count | None = None
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_layernorm: bool = False
    query_pre_attn_scalar: Positive | None = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None


@dataclass(frozen=True)
class Family:
    weight_names: tuple[WeightNames, ...]  # those that its checkpoints use
    # transformers' defaults for config.json. Of ModelConfig's own fields, only those listed here are read.
    defaults: Mapping[str, object]
    fixed: Mapping[str, object] = field(default_factory=dict)  # fields that config.json can't change
    # A field's names in config.json, if it has others. The first that is present counts.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    adapter_names: tuple[WeightNames, ...] = (names.LLAMA, names.PHI_3)  # of other families whose LoRAs fit
    # A layer's norms: "attention" and "mlp" before those parts, "after_attention" and "after_mlp" after them.
    norms: tuple[str, ...] = ("attention", "mlp")
    parallel: bool = False  # see LayerSpec
    gated_mlp: bool = True
    biased: tuple[str, ...] = ()  # the linear layers that have a bias, whatever config.json says
    learned_positions: bool = False  # a table that is added to the embedding, in place of RoPE
    layer_norm: bool = False  # in place of RMSNorm
    norm_offset: float = 0.0  # added to the norms' stored weights
    scales_embedding: bool = False  # by the square root of the hidden size


def _sizes(
    vocab: int, hidden: int, inner: int | None, layers: int, heads: int, context: int
) -> dict[str, object]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }


_GROUPED = {"num_key_value_heads": None, "head_dim": None}
_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32768) | {
    "num_key_value_heads": 32,
    "head_dim": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = _sizes(256000, 2304, 9216, 26, 8, 8192) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "pad_token_id": 0,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_GEMMA_2 = Family(
    (names.GEMMA,),
    _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    fixed={"sliding_window_pattern": 2},
    spellings={"hidden_act": ("hidden_activation",)},
    norms=("attention", "after_attention", "mlp", "after_mlp"),
    norm_offset=1.0,
    scales_embedding=True,
)
_GPT_2_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd"),
    "intermediate_size": ("n_inner",),
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions"),
    "rms_norm_eps": ("layer_norm_epsilon",),
    "hidden_act": ("activation_function",),
}
_GPT_2_LIKE = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
_LAYER = ("q", "k", "v", "o", "up", "down")
_PHI = Family(
    names.PHI,
    _sizes(51200, 2048, 8192, 24, 32, 2048)
    | _GROUPED
    | _GPT_2_LIKE
    | {"partial_rotary_factor": 0.5, "qk_layernorm": False},
    spellings={"rms_norm_eps": ("layer_norm_eps",)},
    adapter_names=(),
    norms=("attention",),
    parallel=True,
    gated_mlp=False,
    biased=(*_LAYER, "head"),
    layer_norm=True,
)
_OLD_PHI = replace(
    _PHI,
    defaults=_sizes(50304, 1024, None, 20, 16, 2048)
    | _GPT_2_LIKE
    | {"num_key_value_heads": None, "rotary_dim": 32},
    spellings=_GPT_2_SPELLINGS | {"num_key_value_heads": ("n_head_kv",)},
)

FAMILIES = {
    "phi3": Family(
        (names.PHI_3,),
        _sizes(32064, 3072, 8192, 32, 32, 4096)
        | _GROUPED
        | {
            "rms_norm_eps": 1e-5,
            "pad_token_id": 32000,
            "sliding_window": None,
            "partial_rotary_factor": None,
            "original_max_position_embeddings": 4096,
        },
    ),
    "phi": _PHI,
    "phi-msft": _OLD_PHI,
    "mixformer-sequential": _OLD_PHI,
    "llama": Family(
        (names.LLAMA,),
        _sizes(32000, 4096, 11008, 32, 32, 2048) | _GROUPED | {"attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family(
        (names.LLAMA,),
        _sizes(32000, 4096, 14336, 32, 32, 131072)
        | _GROUPED
        | {"num_key_value_heads": 8, "sliding_window": 4096, "layer_types": None},
    ),
    "qwen2": Family((names.LLAMA,), _QWEN, biased=("q", "k", "v")),
    "qwen3": Family(
        (names.LLAMA,), _QWEN | {"head_dim": 128, "attention_bias": False}, fixed={"qk_layernorm": True}
    ),
    "gemma2": _GEMMA_2,
    "gemma3_text": replace(
        _GEMMA_2,
        defaults=_GEMMA
        | _sizes(262208, 2304, 9216, 26, 8, 131072)
        | {
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed={"qk_layernorm": True},
    ),
    "gpt2": Family(
        names.GPT_2,
        _sizes(50257, 768, None, 12, 12, 1024)
        | _GPT_2_LIKE
        | {
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        spellings=_GPT_2_SPELLINGS,
        adapter_names=(),
        gated_mlp=False,
        biased=_LAYER,
        learned_positions=True,
        layer_norm=True,
    ),
}
