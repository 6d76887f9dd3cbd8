"""The body of LoRAX's and TGI's generate routes."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lorikeet_router.api.blend import AdapterFields
from lorikeet_router.api.fields import (
    BASE_MODEL,
    AdapterId,
    Count,
    Fields,
    Positive,
    Text,
    random_seed,
)
from lorikeet_router.api.foreign import refuse_foreign
from lorikeet_router.api.messages import messages_in_text
from lorikeet_router.api.stray import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.jobs import Sampling
from lorikeet_router.request import AdapterName, BlendName, Chat, Request

_ADAPTER_REMEDY = 'name the adapter as "parameters": {"adapter_id": ...}'


class Parameters(AdapterFields):
    adapter_id: AdapterId = ""
    max_new_tokens: Positive | None = None
    do_sample: bool = False
    top_k: Positive | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    truncate: Positive | None = None
    apply_chat_template: bool = False
    return_full_text: bool = False
    details: bool = False
    top_n_tokens: Count = 0
    return_k_alternatives: Count = 0

    @property
    def wants_details(self) -> bool:
        return self.details or self.top_n_tokens > 0 or self.return_k_alternatives > 0

    def adapter(self, default: str | None) -> AdapterName | BlendName | None:
        return self._adapter_or_blend(None if self.adapter_id == BASE_MODEL else self.adapter_id, default)

    def sampling(self) -> Sampling:
        implied = self.temperature != 1 or self.top_k is not None or self.top_p < 1
        return Sampling(
            temperature=self.temperature if self.do_sample or implied else 0.0,
            top_k=self.top_k or 0,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            penalize_prompt=True,
            seed=random_seed() if self.seed is None else self.seed,
            top_n=max(self.top_n_tokens, self.return_k_alternatives),
        )


class GenerateBody(Fields):
    inputs: Text
    parameters: Parameters = Parameters()
    stream: bool = False

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        fields = vars(self.parameters)
        for name in self.unknown:
            if name in fields:
                raise InvalidRequestError(f"`{name}` would be ignored here; move it into `parameters`")
        framed = not self.parameters.apply_chat_template
        for unknown in (self.unknown, self.parameters.unknown):
            refuse_foreign(
                unknown, fields | {"include_stop_str_in_output": True, "add_special_tokens": framed}
            )
            refuse_stray_adapter(unknown, _ADAPTER_REMEDY)
            refuse_stray_parameter(unknown, fields, "in `parameters`")
        return self

    def request(self, default_adapter: str | None) -> Request:
        given = self.parameters
        return Request(
            prompt=Chat(messages_in_text(self.inputs)) if given.apply_chat_template else self.inputs,
            adapter=given.adapter(default_adapter),
            sampling=given.sampling(),
            max_new_tokens=given.max_new_tokens,
            truncate=given.truncate,
            ignore_eos=given.ignore_eos_token or given.ignore_eos,
            stop=tuple(given.stop),
            keep_stop=True,
        )
