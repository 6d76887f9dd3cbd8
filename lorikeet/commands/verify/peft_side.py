"""Computes the reference logprobs with transformers and PEFT. It runs in a helper process."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

# PEFT only warns when it goes on without a config's field or a tensor.
_OMISSIONS = ("Unexpected keyword arguments", "Found missing adapter keys")


class ObstacleError(Exception):
    """PEFT doesn't apply the whole adapter, so it can't serve as the reference."""


def judge(model: str, adapter: str, vocab_size: int, samples: list[dict[str, Any]]) -> dict[str, object]:
    """Return the logprobs of the samples' `ids`, with the adapter (`adapted`) and without (`plain`)."""
    base = _model_class(model, adapter).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    plain = _logprobs(base, samples)
    if vocab_size != base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return {"adapted": _logprobs(_adapted(base, adapter), samples), "plain": plain}


def _model_class(model: str, adapter: str) -> Any:
    """A wrapped model may have a class for its text side too. The adapter's names show which it used."""
    config = AutoConfig.from_pretrained(model)
    if not hasattr(config, "vision_config"):
        return AutoModelForCausalLM
    with suppress(Exception):  # `_adapted` explains a file that PEFT can't read
        is_plain = not any("language_model." in name for name in load_peft_weights(adapter, "cpu"))
        if is_plain and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _adapted(base: Any, adapter: str) -> Any:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = PeftModel.from_pretrained(base, adapter)
            dropped = model.load_adapter(adapter, "default").unexpected_keys  # only this call reports them
        except Exception as error:  # whatever PEFT makes of a format that it doesn't know
            raise ObstacleError(f"PEFT can't load it ({type(error).__name__}: {str(error)[:300]})") from error
    if dropped := [name for name in dropped if not _is_second_copy(name, model, adapter)]:
        raise ObstacleError(f"PEFT drops {len(dropped)} of its tensors, such as {dropped[0]}")
    for message in (str(warning.message) for warning in caught):
        if message.startswith(_OMISSIONS):
            raise ObstacleError(f"PEFT loads only a part of it ({message[:300]})")
    return model


def _is_second_copy(name: str, model: Any, adapter: str) -> bool:
    """PEFT saves a resized table that is among the `modules_to_save` twice, and reads it once."""
    loaded = model.state_dict().get(name.replace(".modules_to_save.", ".modules_to_save.default."))
    return loaded is not None and torch.equal(loaded, load_peft_weights(adapter, "cpu")[name].to(loaded))


def _logprobs(model: Any, samples: list[dict[str, Any]]) -> list[float | None]:
    """In the order of the samples' `ids`. None where the model lacks the id, or an earlier token."""
    found: list[float | None] = []
    for sample in samples:
        tokens, size = sample["tokens"], model.config.get_text_config().vocab_size
        known = next((place for place, token in enumerate(tokens) if token >= size), len(tokens))
        with torch.no_grad():
            rows = model.eval()(input_ids=torch.tensor([tokens[:known] or [0]])).logits[0].log_softmax(-1)
        for place, ids in enumerate(sample["ids"], len(tokens) - len(sample["ids"])):
            found += [rows[place, at].item() if place < known and at < size else None for at in ids]
    return found
