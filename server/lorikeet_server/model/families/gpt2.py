"""GPT-2."""

from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import Family, sizes

GPT_2_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd"),
    "intermediate_size": ("n_inner",),
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions"),
    "rms_norm_eps": ("layer_norm_epsilon",),
    "hidden_act": ("activation_function",),
}
GPT_2_LIKE = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
GPT_2_LINEARS = ("q", "k", "v", "o", "up", "down")

FAMILIES = {
    "gpt2": Family(
        names.GPT_2,
        sizes(50257, 768, None, 12, 12, 1024)
        | GPT_2_LIKE
        | {
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        spellings=GPT_2_SPELLINGS,
        adapter_names=(),
        gated_mlp=False,
        biased=GPT_2_LINEARS,
        learned_positions=True,
        layer_norm=True,
    ),
}
