"""Model families, as data: transformers' defaults for each, and how its checkpoints name things."""

from collections.abc import Mapping
from dataclasses import dataclass

# A block's projections, in the order in which they run, and the parts of each.
PROJECTIONS = (("q", "k", "v"), ("o",), ("gate", "up"), ("down",))

# The parts that a block's linear module holds, in the order of its rows.
Modules = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Family:
    modules: Modules
    defaults: Mapping[str, object]  # for what config.json leaves out
    ignored: tuple[str, ...]  # fields of other families, which transformers doesn't read for this one


FAMILIES = {
    "phi3": Family(
        modules={
            "self_attn.qkv_proj": ("q", "k", "v"),
            "self_attn.o_proj": ("o",),
            "mlp.gate_up_proj": ("gate", "up"),
            "mlp.down_proj": ("down",),
        },
        defaults={
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "eos_token_id": 32000,
        },
        ignored=("attention_bias", "mlp_bias"),
    ),
    "llama": Family(
        modules={
            "self_attn.q_proj": ("q",),
            "self_attn.k_proj": ("k",),
            "self_attn.v_proj": ("v",),
            "self_attn.o_proj": ("o",),
            "mlp.gate_proj": ("gate",),
            "mlp.up_proj": ("up",),
            "mlp.down_proj": ("down",),
        },
        defaults={
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "eos_token_id": 2,
        },
        ignored=("sliding_window", "partial_rotary_factor"),
    ),
}
