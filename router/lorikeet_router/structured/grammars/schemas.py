"""Rewrites JSON schemas, as zod, pydantic and transformers write them, into what llguidance enforces."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from llguidance import LLMatcher

from lorikeet_router.structured.schema_types import ANNOTATIONS, TYPES, Schema, add_type, target_of, values_of

# One line, with at most a space after a comma or a colon: given free whitespace, a weak model never ends.
# This replaces a schema's own options, with which it could have keywords ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_SAYS_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# A tool that isn't strict and can't be compiled is cut to an outline of each of these depths in turn.
OUTLINE_DEPTHS = (3, 0)
_ROOT = "whole-schema"  # a name in `$defs`
_MOST_ARRAYS = 1024  # listed for one `uniqueItems`; llguidance follows up to 2000 alternatives at once

# llguidance's own formats allow the year 0, 29 February of any year and a 61st second, which parsers refuse.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}

REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
# llguidance can't negate a pattern. These are the opposites of the negative look-aheads in zod's e-mail
# addresses (two) and pydantic's decimals.
_OPPOSITES = {r"\.": r"^([^.].*)?$", r".*\.\.": r"^\.?([^.]+\.)*[^.]*$", r"^[-+.]*$": r"[^-+.]"}


def enforceable(text: str, strict: bool) -> Schema:
    """Return a schema as llguidance has to be given it.

    Keywords that llguidance can't enforce stay if `strict`, so that compiling the schema refuses them.
    """
    for most_arrays in (_MOST_ARRAYS, 0):  # many such lists make a schema too large
        schema: Schema = json.loads(text)
        _rewrite(schema, most_arrays)
        if strict or is_enforceable(schema):
            break
        for part in _parts(schema):
            _relax(part, schema)
        if is_enforceable(schema):
            return schema
    # If it still fails, the schema contradicts itself across several of its parts.
    for depth in () if strict else OUTLINE_DEPTHS:
        if is_enforceable(schema):
            break
        schema = json.loads(outline(text, depth))
        _rewrite(schema, 0)
    return schema


def outline(text: str, depth: int) -> str:
    """Cut a tool's schema down to its names, types and `required`, for `depth` levels of nesting."""
    root = json.loads(text)

    def cut(part: object, depth: int) -> Schema:
        part = _resolved(part, root)
        kept = {"type": part["type"]} if part.get("type") in TYPES else {}
        if part.get("nullable") is True:
            kept["nullable"] = True
        if depth and isinstance(listed := part.get("properties"), dict):
            kept["properties"] = {name: cut(one, depth - 1) for name, one in listed.items()}
            if isinstance(required := part.get("required"), list):
                kept["required"] = [name for name in required if isinstance(name, str)]
            if part.keys() & _SAYS_MORE_KEYS and part.get("additionalProperties") is not False:
                kept["additionalProperties"] = True
        if depth and isinstance(part.get("items"), dict) and "prefixItems" not in part:
            kept["items"] = cut(part["items"], depth - 1)
        return kept

    return json.dumps(cut(root, depth) | {"type": "object"})


def standing_alone(part: Schema, root: Schema) -> Schema:
    """Return a part of a rewritten schema together with whatever it refers to."""
    if not any("$ref" in one for one in _parts(part)):
        return part
    definitions = {key: root.get(key, {}) for key in ("$defs", "definitions")}
    whole = {key: value for key, value in root.items() if key not in (*definitions, "$id")}
    definitions["$defs"] = definitions["$defs"] | {_ROOT: whole}
    alone: Schema = json.loads(json.dumps(part | definitions))
    for one in _parts(alone):
        if one.get("$ref") == "#":
            one["$ref"] = f"#/$defs/{_ROOT}"
    return alone


def _rewrite(schema: Schema, most_arrays: int) -> None:
    schema.pop("$schema", None)  # under an old draft's name, newer keywords would be ignored
    add_type(schema)
    _copy_targets(schema)
    for part in _parts(schema):
        _rewrite_nullable(part)
    for part in _parts(schema):
        _rewrite_property_names(part, schema)
        _rewrite_unique_items(part, schema, most_arrays)
        _rewrite_discriminator(part, schema)
        _rewrite_format(part)
        if part.get("not") in ({}, True):  # zod's `undefined`
            part.clear()
            part["allOf"] = [False]
    parts = list(_parts(schema))
    if not any(map(_combines, parts)):
        for part in parts:
            add_type(part)
            _close_object(part)
    for part in parts:
        _rewrite_look_aheads(part)


def json_rule(schema: Schema) -> str:
    """Return the body of a Lark rule for the JSON that matches a schema."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def is_enforceable(schema: Schema) -> bool:
    """Whether llguidance knows all of a schema's keywords, and some value matches it."""
    return _compiles(json_rule(schema))


@cache
def _compiles(rule: str) -> bool:
    _, errors_and_warnings = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return not errors_and_warnings


def _parts(schema: Schema) -> Iterator[Schema]:
    """Yield the schema and all schemas inside it. The caller may change each before its children are read."""
    pending: list[object] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part.get(key) for key in _HOLD_SCHEMAS]
            for key in _NAME_SCHEMAS:
                if isinstance(named := part.get(key), dict):
                    pending += named.values()


def _copy_targets(root: Schema) -> None:
    """Give each `$ref` into the schema's body, as zod 3 writes them, a target that no rewrite moves."""
    targets = {}
    for part in _parts(root):
        reference = str(part.get("$ref"))
        target = target_of(reference, root)
        if isinstance(target, dict) and not re.fullmatch(r"#(/(\$defs|definitions)/[^/]*)?", reference):
            name = f"copy-{id(target)}"
            part["$ref"], targets[name] = f"#/$defs/{name}", target
    if targets and isinstance(root.setdefault("$defs", {}), dict):
        root["$defs"] |= json.loads(json.dumps(targets))


def _resolved(part: object, root: Schema) -> Schema:
    """Return the keywords that constrain a value, with those behind a `$ref`."""
    if not isinstance(part, dict):
        return {} if part is True else {"not": {}}
    target = target_of(part.get("$ref"), root)
    if isinstance(target, dict) and not (part.keys() & target.keys()) - ANNOTATIONS:
        part = {key: value for key, value in part.items() if key != "$ref"} | target
    return {key: value for key, value in part.items() if key not in ANNOTATIONS}


def _rewrite_nullable(part: Schema) -> None:
    """Allow null where transformers and OpenAPI 3.0 write `"nullable": true`."""
    if part.get("nullable") is True:
        if isinstance(part.get("type"), str):
            part["type"] = [part["type"]]
        for key, null in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"})):
            if isinstance(part.get(key), list) and null not in part[key]:
                part[key].append(null)


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    """Turn `propertyNames` into `properties` if it lists the names, or else into `patternProperties`."""
    if "propertyNames" not in part:
        return
    names = _resolved(part["propertyNames"], root)
    _rewrite_format(names)
    if names.get("type") == "string":
        del names["type"]
    if names.get("pattern") == f"^({_FORMATS.get(str(names.get('format')))})$":
        del names["format"]
    if names:
        listed, value = part.get("properties", {}), part.get("additionalProperties", True)
        if "patternProperties" in part or not isinstance(listed, dict):
            return
        if names.keys() <= {"enum", "const"} and (allowed := values_of(names)) is not None:
            # Copies, since each is rewritten in its turn.
            part["properties"] = {
                name: listed.get(name, json.loads(json.dumps(value)))
                for name in allowed
                if isinstance(name, str)
            }
        elif not listed and names.keys() == {"pattern"}:
            part["patternProperties"] = {str(names["pattern"]): value}
        elif not listed and names.keys() <= {"minLength", "maxLength"}:
            length = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            part["patternProperties"] = {f"^.{{{length}}}$": value}
        else:
            return
        part["additionalProperties"] = False
    del part["propertyNames"]


def _rewrite_unique_items(part: Schema, root: Schema, most_arrays: int) -> None:
    """List the arrays of distinct items of an enum: in any order if they are few, or else in the enum's."""
    least, most = part.get("minItems", 0), part.get("maxItems", _MOST_ARRAYS)
    if not part.get("uniqueItems") or most in (0, 1):
        part.pop("uniqueItems", None)
        return
    items = _resolved(part.get("items"), root)
    values = values_of(items)
    if values is None or part.keys() & {"prefixItems", "enum"} or not type(least) is type(most) is int:
        return
    part["maxItems"] = min(most, len(values))
    sizes = range(max(least, 0), part["maxItems"] + 1)
    for count, arrange in ((math.perm, itertools.permutations), (math.comb, itertools.combinations)):
        totals = itertools.accumulate(count(len(values), size) for size in sizes)
        if all(total <= most_arrays for total in totals):
            arrays: list[Any] = [list(array) for size in sizes for array in arrange(values, size)]
            kind = part.setdefault("type", "array")
            part["enum"] = arrays + [None] * (isinstance(kind, list) and "null" in kind)
            del part["uniqueItems"]
            if items.keys() <= {"type", "enum", "const"}:  # checking each listed array against them is costly
                del part["items"]
            return


def _rewrite_discriminator(part: Schema, root: Schema) -> None:
    """Turn `oneOf` into `anyOf` where a tag tells the options apart. pydantic needs even a default tag."""
    match part:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(given)} if "anyOf" not in part:
            options = [target_of(one.get("$ref"), root) or one for one in given if isinstance(one, dict)]
        case _:
            return
    tags = []
    for option in options:
        match option:
            case {"properties": dict(listed)} if isinstance(option.get("required", []), list):
                tags += values_of(_resolved(listed.get(tag), root)) or [None, None]
            case _:
                return
    if len(options) == len(given) and len(set(map(json.dumps, tags))) == len(tags):
        part["anyOf"] = part.pop("oneOf")
        for option in options:
            if tag not in option.setdefault("required", []):
                option["required"].append(tag)


def _rewrite_format(part: Schema) -> None:
    """Add our own pattern for a format, or drop an unknown format, which is only an annotation."""
    if pattern := _FORMATS.get(str(part.get("format"))):
        part.setdefault("pattern", f"^({pattern})$")
    elif "format" in part and not is_enforceable({"type": "string", "format": part["format"]}):
        del part["format"]


def _rewrite_look_aheads(part: Schema) -> None:
    """Turn each look-ahead at the start of a pattern into a further pattern that the string has to match."""
    pattern = part.get("pattern")
    if not (
        isinstance(pattern, str) and pattern.startswith("^(?") and isinstance(part.get("allOf", []), list)
    ):
        return
    rest = 1
    for start, end in _look_arounds(pattern):
        kind, body = pattern[start : start + 3], pattern[start + 3 : end - 1]
        further = f"^({body})" if kind == "(?=" else _OPPOSITES.get(body) if kind == "(?!" else None
        if start != rest or further is None or pattern[end : end + 1] in ("?", "*", "+", "{"):
            break
        part.setdefault("allOf", []).append({"pattern": _anchored(further)})
        rest = end
    part["pattern"] = "^" + pattern[rest:]


def _anchored(pattern: str) -> str:
    """Move a `$` out of a pattern's last group, because llguidance takes it only at the very end."""
    return pattern[:-2] + ")$" if pattern.endswith("$)") and not pattern.endswith(r"\$)") else pattern


def _look_arounds(pattern: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each outermost look-ahead or look-behind."""
    start = depth = 0
    for token in REGEX_TOKEN.finditer(pattern):
        if depth:
            depth += token[0].startswith("(") - (token[0] == ")")
            if not depth:
                yield start, token.end()
        elif token[0].startswith("(?"):
            start, depth = token.start(), 1


def _relax(part: Schema, root: Schema) -> None:
    """Drop or weaken each keyword that llguidance refuses, and keep the others."""
    if "oneOf" in part:
        part.setdefault("anyOf", part.pop("oneOf"))
    if isinstance(pattern := part.get("pattern"), str):
        for start, end in reversed(list(_look_arounds(pattern))):
            pattern = pattern[:start] + pattern[end:]
        part["pattern"] = "".join(one for one in REGEX_TOKEN.findall(pattern) if one not in (r"\b", r"\B"))
    for key, value in list(part.items()):
        if key == "$ref":
            works = isinstance(target_of(value, root), dict | bool)
        else:
            works = key in ANNOTATIONS or is_enforceable({key: _without_schemas(key, value)})
        if not works:
            del part[key]
            if key == "patternProperties":  # or else no name would be left
                part.pop("additionalProperties", None)
    if not part.keys() & {"$ref", *_HOLD_SCHEMAS, *_NAME_SCHEMAS} and not is_enforceable(part):
        for key in part.keys() - {"type"}:  # they contradict each other, as a minimum above the maximum does
            del part[key]


def _without_schemas(key: str, value: object) -> object:
    """Return a keyword's value with the schemas in it emptied, so that it can be judged on its own."""

    def emptied(one: object) -> object:
        return {} if isinstance(one, dict | bool) else one

    if key in _NAME_SCHEMAS and isinstance(value, dict):
        return {name: emptied(one) for name, one in value.items()}
    if key in _HOLD_SCHEMAS:
        return list(map(emptied, value)) if isinstance(value, list) else emptied(value)
    return value


def _combines(part: Schema) -> bool:
    """Whether several schemas apply to one value. Narrowing each could then exclude what another requires."""
    if "oneOf" in part or (isinstance(every := part.get("allOf"), list) and len(every) > 1):
        return True
    others = part.keys() & {"$ref", "anyOf", "allOf"}
    return len(others) + bool(part.keys() & {*_OBJECT_KEYWORDS, "items", "prefixItems"}) > 1


def _close_object(part: Schema) -> None:
    """Forbid properties that an object doesn't list, which a weak model would invent without end."""
    listed, required = part.get("properties"), part.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return
    if not part.keys() & _SAYS_MORE_KEYS and all(str(name) in listed for name in required):
        part["additionalProperties"] = False
