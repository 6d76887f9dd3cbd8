"""Field types for OpenAI's `prompt` and `input`, and for vLLM's `truncate_prompt_tokens`."""

from typing import Annotated

from pydantic import AfterValidator, Field, PlainValidator

from lorikeet_router.api.fields.base import MAX_UINT32, Count, Text, whole_characters
from lorikeet_router.config import LimitsConfig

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
    # A Python loop would be too slow: a body can hold a million ids, and this blocks the event loop.
    if (
        isinstance(value, list)
        and {*map(type, value)} == {int}
        and 0 <= min(value) <= max(value) <= MAX_UINT32
    ):
        return tuple(value)
    raise ValueError("must be a string, a list of token ids, or a list of either")


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("must be 1 or more, or -1")
    return count


_One = Text | Annotated[list[Count], Field(min_length=1)]
Prompts = Annotated[
    list[Prompt],
    PlainValidator(_prompts, json_schema_input_type=_One | Annotated[list[_One], Field(min_length=1)]),
]
TruncatePromptTokens = Annotated[
    Annotated[
        int, Field(ge=-1, le=MAX_UINT32, json_schema_extra={"not": {"const": 0}}), AfterValidator(_not_zero)
    ]
    | None,
    Field(description="Keep only this many of the prompt's last tokens. With -1, as many as fit."),
]


def kept_tokens(wanted: int | None, new_tokens: int, limits: LimitsConfig) -> int | None:
    """Turn `truncate_prompt_tokens` into the pipeline's `truncate`."""
    if wanted == -1:
        return max(1, min(limits.max_total_tokens - new_tokens, limits.max_input_tokens))
    # Clients often send the context length. A value above the input limit is ignored, since a prompt
    # that was cut to it would still be refused.
    return wanted if wanted and wanted <= limits.max_input_tokens else None
