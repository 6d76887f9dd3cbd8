"""transformers with PEFT, which says what the numbers should be."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


class Judge:
    def __init__(self, folder, adapters, dtype=torch.float32):
        first, *others = adapters
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = PeftModel.from_pretrained(base, first, first.name)
        for other in others:
            self._model.load_adapter(other, other.name)
        self._model.eval()

    @torch.no_grad()
    def logprobs(self, prompt, answer, adapter):
        """A row over the vocabulary for each token id of the answer."""
        ids = torch.tensor([self._tokenizer.encode(prompt) + answer[:-1]])
        logits = self._model(ids, adapter_names=[adapter or "__base__"], logits_to_keep=len(answer)).logits
        return logits[0].float().log_softmax(-1)

    def greedy_text(self, prompt, adapter, limit):
        inputs = self._tokenizer(prompt, return_tensors="pt")
        ids = self._model.generate(**inputs, adapter_names=[adapter], do_sample=False, max_new_tokens=limit)
        return self._tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def write_adapters(folder, configs, root, kind=AutoModelForCausalLM):
    """Random adapters, saved by PEFT as root/name."""
    torch.manual_seed(0)
    base = kind.from_pretrained(folder, dtype=torch.bfloat16)
    for name, config in configs.items():
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **config))
        for key, weight in model.named_parameters():
            if "lora_B" in key:  # PEFT starts it at zero, where the adapter does nothing
                torch.nn.init.normal_(weight, std=0.08)
        model.save_pretrained(root / name, save_embedding_layers=False)
        base = model.unload()
        vars(base).pop("peft_config", None)
