"""Base classes and field types for request bodies. Types are strict, and null counts as absent."""

import re
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from lorikeet_router.adapters.ids import BASE_MODEL
from lorikeet_router.engine.interface import LogprobsMode, SamplingParams
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Prompt, Request

BASE_MODEL_IDS = ("", BASE_MODEL)
MAX_UINT32 = 2**32 - 1
# The shard scales logits in float32. Within these bounds, two such factors together can't overflow it.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-15, 1e15


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has half of a surrogate pair at character {error.start}") from None
    return text


def fits_float32(factor: float) -> float:
    if factor != 0 and not _SMALLEST_FACTOR <= factor <= _LARGEST_FACTOR:
        raise ValueError(f"must lie between {_SMALLEST_FACTOR:g} and {_LARGEST_FACTOR:g}")
    return factor


def _no_controls(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("has a control character")
    return text


def _int_if_whole(value: object) -> object:
    """Convert 16.0 to 16, as JSON Schema does. Floats from 2**53 on stay, since they may be rounded."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1), AfterValidator(whole_characters)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(whole_characters)]
AdapterId = Annotated[
    str, Field(max_length=1024), AfterValidator(whole_characters), AfterValidator(_no_controls)
]
Positive = Annotated[int, Field(ge=1, le=MAX_UINT32)]
Count = Annotated[int, Field(ge=0, le=MAX_UINT32)]
_BadWord = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(whole_characters)]


class Fields(BaseModel):
    """A JSON object of a request."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            raise InvalidRequestError(_explain(first["loc"], first["type"], first["msg"])) from None

    @property
    def unknown(self) -> dict[str, Any]:
        return self.model_extra or {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_convert_whole_floats(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: _int_if_whole(value) for name, value in body.items() if value is not None}


class GenerationFields(Fields):
    """The parameters that have one name and one range in every dialect."""

    temperature: Annotated[float, Field(ge=0), AfterValidator(fits_float32)] = Field(
        1.0, description="0 is greedy."
    )
    top_p: Annotated[float, Field(gt=0, le=1), AfterValidator(fits_float32)] = Field(
        1.0, description="Draw from the likeliest tokens that have this share of the probability."
    )
    min_p: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Draw from the tokens that have this share of the likeliest's probability.",
    )
    repetition_penalty: Annotated[float, Field(gt=0), AfterValidator(fits_float32)] = Field(
        1.0, description="Above 1, it makes the tokens of the prompt and of the answer so far less likely."
    )
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="Lowers a token's logit by its count.")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="Lowers the logit of a token once seen.")
    stop: Annotated[
        list[_Stop],
        Field(fail_fast=True),
        BeforeValidator(_listed, json_schema_input_type=_Stop | list[_Stop]),
    ] = Field([], description="The answer ends at the first of these.")
    stop_token_ids: list[Count] = Field(
        [], max_length=1024, fail_fast=True, description="The answer ends at the first of these tokens."
    )
    min_tokens: Count = Field(0, description="No end token or stop ends the answer within this many tokens.")
    bad_words: list[_BadWord] = Field(
        [], max_length=1024, fail_fast=True, description="The answer never has these words' tokens in a row."
    )
    allowed_token_ids: Annotated[list[Count], Field(min_length=1, fail_fast=True)] | None = Field(
        None, description="Only these tokens are sampled. Without an end token, the answer runs to its limit."
    )
    logprobs_mode: LogprobsMode | None = Field(
        None,
        description="The model's own logprobs, or the sampled distribution's. By default --logprobs-mode.",
    )
    ignore_eos_token: bool = Field(False, description="Go on past end tokens.")
    ignore_eos: bool = Field(False, description="vLLM's name for `ignore_eos_token`.")

    def common_request(self, prompts: tuple[Prompt, ...], sampling: SamplingParams) -> Request:
        """Build a request from these fields. A dialect adds its own with `replace`."""
        return Request(
            prompts,
            replace(
                sampling,
                top_p=self.top_p,
                min_p=self.min_p,
                min_tokens=self.min_tokens,
                repetition_penalty=self.repetition_penalty,
                frequency_penalty=self.frequency_penalty,
                presence_penalty=self.presence_penalty,
            ),
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            stop=tuple(self.stop),
            stop_token_ids=frozenset(self.stop_token_ids),
            bad_words=tuple(self.bad_words),
            allowed_token_ids=None if self.allowed_token_ids is None else tuple(self.allowed_token_ids),
            logprobs_mode=self.logprobs_mode,
        )


def _explain(location: tuple[int | str, ...], kind: str, message: str) -> str:
    field = ".".join(str(part)[:40] for part in location)
    subject = f"`{field}`" if field else "the body"
    wordings = {
        "missing": "is required",
        "model_type": "must be a JSON object",
        "string_too_short": "must not be empty",
        "string_unicode": "has half of a surrogate pair",
    }
    for opening in ("Value error, ", "Input ", "String ", "List "):
        message = message.removeprefix(opening)
    return f"{subject} {wordings.get(kind, message)}"
