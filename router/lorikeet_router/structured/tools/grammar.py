"""The grammar of an answer that may or must call tools."""

import json
import re
from dataclasses import replace
from typing import Any

from lorikeet_router.pipeline.request import Grammar, Tools
from lorikeet_router.structured.tools.notation import GEMMA_QUOTE
from lorikeet_router.structured.tools.syntax import ANY_GAP, CallSyntax, literal

_ANYTHING = "/(?s:.*)/"
_GAP = r"[ \t\r\n]{0,12}"  # bounded, since a weak model could write whitespace without end


def calls_grammar(tools: Tools, syntax: CallSyntax) -> Grammar:
    opening, middle, separator, closing = syntax.patterns(_GAP)
    calls = (
        f"{_terminals(literal(name) + middle, syntax)} schema_{at}" for at, name in enumerate(tools.callable)
    )
    more = f"({_terminals(separator, syntax)} call)*" if tools.parallel and separator else ""
    rules = f"calls: call {more} {_terminals(closing, syntax)}\ncall: {' | '.join(calls)}"
    lead = "" if syntax.lead is None else f"<[{syntax.lead}]>?"
    only_calls = Grammar(
        "lark",
        f"start: {lead} {_terminals(_GAP + opening, syntax)} calls\n{rules}",
        argument_schemas(tools),
        notation=syntax.notation,
        quote=next((token for token, label in syntax.special if label == GEMMA_QUOTE), None),
    )
    if tools.required:
        return only_calls
    no_call = f"NO_CALL: {_ANYTHING} & ~/{first_call_pattern(tools, syntax)}(?s:.*)/"
    if tools.text_format is not None:
        return replace(only_calls, alternative=tools.text_format, guard=f"start: NO_CALL\n{no_call}")
    if syntax.tag is None:
        # The rule `unused` names the tokens of calls, which keeps them out of `textless`.
        unused = " ".join([lead, *(f"<[{token}]>" for token, _ in syntax.special)])
        text = f"start: NO_CALL (textless TEXT)*\n{no_call}\nTEXT: {_ANYTHING}\nunused: TEXT {unused}"
        return replace(only_calls, alternative=Grammar("lark", text))
    return replace(only_calls, text="\n".join([*_text_then_calls(syntax.tag, opening, syntax), rules]))


def argument_schemas(tools: Tools) -> tuple[tuple[str, str, bool], ...]:
    functions = {one["function"]["name"]: one["function"] for one in tools.definitions}
    return tuple(
        (name, _arguments_schema(functions[name]["parameters"]), name in tools.strict)
        for name in tools.callable
    )


def text_without(tag: str) -> str:
    """Return a terminal for text that doesn't spell out a special tag, as the parser would expect a call."""
    return f"{_ANYTHING} & ~/(?s:.*){literal(tag)}(?s:.*)/"


def first_call_pattern(tools: Tools, syntax: CallSyntax) -> str:
    """Return the pattern that an answer starts with if it is a call. Untagged JSON has to name a tool."""
    if syntax.tag is not None:
        return ANY_GAP + literal(syntax.tag)
    opening, middle, _, _ = syntax.patterns(ANY_GAP)
    return f"{ANY_GAP}{opening}(?:{'|'.join(map(literal, tools.callable))}){middle}"


def _text_then_calls(tag: str, opening: str, syntax: CallSyntax) -> list[str]:
    """Return the rules for free text that calls may follow.

    As in an answer without tools, the text may hold special tokens, so that a stop string can match them.
    """
    start = "start: (TEXT textless)* (TEXT | {} calls)"
    if any(label == tag for _, label in syntax.special):
        return [start.format(f"TEXT {_terminals(opening, syntax)}"), f"TEXT: {text_without(tag)}"]
    return [
        start.format(f"up_to_tag {_terminals(opening.removeprefix(literal(tag)), syntax)}"),
        f"up_to_tag[lazy]: TEXT /{literal(tag)}/",
        f"TEXT: {_ANYTHING}",
    ]


def _arguments_schema(parameters: dict[str, Any]) -> str:
    schema = parameters | {"type": "object"}
    if schema.keys() <= {"type", "properties", "required", "title", "description", "$schema"} and not (
        schema.get("properties") or schema.get("required")
    ):
        schema["additionalProperties"] = False  # a function that takes nothing
    return json.dumps(schema)


def _terminals(pattern: str, syntax: CallSyntax) -> str:
    """Write a pattern in Lark, with the ids of special tokens in place of their spelling."""
    tokens = {literal(label): f"<[{token}]>" for token, label in syntax.special}
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", pattern) if tokens else [pattern]
    return " ".join(tokens.get(piece) or f"/{piece}/" for piece in pieces if piece)
