"""OpenAI's `prompt` and `input`: a text, a list of token ids, or a list of either."""

from typing import Annotated

from pydantic import Field, PlainValidator

from lorikeet_router.api.fields.base import MAX_UINT32, Count, Text, whole_characters

Prompt = str | tuple[int, ...]


def _prompts(value: object) -> list[Prompt]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return [_prompt(item) for item in value]
    return [_prompt(value)]


def _prompt(value: object) -> Prompt:
    if value in ("", []):
        raise ValueError("must not be empty")
    if isinstance(value, str):
        return whole_characters(value)
    # Builtins alone, since a body can hold a million ids, and every stream waits while it is checked.
    if (
        isinstance(value, list)
        and {*map(type, value)} == {int}
        and 0 <= min(value) <= max(value) <= MAX_UINT32
    ):
        return tuple(value)
    raise ValueError("must be a string, a list of token ids, or a list of either")


_One = Text | Annotated[list[Count], Field(min_length=1)]
Prompts = Annotated[
    list[Prompt],
    PlainValidator(_prompts, json_schema_input_type=_One | Annotated[list[_One], Field(min_length=1)]),
]
