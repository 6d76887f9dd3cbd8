"""The configs of the models that the benchmarks fill with random weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

from lorikeet_server.model.config import read_spec
from lorikeet_server.model.spec import ModelSpec

Config = dict[str, Any]

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
_COMMON: Config = {
    "hidden_act": "silu",
    "torch_dtype": "bfloat16",
    "pad_token_id": SPECIAL_TOKENS.index("<unk>"),
    "bos_token_id": SPECIAL_TOKENS.index("<s>"),
    "eos_token_id": SPECIAL_TOKENS.index("</s>"),
}
_TOY_SIZES: Config = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}

PHI_3_MINI: Config = _COMMON | {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 32064,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "sliding_window": 2047,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
PHI_3_TOY: Config = PHI_3_MINI | _TOY_SIZES
# Small enough that thousands of its adapters fit in memory, and large enough that arithmetic sets its speed.
PHI_3_LITTLE: Config = PHI_3_TOY | {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "vocab_size": 8192,
}
# The text model of Qwen3.5-0.8B: 18 gated delta nets and 6 attention layers.
QWEN_3_5: Config = _COMMON | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248320,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
# Qwen3-MoE's layers at a small size: 1.3 billion weights, of which a token uses 0.4 billion.
MOE: Config = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "moe_intermediate_size": 512,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 49152,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
MOE_TOY: Config = MOE | _TOY_SIZES | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}

RANDOM_MODELS = {
    "phi-3-mini": PHI_3_MINI,
    "phi-3-little": PHI_3_LITTLE,
    "phi-3-toy": PHI_3_TOY,
    "qwen3.5-0.8b": QWEN_3_5,
    "moe-1b": MOE,
    "moe-toy": MOE_TOY,
}


def spec_of(config: Config) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_spec(Path(folder))


def kv_values(spec: ModelSpec) -> int:
    """How many keys and values a token leaves in the cache."""
    return sum(2 * each.kv_heads * each.head_size for each in spec.attentions)
