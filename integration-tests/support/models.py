"""The checkpoints and adapters that the tests serve."""

import itertools
import json
import shutil
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"
TOY = {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    # The context is so long that a request without `max_tokens` outlasts any test.
    "max_position_embeddings": 2**20,
    "original_max_position_embeddings": 2**20,
    "sliding_window": 2047,
    "torch_dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOY_FILES = [f"model-{number:05}-of-00004.safetensors" for number in range(1, 5)]
# The (out_features, in_features) of each of the toy's linear layers.
TOY_LINEARS = {
    f"model.layers.{layer}.{name}": shape
    for layer in range(TOY["num_hidden_layers"])
    for name, shape in {
        "self_attn.qkv_proj": (128, 64),
        "self_attn.o_proj": (64, 64),
        "mlp.gate_up_proj": (256, 64),
        "mlp.down_proj": (64, 128),
    }.items()
}

STORY = (
    "The lighthouse keeper rowed to the village every Thursday, where she bought 12 eggs, lamp oil and a "
    "newspaper. One week the baker asked her why ships still needed the light, now that they all carried "
    "radios and charts. She thought about the storm of 1987, the night when the power failed along the whole "
    "coast, and the trawler that had found the harbour with nothing but a compass and her beam. "
)


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def write_toy(folder):
    """Write a tiny Phi-3 with random weights, for the tests that are not about its answers."""
    table = (TOY["vocab_size"], TOY["hidden_size"])
    tensors = _random_weights(TOY_LINEARS | {"model.embed_tokens": table, "lm_head": table}, seed=0)
    norms = [
        f"model.layers.{layer}.{place}_layernorm"
        for layer in range(TOY["num_hidden_layers"])
        for place in ("input", "post_attention")
    ]
    for name in [*norms, "model.norm"]:
        tensors[f"{name}.weight"] = torch.ones(TOY["hidden_size"], dtype=torch.bfloat16)
    # It is saved in several files with an index, as large models are.
    weight_map = dict(zip(tensors, itertools.cycle(TOY_FILES)))
    for file in TOY_FILES:
        part = {name: tensors[name] for name in tensors if weight_map[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index | {"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(TOY))
    _toy_tokenizer().save(str(folder / "tokenizer.json"))


def write_toy_adapter(folder, seed, rank=16, scale=1):
    """Write a random LoRA for the toy, in PEFT's format."""
    shapes = {}
    for name, (out_features, in_features) in TOY_LINEARS.items():
        shapes[f"base_model.model.{name}.lora_A"] = (rank, in_features)
        shapes[f"base_model.model.{name}.lora_B"] = (out_features, rank)
    targets = sorted({name.rpartition(".")[2] for name in TOY_LINEARS})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_random_weights(shapes, seed), folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config | {"r": rank, "lora_alpha": scale * rank}))


def _random_weights(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": (0.02 * torch.randn(shape, generator=generator)).bfloat16()
        for name, shape in shapes.items()
    }


def _toy_tokenizer():
    """Byte-level BPE that is filled up with pairs of letters, so that every id has a text."""
    special = ["<unk>", "<s>", "</s>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: TOY["vocab_size"] - len(tokens)]
    tokens += map("".join, pairs)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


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
