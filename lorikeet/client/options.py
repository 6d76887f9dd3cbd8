"""The options of the client's methods, and their translation into request fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypedDict


@dataclass(frozen=True)
class Blend:
    """Several adapters made into one for a request, as in `Blend({"pirate": 0.8, "json": 0.6})`."""

    weights: Mapping[str, float]
    strategy: Literal["cat", "linear", "ties", "dare_linear", "dare_ties"] = "cat"
    density: float | None = None
    sign_method: Literal["total", "frequency"] | None = None


class _HasSchema(Protocol):
    """A pydantic model's class, without importing pydantic."""

    def model_json_schema(self) -> dict[str, Any]: ...


class SourceOptions(TypedDict, total=False):
    model: str | None  # the base, on a server that has several
    adapter_source: Literal["local", "hub", "s3"] | None
    hub_token: str | None


class AdapterOptions(SourceOptions, total=False):
    adapter: str | Blend | None


class _AnswerOptions(AdapterOptions, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    stop: str | list[str] | None
    stop_token_ids: list[int] | None
    min_tokens: int | None
    bad_words: list[str] | None
    allowed_token_ids: list[int] | None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None
    ignore_eos: bool
    schema: dict[str, Any] | _HasSchema | None
    regex: str | None
    choices: list[str] | None


class ChatOptions(_AnswerOptions, total=False):
    chat_template_kwargs: dict[str, Any] | None


class StreamOptions(_AnswerOptions, total=False):
    do_sample: bool
    typical_p: float | None
    watermark: bool
    truncate: int | None
    apply_chat_template: bool
    top_n_tokens: int | None


class GenerateOptions(StreamOptions, total=False):
    best_of: int | None
    prompt_logprobs: bool


class TokenizeOptions(AdapterOptions, total=False):
    truncate: int | None
    apply_chat_template: bool
    add_special_tokens: bool | None


class EmbedOptions(AdapterOptions, total=False):
    truncate: int | None
    pooling: Literal["last", "mean"]
    normalize: bool
    dimensions: int | None


class ClassifyOptions(AdapterOptions, total=False):
    truncate: int | None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None
    top_k: int | None


NATIVE_NAMES = {
    "adapter": "adapter_id",
    "hub_token": "api_token",
    "max_tokens": "max_new_tokens",
    "prompt_logprobs": "decoder_input_details",
}
OPENAI_NAMES = {"adapter": "model", "hub_token": "api_token"}
_FORMATS = {"schema": "json", "regex": "regex", "choices": "choice"}


def spelt(options: Mapping[str, Any], known: type, names: Mapping[str, str]) -> dict[str, Any]:
    """Turn options into request fields. `known` is the TypedDict of the method's options."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known.__annotations__:  # the server would ignore most of them
            raise TypeError(f"there is no option {name!r} here; there are {', '.join(known.__annotations__)}")
        if value is None or name == "model":  # each kind of body has its own place for the base
            continue
        if name == "adapter" and not isinstance(value, str | Blend):
            raise TypeError(f"`adapter` must be a string or a `Blend`, and is a {type(value).__name__}")
        if isinstance(value, Blend) and name == "adapter":
            fields["merged_adapters"] = {
                "ids": list(value.weights),
                "weights": list(value.weights.values()),
                "merge_strategy": value.strategy,
                "density": value.density,
                "majority_sign_method": value.sign_method,
            }
        elif name in _FORMATS:
            demand = value.model_json_schema() if hasattr(value, "model_json_schema") else value
            fields.setdefault("structured_outputs", {})[_FORMATS[name]] = demand
        else:
            fields[names.get(name, name)] = value
    return fields
