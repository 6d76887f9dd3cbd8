"""Writes every kind of grammar in llguidance's dialect of Lark."""

import itertools
import re
from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.arguments import NOTHING, ArgumentRules
from lorikeet_router.structured.grammars.schemas import enforceable, json_rule

# Otherwise llguidance insists on the tokenizer's own split of fixed text, and needs to call the tokenizer.
_HEADER = '%llguidance {"no_forcing": true}\n'


def to_lark(grammar: Grammar, drops_space: bool, textless: Sequence[int]) -> str:
    """Return a grammar as Lark.

    With `drops_space`, the first token may start with a space that the answer's text lacks. A grammar of the
    kind "lark" has to allow for that space itself. It gets a rule `schema_N` for each of its schemas, and the
    rule `textless`, which matches each id in `textless` that the grammar doesn't name.
    """
    start = f"{_HEADER}start: {grammar.lead} "
    if grammar.kind == "json_schema":
        space = '" "? ' if drops_space else ""
        return f"{start}{space}value\nvalue: {json_rule(enforceable(grammar.text, strict=True))}"
    if grammar.kind == "regex":
        text = '" " WANTED | WANTED & ~/ (?s:.*)/' if drops_space else "WANTED"
        # As in JSON Schema and JavaScript, \d and \w are ASCII.
        return f"{start}TEXT\nTEXT: {text}\nWANTED: /{regex_to_lark(grammar.text, 'dw')}/"
    if grammar.kind == "ebnf":
        # The grammar may itself start with a space, so the one that is dropped can't be optional.
        space = '" " ' if drops_space else ""
        return f"{start}{space}%lark {{\n{_callers_lark(grammar.text)}\n}}"
    named = set(map(int, re.findall(r"<\[(\d+)\]>", grammar.text)))
    rules = [grammar.text, f"textless: {_any_of([token for token in textless if token not in named])}"]
    arguments = ArgumentRules(grammar.notation, grammar.quote)
    for at, (_, text, strict) in enumerate(grammar.schemas):
        rules.append(f"schema_{at}: {arguments.add(text, strict)}")
    return _HEADER + "\n".join(rules + arguments.lines)


def _callers_lark(text: str) -> str:
    if re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text) is None:
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises the bare class
        raise ValueError(str(error)) from None


def _any_of(ids: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    ranges = ",".join(f"{run[0][1]}-{run[-1][1]}" for run in runs)
    return f"<[{ranges}]>" if ranges else NOTHING
