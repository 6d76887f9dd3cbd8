"""Checkpoints with random weights for any config.json, wrapped or not, and adapters on all their layers."""

import copy
import json
import re

import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support.tiny_models import TINY, edit_tensors, load, model_class, write_adapter

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 16}
_GEMMA_4_TOWER = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
TOWERS = {
    **dict.fromkeys(("gemma3", "idefics3", "smolvlm"), _TOWER | {"image_size": 32, "patch_size": 2}),
    "mistral3": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2},
    "lfm2_vl": _TOWER | {"model_type": "siglip2_vision_model", "patch_size": 2, "num_patches": 4},
    "qwen2_5_vl": _QWEN_TOWER | {"patch_size": 2},
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe"), _QWEN_TOWER | {"patch_size": 2, "deepstack_visual_indexes": [0]}
    ),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_TOWER | {"patch_size": 2}),
    "gemma4": _TOWER | _GEMMA_4_TOWER,
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
}
# Widths and counts, and what a published config's are shrunk to.
_SHRUNK = {
    **dict.fromkeys(("intermediate_size", "block_ff_dim", "shared_expert_intermediate_size"), 64),
    "moe_intermediate_size": 32,
    **dict.fromkeys(("num_experts", "num_local_experts"), 12),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 2),
    "linear_num_value_heads": 4,
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), TINY["vocab_size"]),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    "num_global_key_value_heads": 1,
    "block_multiple_of": 16,
}
_PARAMETERS = r"experts\.(gate_up|up|down)_proj$|mlp\.(gate|router)\.weight$"  # that PEFT targets by name


def tiny(model_type, **fields):
    return TINY | {"model_type": model_type} | fields


def wrapped(model_type, text_config, **fields):
    return {
        "model_type": model_type,
        "text_config": text_config,
        "vision_config": TOWERS[model_type],
    } | fields


LAYER_TYPES = ["sliding_attention", "full_attention"]
GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 3.0}
GEMMA_4 |= {"pad_token_id": 0}
GEMMA_4_E2B = wrapped(
    "gemma4",
    tiny("gemma4_text", **GEMMA_4, hidden_size_per_layer_input=12, vocab_size_per_layer_input=96)
    | {"num_hidden_layers": 3, "layer_types": [*LAYER_TYPES, "full_attention"], "num_key_value_heads": 1}
    | {"num_kv_shared_layers": 1, "use_double_wide_mlp": True},
)
LFM2 = tiny(
    "lfm2", layer_types=["conv", "full_attention"], conv_bias=True, block_ff_dim=50, block_multiple_of=16
)
LFM3 = tiny(
    "lfm3",
    num_hidden_layers=3,
    layer_types=["sliding_attention", "full_attention", "conv"],
    head_dim=8,
    sliding_window=9,
)
QWEN_3_5 = tiny(
    "qwen3_5_text",
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    attention_bias=True,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=12,
    linear_value_head_dim=10,
)


def shrink(published):
    """A published config with few layers, heads and experts. Head sizes, RoPE and windows are kept."""
    config = {name: copy.deepcopy(value) for name, value in published.items() if name != "auto_map"}
    if "vision_config" in config:
        config |= {"vision_config": TOWERS[config["model_type"]], "audio_config": None, "eos_token_id": None}
    text = config.get("text_config", config)
    text |= {name: size for name, size in _SHRUNK.items() if text.get(name)}
    text.setdefault("vocab_size", TINY["vocab_size"])
    heads = 2 if text["model_type"] == "olmo3" else 4  # it has a key for each query
    head_size = text["hidden_size"] // text["num_attention_heads"]
    hidden = 64 if "head_dim" in text else heads * head_size
    text |= {"hidden_size": hidden, "num_attention_heads": heads}
    text |= {name: hidden for name in ("block_dim", "conv_dim") if name in text}

    # Enough layers for one of each kind.
    count = {"gemma3_text": 6, "smollm3": 4}.get(text["model_type"], 2)
    if types := text.get("layer_types"):
        text["layer_types"] = types[: max(map(types.index, types)) + 1]
        if text.get("num_kv_shared_layers"):
            text["layer_types"] += ["sliding_attention", "full_attention"]
            text["num_kv_shared_layers"] = 2
        count = len(text["layer_types"])
    text["num_hidden_layers"] = count
    return config


def write_config_as_model(folder, config):
    """transformers writes the weights, and config.json stays as it is given."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = model_class(config).from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    # transformers' own start, with small weights, unit norms and zero biases, would hide most mistakes.
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        if "gemma4" in config["model_type"] and name.endswith("q_norm.weight"):
            tensor *= len(tensor) ** -0.5  # Gemma 4 doesn't scale its scores, and its trained norms are small
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_full_adapter(folder, base, **options):
    """LoRA on every linear layer, those of towers, experts and routers included."""
    found = (re.search(_PARAMETERS, name) for name, _ in load(base).named_parameters())
    parameters = sorted({each[0] for each in found if each})
    # Phi-MoE's router is a subclass of Linear that PEFT can't wrap as one.
    excluded = ["mlp.router"] if "mlp.router.weight" in parameters else None
    targets = {"target_parameters": parameters or None, "exclude_modules": excluded}
    return write_adapter(folder, base, **targets | options)


def store_as_fp8(served, judged, quantization_config):
    """Round the decoder's linear layers as Devstral has them. `judged` gets the same numbers in float32."""
    stored, rounded = {}, {}
    for name, weight in load_file(judged / "model.safetensors").items():
        if "language_model" in name and name.endswith("_proj.weight"):
            scale = (weight.abs().max() / 448).bfloat16()
            stored[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {f"{name}_scale_inv": scale, name.replace(".weight", ".activation_scale"): scale}
            rounded[name] = stored[name].float() * scale.float()
    edit_tensors(judged / "model.safetensors", rounded)
    edit_tensors(served / "model.safetensors", stored)
    config = json.loads((served / "config.json").read_text()) | {"quantization_config": quantization_config}
    (served / "config.json").write_text(json.dumps(config))
