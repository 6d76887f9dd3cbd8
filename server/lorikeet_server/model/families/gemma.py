"""Gemma 2 and 3."""

from dataclasses import replace

from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import Family, sizes

_GEMMA = sizes(256000, 2304, 9216, 26, 8, 8192) | {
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

FAMILIES = {
    "gemma2": _GEMMA_2,
    "gemma3_text": replace(
        _GEMMA_2,
        defaults=_GEMMA
        | sizes(262208, 2304, 9216, 26, 8, 131072)
        | {
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed={"qk_layernorm": True},
    ),
}
