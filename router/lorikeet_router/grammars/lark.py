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
    _close_objects(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _close_objects(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, which a weak model would invent without end."""
    parts = list(_parts(schema))
    # Where several schemas speak of one object, each would shut out the properties of the others.
    for part in parts:
        if "oneOf" in part or part.get("allOf") not in (None, []):
            return
        if part.keys() & {"$ref", "anyOf"} and part.keys() & {*_OBJECT_KEYWORDS, "items", "prefixItems"}:
            return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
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
            pending += [part.get(key) for key in ("items", "prefixItems", "anyOf", "additionalProperties")]
            for key in ("properties", "patternProperties", "$defs", "definitions"):
                if isinstance(named := part.get(key), dict):
                    pending += named.values()
