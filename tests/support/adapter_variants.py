"""What people train with PEFT beyond plain LoRA, as options for `write_adapter`."""

TABLES = ["embed_tokens", "lm_head"]
FEW = {"target_modules": ["v_proj", "down_proj", "fc2"]}

ON_ANY_BASE = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora on the tables": {"use_dora": True, "target_modules": TABLES},
    "lora on the embedding": {"target_modules": ["embed_tokens"]},
    "lora on the head": {"target_modules": ["lm_head"], "r": 20},
    "saved embedding": FEW | {"modules_to_save": ["embed_tokens"]},
    "saved head": FEW | {"modules_to_save": ["lm_head"]},
    "saved norms": FEW
    | {
        "modules_to_save": [
            "norm",
            "final_layernorm",
            "input_layernorm",
            "post_attention_layernorm",
            "q_norm",
        ]
    },
    "saved mlp": {"target_modules": ["v_proj"], "modules_to_save": ["mlp"]},
    "trained tokens": FEW | {"trainable_token_indices": [44, 3, 47]},
    "trained tokens of each table": FEW
    | {"trainable_token_indices": {"embed_tokens": [44, 3], "lm_head": [4]}},
    "trained tokens of the head": FEW | {"trainable_token_indices": {"lm_head": [4, 9]}},
    "grown and saved": FEW | {"vocab_size": 101, "modules_to_save": TABLES},
    "grown, with lora on the tables": {"vocab_size": 99, "target_modules": TABLES},
    "shrunk": FEW | {"vocab_size": 90},
}
ON_A_TIED_BASE = {
    "tied pair": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied pair, named by the head": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    "tied copy": FEW | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "grown, with trained tokens": FEW | {"vocab_size": 98, "trainable_token_indices": [96, 97]},
}
ON_A_BIASED_BASE = {
    "lora_bias": {"lora_bias": True},
    "biases of the targets": FEW | {"bias": "lora_only", "lora_bias": True},
    "all biases": FEW | {"bias": "all"},
    "dora with all biases": {"bias": "all", "use_dora": True},
}


def prompt_for(options):
    """It has the trained tokens, and the last of the vocabulary."""
    return [44, 3, 17, options.get("vocab_size", 96) - 1, 47]
