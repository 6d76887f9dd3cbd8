"""Takes a schema apart into alternatives of one type each, and writes those for strings as Lark terminals."""

from typing import Any

from llguidance import regex_to_lark

from lorikeet_router.structured.grammars.schemas import REGEX_TOKEN
from lorikeet_router.structured.schema_types import Schema, target_of, type_of, values_of
from lorikeet_router.structured.tools.notation import to_json

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# An alternative's `allOf` holds only patterns.
_KEYWORDS = {
    "string": ("allOf", "format", "minLength", "maxLength"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties"),
        *("patternProperties", "minProperties", "maxProperties"),
    ),
}
_COPIED = {key for keys in _KEYWORDS.values() for key in keys} - {"allOf"}
# The keywords of one group mean something else if they come from two schemas.
_GROUPS = (
    {"properties", "patternProperties", "additionalProperties"},
    {"items", "prefixItems", "additionalItems"},
)
_MOST_DEPTH = 16

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,40}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]{1,4}"
_HEXES = ["", *(f"{_HEX}(:{_HEX}){{{count}}}" for count in range(8))]  # by their number
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_SIGN = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_CLOCK_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# The usual spellings of the formats for which `enforceable` adds no pattern.
_FORMATS = {
    "hostname": _HOST,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [_HEXES[8], *(f"{_HEXES[count]}::({'|'.join(_HEXES[: 8 - count])})" for count in range(8))]
    ),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:[0-9]+)?)?|{_URI_SIGN}+)(/{_URI_SIGN}*)*"
    rf"(\?({_URI_SIGN}|[/?])*)?(#({_URI_SIGN}|[/?])*)?",
    "duration": f"P([0-9]+W|{_CLOCK_SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
    f"({_CLOCK_SPAN})?)",
}


class NoRuleError(ValueError):
    """A schema's keywords can be enforced only on JSON."""

    def __init__(self, part: Schema) -> None:
        super().__init__(f"this model writes no JSON, and its notation can't be held to {', '.join(part)}")


def alternatives(part: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Return schemas without `$ref`, `anyOf` and `oneOf`, one of which each value of `part` matches.

    llguidance has compiled the schema, so the options of a `oneOf` don't overlap.
    """
    if not isinstance(part, dict):
        return [{}] if part else []
    if depth > _MOST_DEPTH:
        raise NoRuleError(part)
    own = {key: value for key, value in part.items() if key in _COPIED}
    if "type" in part:
        types = [part["type"]] if isinstance(part["type"], str) else part["type"]
        own["type"] = types + ["integer"] * ("number" in types)
    if "pattern" in part:
        own["allOf"] = [{"pattern": part["pattern"]}]
    if (values := values_of(part)) is not None:
        own["enum"] = values
    groups = [[one] for one in part.get("allOf", ())] + [
        part[key] for key in ("anyOf", "oneOf") if key in part
    ]
    found = [own]
    for group in groups + [[target_of(part.get("$ref"), root)]] * ("$ref" in part):
        options = [option for one in group for option in alternatives(one, root, depth + 1)]
        found = [_both(one, option) for one in found for option in options]
    return found


def _both(one: Schema, other: Schema) -> Schema:
    for group in _GROUPS:
        ours, theirs = one.keys() & group, other.keys() & group
        if ours and theirs and ours | theirs != {"properties"}:
            raise NoRuleError(one | other)
    both = one | other
    for key in one.keys() & other.keys():
        if key in ("type", "enum"):
            both[key] = [each for each in one[key] if to_json(each) in map(to_json, other[key])]
        elif key in ("required", "allOf"):
            both[key] = one[key] + other[key]
        elif key == "properties":
            shared = one[key].keys() & other[key].keys()
            both[key] = one[key] | other[key]
            both[key] |= {name: {"allOf": [one[key][name], other[key][name]]} for name in shared}
        elif one[key] != other[key]:
            raise NoRuleError({f"two values of {key}": None})
    return both


def only_type(option: Schema, name: str) -> Schema | None:
    """Return the schema of an alternative's values of one type, or None if it allows none."""
    if name not in option.get("type", [name]):
        return None
    typed = {"type": name} | {key: option[key] for key in _KEYWORDS[name] if key in option}
    if "enum" in option:
        typed["enum"] = [one for one in option["enum"] if type_of(one) == name.replace("integer", "number")]
    return None if typed.get("enum") == [] else typed


def string_terminal(string: Schema) -> str:
    """Return a terminal for the unescaped text of a schema's strings."""
    terms = [f"/(?s:.{{{string.get('minLength', 0)},{string.get('maxLength', '')}}})/"]
    if "enum" in string:
        terms.append(f"({' | '.join(map(to_json, string['enum']))})")
    patterns = [_whole(one["pattern"]) for one in string.get("allOf", ())]
    if string.get("format") in _FORMATS:
        patterns.append(_FORMATS[string["format"]])
    elif "format" in string and not patterns:
        raise NoRuleError({f"the format {string['format']}": None})
    return " & ".join(terms + [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns])


def _whole(pattern: str) -> str:
    """Turn a pattern that may match anywhere in a string into one that has to match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    written = []
    for tokens in branches:
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        if {"^", "$"} & set(inner := tokens[starts : len(tokens) - ends]):
            raise NoRuleError({f"the anchors inside {pattern}": None})
        written.append(f"{'(?s:.*)' * (not starts)}(?:{''.join(inner)}){'(?s:.*)' * (not ends)}")
    return "|".join(written)
