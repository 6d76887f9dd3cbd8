"""Wrapped models: a text decoder that is published together with towers for images or sound.

Only the decoder is served. It is one of the families, with its fields in `text_config` and longer paths.
"""

import re
from dataclasses import replace
from typing import Any

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.family import Family
from lorikeet_server.model.weight_names import WeightNames

# A wrapper's `model_type`, and its decoder's if `text_config` names none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "mistral",
}
# What stands for `model.` in the decoder's paths, and what precedes the head's. Checkpoints and adapters have
# whichever their version of transformers used.
_PREFIXES = (
    ("model.language_model.", ""),
    ("language_model.model.", "language_model."),
    ("model.text_model.", ""),
)
_TOWER = re.compile(
    r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|connector"
    r"|embed_vision|embed_audio|vision_embedder)\."
)


def is_in_tower(path: str) -> bool:
    """Whether a tensor or module belongs to a tower, or to the layers that join one to the decoder."""
    return bool(_TOWER.search(path + "."))


def decoder_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """config.json as the decoder alone would have it. One that isn't a wrapper's is returned as it is."""
    wrapper = raw.get("model_type")
    if not isinstance(wrapper, str) or wrapper not in WRAPPERS:
        return raw
    text = raw.get("text_config") or {}
    if not isinstance(text, dict):
        raise RefusalError(f"config.json has {brief(text)} for `text_config`; make it an object")
    outer = ("eos_token_id", "pad_token_id", "tie_word_embeddings")
    return (
        {"model_type": WRAPPERS[wrapper]}
        | text
        | {name: raw[name] for name in outer if raw.get(name) is not None}
    )


def wrapped(family: Family) -> Family:
    """The family with its names under each prefix too."""

    def with_prefixes(maps: tuple[WeightNames, ...]) -> tuple[WeightNames, ...]:
        return (*maps, *(_prefixed(names, *prefix) for prefix in _PREFIXES for names in maps))

    return replace(
        family,
        weight_names=with_prefixes(family.weight_names),
        adapter_names=with_prefixes(family.adapter_names),
    )


def _prefixed(names: WeightNames, decoder: str, head: str) -> WeightNames:
    def moved(path: str) -> str:
        return decoder + path.removeprefix("model.")

    return replace(
        names,
        embedding=moved(names.embedding),
        layers=moved(names.layers),
        final_norm=moved(names.final_norm),
        head=head + names.head,
    )
