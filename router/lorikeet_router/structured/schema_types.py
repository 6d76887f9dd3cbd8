"""Reads from a JSON schema which types and values it allows. Grammars and the tool-call parser share this."""

import json
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples"}
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_IMPLIED_TYPES = {"object": {"properties"}, "array": {"items", "prefixItems"}, "string": {"pattern"}}
_MOST_DEPTH = 32


def target_of(reference: object, root: Schema) -> Any:
    """Return what a JSON pointer such as `#/$defs/Colour` points to, or None."""
    start, *steps = unquote(str(reference)).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        named = {str(at): one for at, one in enumerate(found)} if isinstance(found, list) else found
        found = named.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(named, dict) else None
    return found


def values_of(part: Schema) -> list[Any] | None:
    """Return the only values that a schema can allow, if it lists them."""
    if "const" in part:
        return [part["const"]]
    if isinstance(part.get("enum"), list):
        return list({json.dumps(value): value for value in part["enum"]}.values())
    return [True, False] if part.get("type") == "boolean" else None


def add_type(part: Schema) -> None:
    """Add the type that the keywords imply. Without one, `properties` would allow any number too."""
    if not part.keys() & {"type", "const", "enum"}:
        for kind, keywords in _IMPLIED_TYPES.items():
            if part.keys() & keywords:
                part.setdefault("type", kind)


def type_of(value: object) -> str:
    """Return a value's JSON type. An integer is a number here."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return names.get(type(value), "number")


def property_types(root: Schema, name: str | None) -> frozenset[str]:
    """Return every type that a property of a caller's schema may have. None is any that it doesn't list.

    This runs in the router too, so it takes any JSON, and reads no part of it twice.
    """
    known: dict[tuple[int, bool], frozenset[str]] = {}
    every = frozenset(TYPES) - {"integer"}

    def own_types(part: Schema) -> frozenset[str]:
        typed = {key: part[key] for key in part.keys() - ANNOTATIONS}
        add_type(typed)
        given = typed.get("type", TYPES)
        names = {str(one).replace("integer", "number") for one in given} if isinstance(given, list) else every
        types = every & ({given.replace("integer", "number")} if isinstance(given, str) else names)
        values = values_of(part)
        return types if values is None else types & set(map(type_of, values))

    def types_in(part: object, is_holder: bool, depth: int) -> frozenset[str]:
        if not isinstance(part, dict) or depth > _MOST_DEPTH:
            return every
        if (key := (id(part), is_holder)) not in known:
            listed = part.get("properties")
            if not is_holder:
                types = own_types(part)
            elif isinstance(listed, dict) and name in listed:
                types = types_in(listed[name], False, depth + 1)
            else:
                types = types_in(part.get("additionalProperties"), False, depth + 1)
            types &= types_in(target_of(part.get("$ref"), root), is_holder, depth + 1)
            for keyword in ("allOf", "anyOf", "oneOf"):
                if (options := part.get(keyword)) and isinstance(options, list):
                    found = [types_in(one, is_holder, depth + 1) for one in options]
                    types &= every.intersection(*found) if keyword == "allOf" else frozenset().union(*found)
            known[key] = types | {"null"} if part.get("nullable") is True else types
        return known[key]

    return types_in(root, True, 0)
