"""Llama, and the families that differ from it only in their defaults."""

from lorikeet_server.model import weight_names as names
from lorikeet_server.model.family import GROUPED, Family, sizes

QWEN = sizes(151936, 4096, 22016, 32, 32, 32768) | {
    "num_key_value_heads": 32,
    "head_dim": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}

FAMILIES = {
    "llama": Family(
        (names.LLAMA,),
        sizes(32000, 4096, 11008, 32, 32, 2048) | GROUPED | {"attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family(
        (names.LLAMA,),
        sizes(32000, 4096, 14336, 32, 32, 131072)
        | GROUPED
        | {"num_key_value_heads": 8, "sliding_window": 4096, "layer_types": None},
    ),
    "qwen2": Family((names.LLAMA,), QWEN, biased=("q", "k", "v")),
    "qwen2_5_vl_text": Family(
        (names.LLAMA,),
        QWEN
        | sizes(152064, 8192, 29568, 80, 64, 32768)
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80},
        biased=("q", "k", "v"),
    ),
    "qwen3_vl_text": Family(
        (names.LLAMA,),
        sizes(151936, 4096, 22016, 32, 32, 128000)
        | {"num_key_value_heads": 32, "head_dim": 128, "attention_bias": False, "rope_theta": 5e5},
        fixed={"qk_layernorm": True},
    ),
    "qwen3": Family(
        (names.LLAMA,), QWEN | {"head_dim": 128, "attention_bias": False}, fixed={"qk_layernorm": True}
    ),
}
