"""Converts the structured-output fields of OpenAI, LoRAX, TGI and vLLM to a `Grammar`."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lorikeet_router.api.fields.base import Fields, Text
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Grammar

_ANY_OBJECT = Grammar("json_schema", '{"type":"object"}')
_EXAMPLE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# A schema has one of these at its top. Anything else is an example of an answer, or another wrapper.
_CONSTRAINING = {"type", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "properties", "required"}
_CONSTRAINING |= {"additionalProperties", "patternProperties", "items", "prefixItems", "pattern"}

Schema = dict[str, Any] | str  # the string holds the schema as JSON
Choices = Annotated[list[Text], Field(min_length=1, fail_fast=True)]


class _Closed(Fields):
    """An object that refuses unknown fields, since each could be a constraint that nothing enforces."""

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in self.unknown.items():
            if value is not False:  # vLLM's clients send the switches that are off too
                known = ", ".join(field.alias or own for own, field in type(self).model_fields.items())
                raise ValueError(f"has no field {name[:40]!r}; its fields are {known}")
        return self


class NamedSchema(_Closed):
    """OpenAI's `json_schema` object. Its schema constrains the answer, and the model sees none of it."""

    name: str = ""
    description: str = ""
    schema_: Schema | None = Field(None, alias="schema", description="Without one, any JSON object.")
    strict: bool = Field(True, description="The schema is enforced either way.")


class Format(_Closed):
    """A `response_format` or `grammar`. At most one of `json_schema`, `schema` and `value` is set."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = Field(None, description="OpenAI's place for the schema.")
    schema_: Schema | None = Field(None, alias="schema", description="LoRAX's place for the schema.")
    value: Schema | None = Field(None, description="TGI's place for the schema or the regular expression.")

    def read(self, field: str) -> Grammar | None:
        places = {"json_schema": self.json_schema, "schema": self.schema_, "value": self.value}
        given = [name for name, value in places.items() if value is not None]
        if len(given) > 1:
            raise InvalidRequestError(f"`{field}` has both `{given[0]}` and `{given[1]}`; keep one")
        if self.type == "text":
            if given:
                raise InvalidRequestError(
                    f"`{field}.{given[0]}` would be ignored with the type 'text'; use 'json_schema'"
                )
            return None
        if self.type == "regex":
            if not isinstance(self.value, str) or not self.value:
                raise InvalidRequestError(f"`{field}.value` must be the regular expression, as a string")
            return Grammar("regex", self.value)
        if not given:
            return _ANY_OBJECT
        schema = self.schema_ if self.value is None else self.value
        if self.json_schema is not None:
            schema = self.json_schema.schema_
        return _ANY_OBJECT if schema is None else _schema(schema, f"{field}.{given[0]}")


class StructuredOutputs(_Closed):
    """vLLM's `structured_outputs` object. Exactly one field is set."""

    json_: Schema | None = Field(None, alias="json", description="A JSON schema.")
    json_object: bool = Field(False, description="Any JSON object.")
    regex: Text | None = Field(None, description="A regular expression.")
    choice: Choices | None = Field(None, description="The answer is one of these.")
    grammar: Text | None = Field(None, description="A grammar in EBNF (GBNF) or Lark.")

    def read(self, field: str) -> Grammar:
        found = [
            None if self.json_ is None else _schema(self.json_, f"{field}.json"),
            _ANY_OBJECT if self.json_object else None,
            None if self.regex is None else Grammar("regex", self.regex),
            None if self.choice is None else _one_of(self.choice),
            None if self.grammar is None else Grammar("ebnf", self.grammar),
        ]
        grammars = [grammar for grammar in found if grammar is not None]
        if len(grammars) != 1:
            raise InvalidRequestError(
                f"`{field}` must have one of json, json_object, regex, choice and grammar"
            )
        return grammars[0]


class FormatFields(Fields):
    """The structured-output fields of a body. `answer_format()` gives the request's `grammar`."""

    response_format: Format | None = Field(
        None,
        description="A JSON schema, any JSON object or a regular expression that the answer has to match.",
        examples=[{"type": "json_schema", "json_schema": {"name": "place", "schema": _EXAMPLE}}],
    )
    grammar: Format | None = Field(
        None,
        description="TGI's name for `response_format`.",
        examples=[{"type": "regex", "value": "[0-9]{4}"}],
    )
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = Field(None, description="vLLM's `structured_outputs.json` of old.")
    guided_regex: Text | None = Field(None, description="vLLM's `structured_outputs.regex` of old.")
    guided_choice: Choices | None = Field(None, description="vLLM's `structured_outputs.choice` of old.")
    guided_grammar: Text | None = Field(None, description="vLLM's `structured_outputs.grammar` of old.")

    def answer_format(self) -> Grammar | None:
        """Return the grammar that the fields ask for, if any. Its compiler may still refuse it later."""
        found: dict[str, Grammar | None] = {}
        if self.response_format is not None:
            found["response_format"] = self.response_format.read("response_format")
        if self.grammar is not None:
            found["grammar"] = self.grammar.read("grammar")
        if self.structured_outputs is not None:
            found["structured_outputs"] = self.structured_outputs.read("structured_outputs")
        if self.guided_json is not None:
            found["guided_json"] = _schema(self.guided_json, "guided_json")
        if self.guided_regex is not None:
            found["guided_regex"] = Grammar("regex", self.guided_regex)
        if self.guided_choice is not None:
            found["guided_choice"] = _one_of(self.guided_choice)
        if self.guided_grammar is not None:
            found["guided_grammar"] = Grammar("ebnf", self.guided_grammar)
        names = {grammar: name for name, grammar in found.items() if grammar is not None}
        if len(names) > 1:
            first, second, *_ = names.values()
            raise InvalidRequestError(f"`{first}` and `{second}` ask for different formats; keep one")
        return next(iter(names), None)


def _schema(given: Schema, field: str) -> Grammar:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if not isinstance(schema, dict):
            raise InvalidRequestError(f"`{field}` must be a JSON schema, which is a JSON object")
        # To JSON Schema these are unknown keywords, so the wrapper taken for a schema would allow anything.
        if "schema" in schema and schema.keys() <= {"name", "description", "schema", "strict"}:
            return _schema(schema["schema"], f"{field}.schema")
        if not schema:  # LoRAX's client insists on a schema, so this is how it asks for any object
            return _ANY_OBJECT
        if not schema.keys() & _CONSTRAINING:
            raise InvalidRequestError(
                f"`{field}` has no keyword such as `type` or `properties`, and so would allow any answer; "
                f"send a JSON schema, as in {json.dumps(_EXAMPLE)}"
            )
        return Grammar("json_schema", json.dumps(schema, separators=(",", ":"), allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"`{field}` is not valid JSON ({error}); correct it") from None


def _one_of(choices: list[str]) -> Grammar:
    def escaped(sign: re.Match[str]) -> str:
        return f"\\x{ord(sign[0]):02x}"

    return Grammar("regex", "|".join(re.sub(r"(?!\w)[\x00-\x7f]", escaped, one) for one in choices))
