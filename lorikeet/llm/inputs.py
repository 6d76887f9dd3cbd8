"""What `LLM`'s methods take, in vLLM's forms, and its translation to the fields of the HTTP routes."""

# Unlike Path's methods, os.path's don't raise on an unknown user or an overlong name.
# ruff: noqa: PTH111

import copy
import difflib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

from huggingface_hub import get_token

from lorikeet_router.adapters.ids import BASE_MODEL, AdapterName
from lorikeet_router.api.fields.adapter import AdapterSelection
from lorikeet_router.api.fields.unsupported import FOREIGN
from lorikeet_router.api.openai.completions import CompletionsBody
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import RequestError
from lorikeet_router.storage.checkpoints import is_folder

DEFAULT_MAX_TOKENS = 16  # as in vLLM
_NOT_ABOUT_SAMPLING = {"prompt", "model", "echo", "stream", "stream_options", *AdapterSelection.model_fields}
_FIELDS = {name: row for name, row in CompletionsBody.model_fields.items() if name not in _NOT_ABOUT_SAMPLING}
# vLLM's switches that only save it work. The results hold the same with either value.
_HINTS = {"detokenize": True, "flat_logprobs": False, "skip_clone": False}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class StructuredOutputsParams(TypedDict, total=False):
    json: str | dict[str, Any]
    json_object: bool
    regex: str
    choice: list[str]
    grammar: str  # in EBNF or Lark


class PoolingParams(TypedDict, total=False):
    dimensions: int
    use_activation: bool  # whether an embedding is normalised, or a classifier's logits become probabilities
    pooling: Literal["last", "mean"]
    truncate: int


class Tokenization(TypedDict, total=False):
    """The `tokenization_kwargs` of a call."""

    truncate_prompt_tokens: int
    add_special_tokens: bool


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt


@dataclass
class LoRARequest:
    """An adapter, as vLLM names it. Only `lora_path` selects it, so a reused id never gives stale weights."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False


Adapter = str | os.PathLike[str] | LoRARequest | None


class SamplingParams:
    """How to generate. The keywords are the sampling fields of /v1/completions, which are vLLM's."""

    def __init__(self, n: int = 1, **fields: Any) -> None:
        # A model's generation config fills in missing fields, but in vLLM only for a call without parameters.
        neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        vars(self).update({"n": n, "max_tokens": DEFAULT_MAX_TOKENS} | neutral | fields)
        try:
            CompletionsBody.parse(sampling_fields(self) | {"prompt": "?"})
        except RequestError as error:
            raise ValueError(str(error)) from None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __getattr__(self, name: str) -> Any:
        if name in _FIELDS:  # the default is kept, so that `params.stop.append(...)` takes effect
            return vars(self).setdefault(name, _FIELDS[name].get_default(call_default_factory=True))
        if name in _HINTS:
            return _HINTS[name]
        raise AttributeError(f"SamplingParams has no field {name!r}")

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def sampling_fields(params: SamplingParams | None) -> dict[str, Any]:
    """Return the parameters as the fields of a request's body."""
    if params is None:
        return {"max_tokens": DEFAULT_MAX_TOKENS}
    fields = {name: value for name, value in vars(params).items() if name not in _HINTS and value is not None}
    fields.pop("spaces_between_special_tokens", None)  # fast tokenizers add none, in vLLM too
    for name in fields:
        if name in _NOT_ABOUT_SAMPLING or not (name in _FIELDS or name in FOREIGN):
            near = difflib.get_close_matches(name, _FIELDS, n=1)
            advice = f"did you mean {near[0]}?" if near else "leave it out"
            raise TypeError(f"SamplingParams has no field {name!r}; {advice}")
    return dict(as_json(fields))


def tokenization_fields(given: Tokenization | None) -> dict[str, Any]:
    if unknown := (given or {}).keys() - Tokenization.__annotations__.keys():
        known = " and ".join(Tokenization.__annotations__)
        raise ValueError(f"`tokenization_kwargs` takes {known}, and no {min(unknown)!r}")
    return dict(as_json(given or {}))


def as_json(value: object) -> Any:
    """Return a value as it would arrive over HTTP: tuples and arrays become lists, and keys become text."""

    def as_list(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"a {type(array).__name__} can't be part of a request; use plain Python values")
        return array.tolist()

    return json.loads(json.dumps(value, default=as_list))


def prompt_list(prompts: Any) -> list[Any]:
    """Return the prompts of a call, which may have been given one alone."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def prompt_fields(prompt: Any) -> dict[str, Any]:
    """Return one prompt as the fields of a request's body."""
    fields = as_json(dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt})
    if unknown := fields.keys() - {*TextPrompt.__annotations__, *TokensPrompt.__annotations__}:
        raise ValueError(f"a prompt has `prompt` or `prompt_token_ids`, and no {min(unknown)!r}")
    # In a list of its own, a list of texts is refused and not taken for several prompts.
    fields["prompt"] = [fields.pop("prompt_token_ids", fields.get("prompt"))]
    return dict(fields)


def one_for_each(name: str, given: Any, count: int) -> list[Any]:
    """Return an argument's value for each prompt. It may have been given once for all."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given] * count
    if len(values := list(given)) != count:
        raise ValueError(
            f"there are {count} prompts and {len(values)} of `{name}`; give one, or one for each"
        )
    return values


def adapter_name(given: str | os.PathLike[str], config: RuntimeConfig) -> AdapterName:
    """Read a string as a name from the flags, an id under a local root, a folder, or else a remote id."""
    if not (text := os.fspath(given)):
        raise ValueError("an adapter's name is empty; give None for the base model")
    if text == config.model.model_id:
        return AdapterName(BASE_MODEL)
    if isinstance(given, str) and not text.startswith(("/", "./", "../", "~")):
        roots = (root for root in config.sources.adapter_root if isinstance(root, Path))
        is_named = any(named.name == text for named in config.named_adapters)
        if is_named or any(is_folder(root / text) for root in roots) or not is_folder(text):
            return AdapterName(text, token=get_token())
    if not is_folder(folder := os.path.realpath(os.path.expanduser(text))):
        raise ValueError(f"there is no folder {text} for an adapter; check the path")
    return AdapterName(folder, "local")
