"""The grammar of an answer that may or must call tools."""

import json
import re

from lorikeet_router.grammars.lark import json_rule
from lorikeet_router.request import Grammar, Tools
from lorikeet_router.tools.syntax import CallSyntax

_ANYTHING = "/(?s:.*)/"


def calls_grammar(tools: Tools, syntax: CallSyntax) -> Grammar:
    rules = _start(tools.required, syntax)
    more = f"({_fixed(syntax.separator, syntax)} call)*" if tools.parallel and syntax.separator else ""
    rules.append(f"calls: call {more} {_fixed(syntax.closing, syntax)}")
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in tools.definitions}
    options = []
    for at, name in enumerate(tools.callable):
        options.append(f"{_fixed(name + syntax.middle, syntax)} arguments_{at}")
        schema = json.loads(json.dumps(schemas[name])) | {"type": "object"}  # a copy
        if schema.keys() <= {"type", "properties", "required", "title", "description", "$schema"} and not (
            schema.get("properties") or schema.get("required")
        ):
            schema["additionalProperties"] = False  # a function that takes nothing
        rules.append(f"arguments_{at}: {json_rule(schema)}")
    return Grammar("lark", "\n".join([*rules, f"call: {' | '.join(options)}"]))


def _start(required: bool, syntax: CallSyntax) -> list[str]:
    """All up to the first call's name. SentencePiece may put a space in front."""
    opening, tag = _fixed(syntax.opening, syntax), syntax.tag
    if required:
        return [f'start: " "? {opening} calls']
    if tag is None:
        plain = f"PLAIN: {_ANYTHING} & ~(OPENING {_ANYTHING})"
        return ["start: PLAIN | OPENING calls", f'OPENING: " "* {opening}', plain]
    if any(text == tag for _, text in syntax.special):
        # Spelt out, the tag would read like the token, and no call would be bound to follow it.
        plain = f"PLAIN: {_ANYTHING} & ~({_ANYTHING} {_quoted(tag)} {_ANYTHING})"
        return [f"start: PLAIN | PLAIN {opening} calls", plain]
    rest = _fixed(syntax.opening.removeprefix(tag), syntax)
    return [
        f"start: PLAIN | up_to_tag {rest} calls",
        f"up_to_tag[lazy]: PLAIN {_quoted(tag)}",
        f"PLAIN: {_ANYTHING}",
    ]


def _fixed(text: str, syntax: CallSyntax) -> str:
    tokens = {label: f"<[{token}]>" for token, label in syntax.special}
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(tokens.get(piece) or _quoted(piece) for piece in pieces if piece)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
