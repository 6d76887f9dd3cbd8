"""Turns a tool's schema into Lark rules for its arguments, in the notations that aren't JSON.

Strings, arrays and objects get rules of their own, and llguidance's JSON does the rest. A nested value whose
keywords have no rule here is held to JSON, which the readers of all notations take too.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lorikeet_router.pipeline.request import Notation
from lorikeet_router.structured.grammars.alternatives import (
    NoRuleError,
    alternatives,
    only_type,
    string_terminal,
)
from lorikeet_router.structured.grammars.schemas import (
    OUTLINE_DEPTHS,
    enforceable,
    is_enforceable,
    json_rule,
    outline,
    standing_alone,
)
from lorikeet_router.structured.schema_types import Schema, property_types
from lorikeet_router.structured.tools.notation import (
    GEMMA_QUOTE,
    PARAMETER,
    PARAMETER_END,
    PYTHON_WORDS,
    non_strings,
    to_json,
)

NOTHING = r"/[^\s\S]/"
# llguidance sees at once that the opposite of this is empty. With `.*` it would search all of a `maxLength`.
_ANY_BYTES = f"(~{NOTHING})"
_COMMA = "/, ?/"
_BARE_KEY = r"""[^\s:=,"'<(){}\[\]][^\n:=,(){}\[\]]*"""
_QUOTED_KEY = r"""[^\n"'\\]*"""
_SINGLE_QUOTED = r"""(?:[^'\\]|\\[\\'"nrt])"""  # one character


class ArgumentRules:
    """Collects the rules of several tools. `quote` is the id of Gemma's quote, if that token is special."""

    def __init__(self, notation: Notation, quote: int | None) -> None:
        self.lines: list[str] = []
        self._notation, self._quote = notation, quote
        self._names: dict[str, str] = {}  # by a rule's body
        self._values: dict[str, str | None] = {}  # by a part of the tool's schema, as JSON
        self._given: Schema = {}
        self._root: Schema = {}

    def add(self, text: str, strict: bool) -> str:
        """Add the rules of one tool, and return the body of the rule for its arguments."""
        self._given = json.loads(text)
        schema = enforceable(text, strict)
        if self._notation == "json" or not is_enforceable(schema):  # compiling the rule gives the reason
            return json_rule(schema)
        if strict:
            return self._arguments(schema)
        with suppress(NoRuleError):
            return self._arguments(schema)
        with suppress(NoRuleError):
            return self._arguments(enforceable(outline(text, OUTLINE_DEPTHS[0]), strict))
        return self._arguments({"type": "object"})

    def _arguments(self, schema: Schema) -> str:
        self._root, self._values = schema, {}
        options = (only_type(one, "object") for one in alternatives(schema, schema))
        bodies = [self._members(one, is_call=True) for one in options if one is not None]
        return " | ".join(filter(None, bodies)) or NOTHING

    def _named(self, body: str, is_terminal: bool = False) -> str:
        if body not in self._names:
            self._names[body] = f"{'PART' if is_terminal else 'part'}_{len(self.lines)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _json(self, part: Schema) -> Iterator[str]:
        """Yield the rule for a schema's values as JSON, if it has any."""
        if is_enforceable(part := standing_alone(part, self._root)):
            yield self._named(json_rule(part))

    def _value(self, part: Any) -> str | None:
        """Return the rule for a schema's values, or None if it has none."""
        if (key := json.dumps(part)) not in self._values:
            at = len(self.lines)
            self.lines.append("")
            self._values[key] = f"part_{at}"  # before its body, since a schema may refer to itself
            try:
                bodies = [body for one in alternatives(part, self._root) for body in self._bodies(one)]
            except NoRuleError:
                bodies = list(self._json(part))
            self.lines[at] = f"part_{at}: {' | '.join(bodies) or NOTHING}"
            if not bodies:
                self._values[key] = None
        return self._values[key]

    def _bodies(self, option: Schema) -> Iterator[str]:
        yield from self._scalars(option)
        for kind, rules in (("string", self._quoted), ("array", self._array), ("object", self._object)):
            if (typed := only_type(option, kind)) is not None:
                try:
                    yield from rules(typed)
                except NoRuleError:
                    yield from self._json(typed)

    def _scalars(self, option: Schema) -> Iterator[str]:
        if (number := only_type(option, "number") or only_type(option, "integer")) is not None:
            yield from self._json(number)
        for word, spelling in PYTHON_WORDS.items():
            value = json.loads(spelling)
            typed = only_type(option, "null" if value is None else "boolean")
            if typed is not None and value in typed.get("enum", [value]):
                yield f'"{spelling}"' if self._notation == "gemma" else f'"{spelling}" | "{word}"'

    def _quoted(self, string: Schema) -> Iterator[str]:
        if not is_enforceable(string):
            return
        text = self._named(string_terminal(string), True)
        if self._notation == "python":
            yield from self._json(string)
            if string.keys() <= {"type", "minLength", "maxLength"}:
                text = f"/{_SINGLE_QUOTED}{{{string.get('minLength', 0)},{string.get('maxLength', '')}}}/"
            else:  # escapes would hide what a pattern looks for, so such strings need double quotes
                text = rf"({text} & /[^'\\]*/)"
            yield self._named(f'"\'" {text} "\'"', True)
            return
        spelled = to_json(GEMMA_QUOTE)
        inside = self._named(_without(text, spelled), True)
        if self._quote is None:
            yield self._named(f"{spelled} {inside} {spelled}", True)
        else:
            yield f"<[{self._quote}]> {inside} <[{self._quote}]>"

    def _array(self, array: Schema) -> Iterator[str]:
        if array.keys() - {"type", "items", "minItems", "maxItems"}:
            raise NoRuleError(array)
        least, most = array.get("minItems", 0), array.get("maxItems")
        if not least:
            yield '"[" "]"'
        if (most is None or most >= max(least, 1)) and (item := self._value(array.get("items", {}))):
            more = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
            yield f'"[" {item} "]"' if most == 1 else f'"[" {item} ({_COMMA} {item}){{{more}}} "]"'

    def _object(self, mapping: Schema) -> Iterator[str]:
        if members := self._members(mapping):
            yield f'"{{" {members} "}}"'

    def _members(self, mapping: Schema, is_call: bool = False) -> str | None:
        """Return the rule for what is between an object's brackets, or None if nothing can be."""
        if mapping.keys() - {"type", "properties", "required", "additionalProperties"}:
            raise NoRuleError(mapping)
        others, required = mapping.get("additionalProperties", {}), mapping.get("required", [])
        listed = mapping.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        # Gemma's template sorts the keys.
        names = sorted(listed, key=str.lower) if self._notation == "gemma" else list(listed)
        comma = "" if self._notation == "xml" else _COMMA
        # Going backwards, `first` matches the remaining members, and `later` does so after another member.
        first = later = self._named('""')
        if other := self._member(None, others, names, is_call):
            later = self._named(f"({comma} {other})*")
            first = self._named(f"({other} {later})?")
        for name in reversed(names):
            if (member := self._member(name, listed[name], names, is_call)) is None:
                if name in required:
                    return None
            elif name in required:
                first, later = self._named(f"{member} {later}"), self._named(f"{comma} {member} {later}")
            else:
                first = self._named(f"{member} {later} | {first}")
                later = self._named(f"({comma} {member})? {later}")
        return first

    def _member(self, name: str | None, part: Any, listed: list[str], is_call: bool) -> str | None:
        """Return the rule for a key and its value. A `name` of None stands for any that isn't `listed`."""

        def key(pattern: str) -> str | None:
            if name is not None:
                return to_json(name) if re.fullmatch(pattern, name) else None
            return f"(/{pattern}/ & ~({' | '.join(map(to_json, listed))}))" if listed else f"/{pattern}/"

        if self._notation == "xml":
            if (spelled := key(r"[^\n>]+")) is None:
                raise NoRuleError({f"the name {name!r}": None})
            head, value = f'"{PARAMETER}" {spelled} ">\\n"', self._parameter(name, part)
        else:
            is_keyword, quoted = is_call and self._notation == "python", key(_QUOTED_KEY)
            keys = [f'"\\"" {quoted} "\\""' if name is None else to_json(to_json(name))]
            if self._notation == "python" and not is_call:
                keys += [f'"\'" {quoted} "\'"'] if quoted else []
            elif bare := key(_BARE_KEY):
                keys = [bare, *keys] if name is None else [bare]
            head, value = f"({' | '.join(keys)}) {'/=/' if is_keyword else '/: ?/'}", self._value(part)
        return value and self._named(f"{self._named(head, True)} {value}")

    def _parameter(self, name: str | None, part: Any) -> str | None:
        """Return the rule for an xml parameter's value and its closing tag."""
        bodies, end = [], to_json(PARAMETER_END)
        words, brackets = non_strings(property_types(self._given, name))
        non_string = rf"/{words}/ (/[\n<]/ {_ANY_BYTES})? | /{brackets}/ {_ANY_BYTES}"
        for option in alternatives(part, self._root):
            values = list(self._scalars(option))
            for kind in ("array", "object"):
                values += [] if (typed := only_type(option, kind)) is None else self._json(typed)
            bodies += [f'({value}) "\\n{PARAMETER_END}"' for value in values]
            if (string := only_type(option, "string")) is not None and is_enforceable(string):
                text = self._named(f"{_without(string_terminal(string), end)} & ~({non_string})", True)
                # Models may leave out the line break.
                bodies.append(self._named(rf'({text} "\n" | {text} & ~/(?s:.*)\n/) {end}', True))
        return f'({" | ".join(bodies)}) "\\n"' if bodies else None


def _without(text: str, end: str) -> str:
    """Return a terminal for a string that doesn't hold its own `end`."""
    return f"{text} & ~({_ANY_BYTES} {end} {_ANY_BYTES})"
