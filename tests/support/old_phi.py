"""Today's Phi and its adapters, rewritten under the names that Phi had before."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import edit_json

LAYOUTS = ["first port", "phi-msft", "mixformer-sequential"]
_MIXER = {"input_layernorm": "ln", "self_attn.dense": "mixer.out_proj", "self_attn.qkv": "mixer.Wqkv"}


def old_name(name, layout, layers):
    """The three projections are called `self_attn.qkv` here."""
    if layout == "first port":
        return name.replace("self_attn.qkv", "self_attn.query_key_value")
    if layout == "phi-msft":
        outer = {"model.embed_tokens": "transformer.embd.wte", "model.layers": "transformer.h"}
        outer |= {"lm_head": "lm_head.linear", "model.final_layernorm": "lm_head.ln"}
    else:
        name = re.sub(r"model\.layers\.(\d+)", lambda found: f"layers.{int(found[1]) + 1}", name)
        outer = {"model.embed_tokens": "layers.0.wte", "model.final_layernorm": f"layers.{layers + 1}.ln"}
        outer["lm_head"] = f"layers.{layers + 1}.linear"
    for new, old in (outer | _MIXER).items():
        name = name.replace(new, old)
    return name


def _rewritten(tensors, layout, config):
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        if ".lora_A." in name:
            assert all(map(parts[0].equal, parts))
            parts = parts[:1]
        elif layout == "first port":
            parts = [
                head
                for heads in zip(*(part.chunk(config["num_attention_heads"]) for part in parts), strict=True)
                for head in heads
            ]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return {old_name(name, layout, config["num_hidden_layers"]): tensor for name, tensor in tensors.items()}


def write_old_phi(folder, phi, layout):
    config = json.loads((shutil.copytree(phi, folder) / "config.json").read_text())
    save_file(_rewritten(load_file(phi / "model.safetensors"), layout, config), folder / "model.safetensors")
    if layout != "first port":
        head_size = config["hidden_size"] // config["num_attention_heads"]
        old = {
            "model_type": layout,
            "vocab_size": config["vocab_size"],
            "n_embd": config["hidden_size"],
            "n_inner": config["intermediate_size"],
            "n_layer": config["num_hidden_layers"],
            "n_head": config["num_attention_heads"],
            "n_head_kv": config["num_key_value_heads"],
            "rotary_dim": int(head_size * config["rope_parameters"]["partial_rotary_factor"]),
        }
        (folder / "config.json").write_text(json.dumps(old))
    return folder


def share_a_among_qkv(adapter):
    """Makes a split adapter one that a fused module could hold."""
    tensors = load_file(adapter / "adapter_model.safetensors")
    shared = {name: tensors[re.sub(r"[kv]_proj\.lora_A", "q_proj.lora_A", name)].clone() for name in tensors}
    save_file(shared, adapter / "adapter_model.safetensors")
    return adapter


def write_old_adapter(folder, adapter, phi, layout):
    shutil.copytree(adapter, folder)
    config = json.loads((phi / "config.json").read_text())
    tensors = _rewritten(load_file(adapter / "adapter_model.safetensors"), layout, config)
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(
        folder / "adapter_config.json", target_modules=sorted({name.split(".")[-3] for name in tensors})
    )
    return folder
