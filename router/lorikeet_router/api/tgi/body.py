"""The bodies of LoRAX's and TGI's generate and tokenize routes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from lorikeet_router.adapters.ids import BASE_MODEL
from lorikeet_router.api.fields.adapter import AdapterFields
from lorikeet_router.api.fields.base import AdapterId, Count, Fields, Positive, Text, fits_float32
from lorikeet_router.api.fields.formats import FormatFields
from lorikeet_router.api.fields.messages import messages_in_text
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Chat, Request

ADAPTER_REMEDY = 'name the adapter as "parameters": {"adapter_id": ...}'

NativeAdapterId = Annotated[
    AdapterId, Field(description=f"Empty for the server's default; `{BASE_MODEL}` is always the base model.")
]
Truncate = Annotated[Positive | None, Field(description="Keep only this many of the prompt's last tokens.")]


class Parameters(AdapterFields, FormatFields):
    adapter_id: NativeAdapterId = ""
    max_new_tokens: Positive | None = Field(None, description="By default, as many as fit.")
    do_sample: bool = Field(
        False,
        description="Implied by a `temperature` other than 0 and 1, and by cuts such as `top_p`.",
    )
    top_k: Positive | None = Field(None, description="Draw from this many of the likeliest tokens.")
    typical_p: Annotated[float, Field(gt=0, le=1), AfterValidator(fits_float32)] = Field(
        1.0, description="Draw from the tokens whose surprise is nearest the expected, up to this share."
    )
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = Field(None, description="By default, a random one.")
    best_of: Positive = Field(1, description="Sample this many answers; the highest mean logprob wins.")
    watermark: bool = Field(False, description="Favour tokens that transformers' detector recognises.")
    truncate: Truncate = None
    apply_chat_template: bool = Field(
        False, description="`inputs` is what the user says, or a list of messages written as JSON."
    )
    return_full_text: bool | None = Field(None, description="Put `inputs` in front of `generated_text`.")
    details: bool = Field(False, description="Add `details` to the result.")
    decoder_input_details: bool = Field(False, description="Give the prompt's logprobs in `details.prefill`.")
    top_n_tokens: Count = Field(0, description="Give this many of the likeliest tokens in `top_tokens`.")
    return_k_alternatives: Count = Field(0, description="The same, in each token's `alternative_tokens`.")

    @property
    def top_n(self) -> int:
        return max(self.top_n_tokens, self.return_k_alternatives)

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details or self.top_n > 0

    @property
    def samples(self) -> bool:
        cuts = self.top_k is not None or self.top_p < 1 or self.typical_p < 1 or self.min_p > 0
        return self.temperature > 0 and (self.do_sample or self.temperature != 1 or cuts)

    def sampling(self, config: RuntimeConfig) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature if self.samples else 0.0,
            top_k=self.top_k or 0,
            typical_p=self.typical_p,
            watermark=config.generation.watermark if self.watermark else None,
            penalize_prompt=True,
            top_n=self.top_n,
        )


class GenerateBody(Fields):
    inputs: Text = Field(description="The prompt.")
    parameters: Parameters = Parameters.model_validate({})
    stream: bool = Field(False, description="Answer with an event for each token. /generate refuses it.")

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        add_special_tokens = not self.parameters.apply_chat_template
        implied = {"include_stop_str_in_output": True, "add_special_tokens": add_special_tokens}
        refuse_ignored(self, self.parameters, implied)
        return self

    def request(self, config: RuntimeConfig) -> Request:
        given = self.parameters
        prompt = Chat(messages_in_text(self.inputs)) if given.apply_chat_template else self.inputs
        return replace(
            given.common_request((prompt,), given.sampling(config)),
            adapter=given.native_adapter(given.adapter_id, config.default_adapter),
            seed=given.seed,
            best_of=given.best_of,
            max_new_tokens=given.max_new_tokens,
            truncate=given.truncate,
            keep_stop=True,
            prompt_logprobs=given.decoder_input_details,
            grammar=given.answer_format(),
        )

    def whole_request(self, config: RuntimeConfig) -> Request:
        given, request = self.parameters, self.request(config)
        if given.best_of > 1 and not given.samples:
            raise InvalidRequestError("`best_of` needs sampling; set `do_sample` and a temperature above 0")
        if given.best_of > 1 and given.seed is not None:
            raise InvalidRequestError("`best_of` draws a seed for each answer; leave `seed` out")
        return request

    def streamed_request(self, config: RuntimeConfig) -> Request:
        if self.parameters.best_of > 1:
            raise InvalidRequestError("`best_of` picks among finished answers; ask for it without a stream")
        if self.parameters.decoder_input_details:
            raise InvalidRequestError(
                "a stream has no `prefill`; ask for `decoder_input_details` without one"
            )
        return self.request(config)

    def text_prefix(self, by_default: bool = False) -> str:
        """What `generated_text` starts with. Decoding the prompt's tokens wouldn't always give it back."""
        wanted = self.parameters.return_full_text
        return self.inputs if (by_default if wanted is None else wanted) else ""


class TokenizeBody(GenerateBody):
    """Of `parameters`, the adapter, `apply_chat_template` and `truncate` bear on the tokens."""

    add_special_tokens: bool | None = Field(
        None, description="Add BOS and its like. By default true, but false with a chat template."
    )

    def request(self, config: RuntimeConfig) -> Request:
        return replace(super().request(config), add_special_tokens=self.add_special_tokens)


def refuse_ignored(body: Fields, parameters: Fields, implied: Mapping[str, object]) -> None:
    """`implied` is what the route does anyway, by the names that other servers have for it."""
    fields = vars(parameters)
    for name in body.unknown:
        if name in fields:
            raise InvalidRequestError(f"`{name}` would be ignored here; move it into `parameters`")
    for unknown in (body.unknown, parameters.unknown):
        refuse_foreign(unknown, {**fields, **implied})
        refuse_stray_adapter(unknown, ADAPTER_REMEDY)
        refuse_stray_parameter(unknown, fields, "in `parameters`")
