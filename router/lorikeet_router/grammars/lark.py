"""Every kind of grammar, written in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from lorikeet_router.request import Grammar

# One line, with at most a space after a comma or a colon: given free whitespace, a weak model never ends.
# This replaces a schema's own options, with which it could have keywords ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance insists on the tokenizer's own split of fixed text, and needs to call the tokenizer.
_HEADER = '%llguidance {"no_forcing": true}\n'
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_SAYS_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_HOLD_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_IMPLIED_TYPES = {"object": {"properties"}, "array": {"items", "prefixItems"}, "string": {"pattern"}}

# llguidance's own formats allow the year 0, 29 February of any year and a 61st second, which parsers refuse.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}


def to_lark(grammar: Grammar, drops_space: bool) -> str:
    """With `drops_space`, the answer's text lacks the space that its first token may start with.

    A grammar of the kind "lark" has to allow for that space by itself.
    """
    if grammar.kind == "json_schema":
        space = '" "? ' if drops_space else ""
        return f"{_HEADER}start: {space}value\nvalue: {json_rule(json.loads(grammar.text))}"
    if grammar.kind == "regex":
        text = '" " WANTED | WANTED & ~/ (?s:.*)/' if drops_space else "WANTED"
        # As in JSON Schema and JavaScript, \d and \w are ASCII.
        return f"{_HEADER}start: TEXT\nTEXT: {text}\nWANTED: /{regex_to_lark(grammar.text, 'dw')}/"
    return _HEADER + grammar.text


def json_rule(schema: dict[str, Any]) -> str:
    """The body of a rule for the values that match a schema, which is changed in place."""
    schema.pop("$schema", None)  # under an old draft's name, newer keywords would be ignored
    parts = list(_parts(schema))
    _add_type(schema)
    for part in parts:
        if part.get("uniqueItems") is False:  # llguidance would refuse it, although it asks for nothing
            del part["uniqueItems"]
        if pattern := _FORMATS.get(str(part.get("format"))):
            part.setdefault("pattern", f"^({pattern})$")
    if not any(map(_combines, parts)):
        for part in parts:
            _add_type(part)
            _close_object(part)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _combines(part: dict[str, Any]) -> bool:
    """Where several schemas speak of one value, narrowing each could shut out what the others ask for."""
    if "oneOf" in part or (isinstance(every := part.get("allOf"), list) and len(every) > 1):
        return True
    others = part.keys() & {"$ref", "anyOf", "allOf"}
    return len(others) + bool(part.keys() & {*_OBJECT_KEYWORDS, "items", "prefixItems"}) > 1


def _add_type(part: dict[str, Any]) -> None:
    """To JSON Schema, `properties` without a type allows any number too. Callers mean an object."""
    if not part.keys() & {"type", "const", "enum"}:
        for kind, keywords in _IMPLIED_TYPES.items():
            if part.keys() & keywords:
                part.setdefault("type", kind)


def _close_object(part: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, which a weak model would invent without end."""
    listed, required = part.get("properties"), part.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return
    if not part.keys() & _SAYS_MORE_KEYS and all(str(name) in listed for name in required):
        part["additionalProperties"] = False


def _parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[object] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part.get(key) for key in _HOLD_SCHEMAS]
            for key in ("properties", "patternProperties", "$defs", "definitions"):
                if isinstance(named := part.get(key), dict):
                    pending += named.values()
