"""Whatever a model writes under the grammar of a notation is read as JSON that matches the tool's schema."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLTokenizer, TokenizerWrapper

from lorikeet_router.pipeline.request import Tools
from lorikeet_router.structured.grammars.matcher import Matchers, RefusalError
from lorikeet_router.structured.grammars.worker import _Vocabulary
from lorikeet_router.structured.tools.grammar import calls_grammar
from lorikeet_router.structured.tools.parser import CallReader
from lorikeet_router.structured.tools.syntax import LFM2, CallSyntax
from tests.support.grammars import ids_in

QUOTE, END = 0, 1
WORDS = ["</parameter>", "\n</parameter>", '<|"|>', "null", "None", "true", "é", "\\'", "12", "\n</function>"]
TOKENS = [b"", b"", *(bytes([byte]) for byte in [10, *range(32, 127)]), *(word.encode() for word in WORDS)]
CLOSERS = {at for at, raw in enumerate(TOKENS) if raw[:1] in b"\"'})],<\n:=>"}
GEMMA = CallSyntax("<call>", "{", None, "}</call>", notation="gemma")
SYNTAXES = {
    "xml": CallSyntax("<call>\n<function=", ">\n", None, "</function>\n</call>", notation="xml"),
    "gemma": replace(GEMMA, special=((QUOTE, '<|"|>'),)),
    "gemma spelled": GEMMA,
    "python": LFM2,
}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
# Each schema of one argument, with values that a model has to be able to write.
VALUES = [
    ({"type": "string"}, ["", "5", "null", "a \"b\" \\ 'c'\n", "{}"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n"]),
    ({"type": "string", "pattern": "^a\\d$|x'$", "maxLength": 4}, ["a1", "box'"]),
    ({"type": ["string", "null", "array"], "maxLength": 100_000}, ["a", None, []]),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "string", "format": "email", "maxLength": 12}, ["a.b@c.org"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.0.255"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "fe80::a:1"]),
    ({"type": "string", "format": "uri", "maxLength": 24}, ["https://a.org/b?c=%20#d"]),
    ({"type": "integer", "minimum": 10, "maximum": 99}, [42]),
    ({"type": ["string", "null"], "maxLength": 5}, [None, "5", "nulls"]),
    ({"type": "string", "nullable": True, "enum": ["1", "", "true"]}, [None, "1", "", "true"]),
    ({"anyOf": [{"type": "number", "minimum": 10}, {"type": "string"}]}, [12.5, "5 apples", "true"]),
    ({"enum": [1, "a", False, [2], {"b": 1}]}, [1, "a", False]),
    ({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}, [[True, False]]),
    ({"type": "array", "prefixItems": [{"type": "integer"}], "items": False}, [[1]]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{"a": 1, "b c": 2}, {}]),
    ({"$ref": "#/$defs/Node"}, [{"next": {"next": None}}]),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, [[{"a": []}]]),
    ({}, [1, "a", [{"a": None}]]),
]
CASES = [
    (
        {"type": "object", "properties": {"a": part}, "required": ["a"], "$defs": {"Node": NODE}},
        [{"a": value} for value in values],
    )
    for part, values in VALUES
]
BITS = {name: {"type": "boolean"} for name in ("a", "ab", "c d")}
CASES += [
    ({"properties": BITS | {"x:=": {"const": 1}, "y": False}}, [{}, {"ab": True}, {"a": True, "c d": False}]),
    ({"properties": BITS, "anyOf": [{"required": ["a"]}, {"required": ["ab"]}]}, [{"ab": True}]),
    ({"properties": BITS, "additionalProperties": {"type": "integer"}}, [{"a": True, "z": 1}]),
]


@pytest.fixture(scope="module")
def tokenizer():
    return LLTokenizer(TokenizerWrapper(_Vocabulary(TOKENS, [END])), eos_token=[END])


def offered(schema, strict=True):
    definition = {"function": {"name": "f", "parameters": schema}}
    return Tools((definition,), ("f",), required=True, strict=frozenset("f" * strict))


def read(tools, syntax, tokens):
    reader = CallReader(tools, syntax)
    pieces = (TOKENS[token].decode() if token != QUOTE else '<|"|>' for token in tokens)
    return json.loads("".join(part.arguments for piece in pieces for part in reader.add(piece)[1]))


def draw(matchers, number, rng):
    """Return a random answer's tokens, or None if it is too long."""
    tokens = []
    while len(tokens) < 250:
        allowed = ids_in(matchers.masks(number, tokens[-1:], [], [])[0])
        if END in allowed:
            return tokens
        likely = rng.choice([CLOSERS, CLOSERS, set(range(len(TOKENS) - len(WORDS), len(TOKENS))), allowed])
        tokens.append(rng.choice(sorted(allowed & likely or allowed)))
    return None


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(("schema", "examples"), CASES, ids=range(len(CASES)))
def test_arguments_match_their_schema(tokenizer, name, schema, examples):
    syntax, tools, rng = replace(SYNTAXES[name], separator=None), offered(schema), random.Random(0)
    matchers = Matchers(tokenizer, [QUOTE], calls_grammar(tools, syntax), False)
    for number, arguments in enumerate(examples):
        text = syntax.write([("f", arguments)])
        text = text.replace('<|"|>', "\0") if syntax.special else text
        tokens = [QUOTE if one == "\0" else TOKENS.index(one.encode()) for one in text]
        masks = matchers.masks(-1 - number, [], [*tokens, END], [])
        assert len(masks) > len(tokens) and END in ids_in(masks[len(tokens)]), text[: len(masks)]
        assert read(tools, syntax, tokens) == arguments
    checked = json.loads(json.dumps(schema))
    if (part := checked["properties"]["a"]).get("nullable"):
        checked["properties"]["a"] = {"enum": [*part["enum"], None]}
    validator = jsonschema.Draft202012Validator(checked, format_checker=jsonschema.FormatChecker())
    drawn = [tokens for number in range(8) if (tokens := draw(matchers, number, rng))]
    assert drawn
    for tokens in drawn:
        validator.validate(read(tools, syntax, tokens))


@pytest.mark.parametrize("name", ["xml", "gemma", "python"])
def test_keywords_without_a_rule_are_refused_only_if_strict(tokenizer, name):
    schema = {"properties": {"a": {"type": "integer"}}, "patternProperties": {"^x": {"type": "integer"}}}
    Matchers(tokenizer, [QUOTE], calls_grammar(offered(schema, strict=False), SYNTAXES[name]), False)
    with pytest.raises(RefusalError, match=r"the tool 'f' can't be enforced: .*patternProperties"):
        Matchers(tokenizer, [QUOTE], calls_grammar(offered(schema), SYNTAXES[name]), False)
