"""A published config over small random weights. Head size, rotary scaling and window stay as published."""

import json

from tests.support.old_phi import write_old_phi
from tests.support.tiny_models import write_model


def write_shrunk(folder, published, vocab_size=96):
    """Returns the folder to serve and the one for transformers, which differ for an old Phi."""
    config = json.loads((published / "config.json").read_text())
    config = {name: value for name, value in config.items() if name != "auto_map"}
    config |= {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if "n_embd" in config:
        size = config["n_embd"] // config["n_head"]
        sizes = {"hidden_size": 2 * size, "intermediate_size": 8 * size, "num_attention_heads": 2}
        today = write_model(
            folder / "today",
            "phi",
            **sizes,
            num_key_value_heads=2,
            partial_rotary_factor=config["rotary_dim"] / size,
            max_position_embeddings=config["n_positions"],
        )
        old = write_old_phi(folder / "old", today, config["model_type"])
        (old / "config.json").write_text(json.dumps(config | {"n_embd": 2 * size, "n_head": 2, "n_layer": 2}))
        return old, today

    heads = 2 if config["num_attention_heads"] == config["num_key_value_heads"] else 4
    config["hidden_size"] = config["hidden_size"] // config["num_attention_heads"] * heads
    config |= {"num_attention_heads": heads, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": 2, "intermediate_size": 48}
    text = json.dumps(config)  # before transformers rewrites the rotary block in place
    write_model(folder, config.pop("model_type"), **config)
    (folder / "config.json").write_text(text)
    return folder, folder
