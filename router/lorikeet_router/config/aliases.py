"""Parses the lists of adapters in the preloading flags of LoRAX, TGI and vLLM."""

import json
from typing import NamedTuple

from lorikeet_router.config.flag import Kind

_SGLANG_KEYS = {"lora_name": "name", "lora_path": "path"}


class Alias(NamedTuple):
    """One adapter in a preloading flag."""

    name: str | None  # None if requests name it by its id
    path: str  # a folder or an id
    pinned: bool = False
    base_model_name: str | None = None  # ignored here; vLLM only shows it in /v1/models
    frozen: bool = False


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _pair(text: str) -> Alias:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not of the form name=path")
    return Alias(name, path)


def _module(text: str) -> tuple[Alias, ...]:
    if not text.lstrip().startswith("{"):
        return (_pair(text),) if text else ()
    try:
        fields = {_SGLANG_KEYS.get(key, key): value for key, value in json.loads(text).items()}
    except ValueError:
        fields = {}
    match {"pinned": False, "frozen": False, "base_model_name": None, "is_3d_lora_weight": False} | fields:
        case {
            "name": str(name),
            "path": str(path),
            "pinned": bool(pinned),
            "frozen": bool(frozen),
            "base_model_name": str() | None as base,
            "is_3d_lora_weight": bool(),  # vLLM must be told the experts' layout, which the shard detects
            **others,
        } if name and path:
            if others:
                raise ValueError(f"{min(others)!r} is unknown; the keys are name, path, pinned and frozen")
            return (Alias(name, path, pinned, base, frozen),)
    raise ValueError(f'{text!r} is not JSON of the form {{"name": "sql", "path": "/adapters/sql"}}')


IDS = Kind("ID,...", lambda text: tuple(Alias(None, item) for item in _items(text)), repeats=True, nargs="+")
IDS_OR_PAIRS = Kind(
    "[NAME=]ID,...",
    lambda text: tuple(_pair(item) if "=" in item else Alias(None, item) for item in _items(text)),
    repeats=True,
)
MODULES = Kind("NAME=ID|JSON", _module, repeats=True, nargs="+")
