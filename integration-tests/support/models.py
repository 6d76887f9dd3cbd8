"""The checkpoints and adapters that the tests serve."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import PHI_3_TOY, write_random_adapter

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"
# So long that a request without `max_tokens` outlasts any test.
TOY = PHI_3_TOY | {"max_position_embeddings": 2**20, "original_max_position_embeddings": 2**20}

STORY = (
    "The lighthouse keeper rowed to the village every Thursday, where she bought 12 eggs, lamp oil and a "
    "newspaper. One week the baker asked her why ships still needed the light, now that they all carried "
    "radios and charts. She thought about the storm of 1987, the night when the power failed along the whole "
    "coast, and the trawler that had found the harbour with nothing but a compass and her beam. "
)


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def write_toy_adapter(folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    write_random_adapter(TOY, seed, folder)


def write_as_phi3(llama, folder):
    """The same model, with the fused projections and the config of a Phi-3."""
    tensors, config = load_file(llama / "model.safetensors"), json.loads((llama / "config.json").read_text())
    fusions = {"self_attn.qkv": ["self_attn.q", "self_attn.k", "self_attn.v"]}
    fusions["mlp.gate_up"] = ["mlp.gate", "mlp.up"]
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.{{}}_proj.weight".format
        for fused, parts in fusions.items():
            tensors[name(fused)] = torch.cat([tensors.pop(name(part)) for part in parts])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config |= {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "sliding_window": None}
    (folder / "config.json").write_text(json.dumps(config))
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(llama / file, folder / file)
