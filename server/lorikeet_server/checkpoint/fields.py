"""Parses JSON objects into frozen dataclasses, by the dataclasses' type hints.

This is not pydantic because the shard must run where only PyTorch's usual companions are installed.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Parsed = TypeVar("Parsed", bound="DataclassInstance")


@dataclass(frozen=True)
class Limit:
    """A condition on a field's value, for use in `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


Index = Annotated[int, Limit("from 0 up", lambda value: value >= 0)]
Count = Annotated[int, Limit("from 1 up", lambda value: value >= 1)]
Length = Annotated[int, Limit("from 2 up", lambda value: value >= 2)]
Positive = Annotated[float, Limit("above 0", lambda value: value > 0)]
Fraction = Annotated[float, Limit("above 0 and at most 1", lambda value: 0 < value <= 1)]

_SCALARS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    NoneType: "null",
}
_type_hints = cache(get_type_hints)


def parse_fields(
    kind: type[Parsed], values: Mapping[str, object], source: str, spellings: Mapping[str, str] | None = None
) -> Parsed:
    """Build a `kind` from the `values` that it has fields for, or refuse by the name of the bad field.

    `source` is the file's name, and `spellings` are its names for fields. Both are only for the message.
    """
    hints, parsed = _type_hints(kind, include_extras=True), {}
    for field in fields(kind):
        if field.name not in values and (field.default, field.default_factory) != (MISSING, MISSING):
            continue
        value, hint = values.get(field.name), hints[field.name]
        try:
            parsed[field.name] = _convert(hint, value)
        except ValueError:
            name = (spellings or {}).get(field.name, field.name)
            raise RefusalError(
                f"{source} has {brief(value)} for `{name}`; make it {_describe(hint)}"
            ) from None
    return kind(**parsed)


def _convert(hint: Any, value: Any) -> object:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated and arguments[1].holds(converted := _convert(arguments[0], value)):
        return converted
    if origin in (Union, UnionType):
        for choice in arguments:
            try:
                return _convert(choice, value)
            except ValueError:
                pass
    if origin in (tuple, frozenset) and isinstance(value, list):
        return origin(_convert(arguments[0], item) for item in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    # Some writers spell 16 as 16.0, and true as 1. NaN fails each of these comparisons.
    is_number = type(value) in (int, float)
    if (
        (hint is int and is_number and abs(value) < 2**31 and value % 1 == 0)
        or (hint is float and is_number and abs(value) < 1e300)
        or (hint is bool and value in (0, 1))
    ):
        return hint(value)
    if (origin is Literal and value in arguments) or (hint in (str, NoneType) and isinstance(value, hint)):
        return value
    raise ValueError


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return f"{_describe(arguments[0])} {arguments[1].description}"
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin in (tuple, frozenset):
        return f"a list whose items are each {_describe(arguments[0])}"
    if origin is Mapping:
        return f"an object whose values are each {_describe(arguments[1])}"
    return f"one of {', '.join(map(str, arguments))}" if origin is Literal else _SCALARS[hint]
