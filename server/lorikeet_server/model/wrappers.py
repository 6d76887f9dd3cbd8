"""Wrapped models: a text decoder that is published together with towers for images or sound.

Only the decoder is served. It is one of the families, with its fields in `text_config` and longer paths.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.weight_names import WeightNames

# A wrapper's `model_type`, and its decoder's if `text_config` names none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "lfm2_vl": "lfm2",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_TOWER = re.compile(
    r"(^|\.)(visual|vision_tower|vision_model|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|connector)\."
)


class Prefix(NamedTuple):
    """Where a wrapper keeps its decoder."""

    module: str  # its name for the decoder
    body: str  # what stands for `model.` in the decoder's paths
    head: str = ""  # what precedes the head's path

    def path(self, plain: str) -> str:
        return self.body + plain.removeprefix("model.") if plain.startswith("model.") else self.head + plain

    def names(self, plain: WeightNames) -> WeightNames:
        paths: dict[str, Any] = {
            field: self.path(getattr(plain, field)) for field in ("embedding", "layers", "final_norm", "head")
        }
        return replace(plain, **paths)


_PREFIXES = (
    Prefix("language_model", "model.language_model."),
    Prefix("language_model", "language_model.model.", "language_model."),  # before transformers 4.52
    Prefix("text_model", "model.text_model."),
)


def prefixes_in(tensors: Collection[str], model_type: str) -> list[Prefix]:
    """The prefixes that a checkpoint's or an adapter's tensors may have."""
    if not _has_wrapper(model_type):
        return []
    return [each for each in _PREFIXES if any(f"{each.module}." in name for name in tensors)]


def is_in_tower(tensor: str, model_type: str) -> bool:
    """Whether a tensor belongs to a tower, or to the layers that join one to the decoder."""
    return _has_wrapper(model_type) and bool(_TOWER.search(tensor))


def _has_wrapper(model_type: str) -> bool:
    """A decoder that was saved alone still takes its wrapper's adapters, and may keep its tensors' names."""
    return model_type in WRAPPERS or model_type.endswith("_text") or model_type == "ministral3"


def decoder_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """config.json as the decoder alone would have it. One that isn't a wrapper's is returned as it is."""
    wrapper = raw.get("model_type")
    if not isinstance(wrapper, str) or wrapper not in WRAPPERS:
        return raw
    text = raw.get("text_config") or {}
    if not isinstance(text, dict):
        raise RefusalError(f"config.json has {brief(text)} for `text_config`; make it an object")
    if not text and wrapper == "qwen2_5_vl":  # published before there was a `text_config`
        text = {name: value for name, value in raw.items() if name not in ("model_type", "vision_config")}
    outer = {name: raw[name] for name in ("eos_token_id", "tie_word_embeddings") if raw.get(name) is not None}
    if text.get("tie_word_embeddings"):  # some versions wrote the wrapper's default beside it
        outer.pop("tie_word_embeddings", None)
    return {"model_type": WRAPPERS[wrapper]} | text | outer
