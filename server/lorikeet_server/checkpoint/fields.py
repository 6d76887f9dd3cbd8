"""Typed fields of a JSON file.

Not pydantic, because the shard must run where only PyTorch's usual companions are installed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError


@dataclass(frozen=True)
class Kind:
    description: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        return Kind(f"{self.description} or {other.description}", lambda v: self.holds(v) or other.holds(v))


def whole(lowest: int) -> Kind:
    return Kind(f"a whole number from {lowest} up", lambda v: type(v) is int and lowest <= v < 2**31)


def list_of(kind: Kind) -> Kind:
    return Kind(
        f"a list whose items are each {kind.description}",
        lambda v: isinstance(v, list) and all(map(kind.holds, v)),
    )


def one_of(*names: str) -> Kind:
    return Kind(f"one of {', '.join(names)}", lambda v: isinstance(v, str) and v in names)


def map_to(kind: Kind) -> Kind:
    description = f"an object whose values are each {kind.description}"
    return Kind(description, lambda v: isinstance(v, dict) and all(map(kind.holds, v.values())))


NULL = Kind("null", lambda v: v is None)
FLAG = Kind("true or false", lambda v: isinstance(v, bool))
TEXT = Kind("a string", lambda v: isinstance(v, str))
COUNT = whole(1)
NUMBER = Kind("a finite number", lambda v: type(v) in (int, float) and abs(v) < 1e300 and not math.isnan(v))
POSITIVE = Kind("a number above 0", lambda v: NUMBER.holds(v) and v > 0)
POSITIVES = list_of(POSITIVE)
FRACTION = Kind("a number above 0 and at most 1", lambda v: POSITIVE.holds(v) and v <= 1)

# For each field, its kind and the value that it has if it is left out.
Schema = Mapping[str, tuple[Kind, object]]


def parse_fields(schema: Schema, values: Mapping[str, object], filename: str) -> dict[str, Any]:
    fields = {name: _plain(values.get(name, default)) for name, (_, default) in schema.items()}
    for name, (kind, _) in schema.items():
        if not kind.holds(fields[name]):
            raise RefusalError(
                f"{filename} has {brief(fields[name])} for `{name}`; make it {kind.description}"
            )
    return fields


def _plain(value: object, depth: int = 0) -> object:
    """Some writers spell 16 as 16.0."""
    if isinstance(value, dict) and depth == 0:
        return {key: _plain(item, 1) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**31 else value
