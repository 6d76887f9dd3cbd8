"""Schemas as pydantic, zod and transformers write them."""

import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from transformers.utils import get_json_schema

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Grammar

Colour = enum.StrEnum("Colour", ["red", "blue"])
Letter = enum.StrEnum("Letter", list("abcdefghij"))
INNER = "properties/v/additionalProperties"
LETTERS = {"type": "array", "items": {"enum": list(Letter)}, "uniqueItems": True}
ZEROS = str(uuid.UUID(int=0))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def optional(v: Literal["a"] | None) -> str:
    """Does nothing.

    Args:
        v: A letter.
    """


def of_type(kind):
    return pydantic.create_model("Arguments", v=(kind, ...)).model_json_schema()


def of(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def string(pattern, **more):
    return of({"type": "string", "pattern": pattern, **more})


def record(names):
    return of({"type": "object", "propertyNames": names, "additionalProperties": {"type": "number"}})


def as_tool(schema, strict):
    return Grammar("lark", "start: schema_0", (("f", json.dumps(schema), strict),))


# (schema, values that it allows, values that it forbids)
ENFORCED = [
    (of_type(set[Colour]), [[], ["blue", "red"]], [["red", "red"], ["green"]]),
    (of_type(set[Letter]), [list("acj")], [list("aca")]),
    (of_type(set[Literal[1, 2]] | None), [[2, 1], None], [[1, 1]]),
    (of_type(dict[Colour, int]), [{"blue": 1}, {}], [{"green": 1}, {"red": "x"}]),
    (of_type(dict[uuid.UUID, int]), [{ZEROS: 1}], [{"a": 1}]),
    (of_type(pathlib.Path), ["a/b"], [1]),
    (of_type(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), [{"kind": "dog"}], [{}]),
    (get_json_schema(optional)["function"]["parameters"], ["a", None], ["b"]),
    # zod's record, optional item, startsWith, password, e-mail address and host name
    (record({"type": "string"}), [{"any": 1}], [{"any": "x"}]),
    (record({"type": "string", "minLength": 2}), [{"ab": 1}], [{"a": 1}]),
    (record({"pattern": "^x"}), [{"xy": 1}], [{"yx": 1}]),
    (of({"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "string"}]}}), [["a"]], [[1]]),
    (string(r"^a\/.*", format="starts_with"), ["a/b"], ["b"]),
    (string(r"^(?=.*\d)(?=.*[A-Z(])\w{4,}$"), ["abC1"], ["abCd", "abc1", "C1"]),
    (string(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"), ["a.b@c.d"], [".a@c.d", "a..b@c.d"]),
    (string(r"^(?=.{1,5}\.?$)[a-z]+\.?$", format="hostname"), ["abc"], ["abcdef"]),
    # zod 3 refers to the first place at which a schema was used.
    (
        {"properties": {"u": record({"enum": ["a"]}), "v": {"$ref": f"#/properties/u/{INNER}"}}},
        [1.5],
        ["a"],
    ),
    # pydantic's Decimal
    (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5"], ["-.", ""]),
]
PARTLY_ENFORCED = [
    (of({"properties": {str(at): LETTERS for at in range(20)}}), [{"3": ["a"]}], [{"3": ["z"]}]),
    (of_type(set[int]), [[1, 2]], [["a"]]),
    (string(r"^(?!admin)\b[a-z]+(?<!x)$"), ["ada"], ["Ada"]),
    (string(r"^(a)\1$", maxLength=2), ["aa"], ["aaa"]),
    (of({"oneOf": [{"type": "integer"}, {"type": "number"}]}), [1.5], ["a"]),
    (of({"type": "integer", "not": {"const": 3}, "if": {}, "then": {}, "maximum": 5}), [4], [6]),
    (
        of({"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False}),
        [{"a": 1}],
        [1],
    ),
    (of({"type": "str", "maxLength": 1, "required": True}), ["a"], ["ab"]),
    (of({"type": "object", "$ref": "#/$defs/missing"}), [{}], [1]),
]


async def check(rig, grammar, allowed, forbidden):
    with rig.held:
        for value in allowed + forbidden:
            assert await rig.accepts(grammar, json.dumps({"v": value})) == (value in allowed), value


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), ENFORCED)
def test_formats_and_strict_tools_enforce_it(run, rig, schema, allowed, forbidden):
    for grammar in (Grammar("json_schema", json.dumps(schema)), as_tool(schema, strict=True)):
        run(check(rig, grammar, allowed, forbidden))


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), PARTLY_ENFORCED)
def test_only_a_strict_tool_is_refused(run, rig, schema, allowed, forbidden):
    run(check(rig, as_tool(schema, strict=False), allowed, forbidden))
    with pytest.raises(InvalidRequestError, match=r"the tool 'f' can't be enforced.*strict"):
        run(rig.constrain(as_tool(schema, strict=True)))
