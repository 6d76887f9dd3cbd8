"""Tiny random checkpoints and adapters, written by transformers and PEFT, which also judge our numbers."""

import copy
import json
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 9}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_SMALL = {
    "qwen3": {"head_dim": 12},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gpt2": {"n_inner": 48},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 12},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 8, "sliding_window": 9, "swiglu_limit": 1.5},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.2},
}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def write_model(folder, family="phi3", *, seed=0, stored_as=torch.float32, max_shard_size="1GB", **config):
    """`config` overrides fields of TINY, or sets others of the family's config."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(TINY | _SMALL.get(family, {}) | config))
    )
    # transformers' own start, with small weights, unit norms and zero biases, would hide most mistakes.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 2 or ".experts." in name:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = 0.3 * noise + (0 if name.endswith(".bias") or "gemma" in family else 1)
    model.to(stored_as).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def write_as_phi3(folder, llama):
    """The same function as the Llama in the folder `llama`, in Phi-3's layout."""
    source = load(llama)
    fields = [*TINY, "head_dim", "rms_norm_eps", "rope_parameters", "tie_word_embeddings"]
    config = AutoConfig.for_model("phi3", **{name: getattr(source.config, name) for name in fields})
    model, weights = AutoModelForCausalLM.from_config(config), source.state_dict()
    for name, parameter in model.named_parameters():
        module = name.split(".")[-2]
        parts = _FUSED.get(module, [module])
        parameter.data = torch.cat([weights[name.replace(module, part)] for part in parts])
    model.save_pretrained(folder)
    return folder


def write_adapter(folder, base, *, seed=0, stored_as=torch.float32, vocab_size=None, **options):
    """`options` are LoraConfig's. All that would be trained is random, so that it changes the output."""
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(load(base, vocab_size=vocab_size), LoraConfig(**(defaults | options)))
    train_at_random(model, seed, stored_as).save_pretrained(folder)
    return folder


def write_classifier(folder, base, *, labels=3, seed=0, **options):
    config = LoraConfig(**({"r": 4, "target_modules": "all-linear", "task_type": "SEQ_CLS"} | options))
    train_at_random(get_peft_model(load_classifier(base, labels), config), seed).save_pretrained(folder)
    return folder


def load_classifier(base, labels=3, **config):
    return AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, attn_implementation="eager", **config
    )


@torch.no_grad()
def class_logits(base, adapter, tokens, **config):
    model = PeftModel.from_pretrained(load_classifier(base, **config), adapter)
    return model(input_ids=torch.tensor([tokens])).logits[0]


def train_at_random(model, seed=0, stored_as=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            size = parameter.shape[-1] ** -0.5 * (0.25 if ".lora_B." in name else 1)
            # In place, since a tied head's matrices are views of the embedding's.
            parameter.data = parameter.data.copy_(
                size * torch.randn(parameter.shape, generator=generator)
            ).to(stored_as)
        elif parameter.requires_grad:
            parameter.data += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def edit_json(path, *, without=(), **fields):
    content = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in content.items() if name not in without}))


def edit_tensors(path, changes):
    """`changes` maps names to new tensors, or to None for those to remove."""
    tensors = {
        name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None
    }
    save_file(tensors, path, metadata={"format": "pt"})


def prompt(length, seed=0, vocab_size=TINY["vocab_size"]):
    return torch.randint(vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def model_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def load(base, adapter=None, dtype=torch.float32, vocab_size=None, wrapper=True):
    """Without `wrapper`, Qwen3.5 is loaded as its text class."""
    kind = model_class(json.loads(Path(base, "config.json").read_text())) if wrapper else AutoModelForCausalLM
    model = kind.from_pretrained(base, dtype=dtype, attn_implementation="eager")
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


class Judge:
    """transformers with PEFT. Row i of a result is about the token that follows `tokens[i]`."""

    def __init__(self, base, adapter=None, dtype=torch.float32, vocab_size=None):
        self._model = load(base, adapter, dtype, vocab_size)

    @torch.no_grad()
    def logits(self, tokens):
        return self._model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()

    def logprobs(self, tokens):
        return self.logits(tokens).log_softmax(dim=1)

    @torch.no_grad()
    def generate(self, prompt, count):
        """Greedy tokens, and the logprobs at each. For the scalings where the cache's history matters."""
        output = copy.deepcopy(self._model).generate(  # a model remembers its longest sequence
            input_ids=torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=[],
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(dim=1)
