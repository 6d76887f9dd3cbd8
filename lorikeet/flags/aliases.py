"""Adapters as the preloading flags of LoRAX, TGI and vLLM spell them."""

import json
from typing import NamedTuple

from lorikeet.flags.values import Kind


class Alias(NamedTuple):
    name: str | None  # None: it goes by its id
    path: str  # a folder or an id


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
        match json.loads(text):
            case {"name": str(name), "path": str(path)} if name and path:
                return (Alias(name, path),)
    except ValueError:
        pass
    raise ValueError(f'{text!r} is not JSON of the form {{"name": "sql", "path": "/adapters/sql"}}')


IDS = Kind("ID,...", lambda text: tuple(Alias(None, item) for item in _items(text)), repeats=True, nargs="+")
IDS_OR_PAIRS = Kind(
    "[NAME=]ID,...",
    lambda text: tuple(_pair(item) if "=" in item else Alias(None, item) for item in _items(text)),
    repeats=True,
)
MODULES = Kind("NAME=ID|JSON", _module, repeats=True, nargs="+")
