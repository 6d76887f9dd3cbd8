"""The body of OpenAI's /v1/completions, with the extra fields of LoRAX, TGI and vLLM."""

from typing import Annotated, Self

from pydantic import Field, PlainValidator, model_validator

from lorikeet_router.api.fields import (
    BASE_MODEL_IDS,
    MAX_UINT32,
    AdapterId,
    Count,
    Fields,
    GenerationFields,
    Positive,
    random_seed,
    whole_characters,
)
from lorikeet_router.api.foreign import refuse_foreign
from lorikeet_router.api.stray import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.jobs import Sampling
from lorikeet_router.request import AdapterName, Request

Prompt = str | tuple[int, ...]

_PLACEHOLDER_MODELS = ("tgi", "dummy")  # what TGI's and the hub's clients send when they have no name


def _prompts(value: object) -> list[Prompt]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return [_prompt(item) for item in value]
    return [_prompt(value)]


def _prompt(value: object) -> Prompt:
    if value in ("", []):
        raise ValueError("must not be empty")
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list) and all(type(item) is int and 0 <= item <= MAX_UINT32 for item in value):
        return tuple(value)
    raise ValueError("must be a string, a list of token ids, or a list of either")


class StreamOptions(Fields):
    include_usage: bool = False


class CompletionsBody(GenerationFields):
    prompt: Annotated[list[Prompt], PlainValidator(_prompts)]
    model: AdapterId = ""
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    top_k: Annotated[int, Field(ge=-1, le=MAX_UINT32)] = 0  # vLLM spells "off" as -1 or 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None  # OpenAI's is signed
    logprobs: Count | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        implied = {"do_sample": self.temperature > 0, "include_stop_str_in_output": False}
        refuse_foreign(self.unknown, vars(self) | implied)
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), "beside `prompt`")
        return self

    def requests(self, config: RouterConfig) -> list[Request]:
        if len(self.prompt) > config.max_client_batch_size:
            raise InvalidRequestError(
                f"`prompt` may hold at most {config.max_client_batch_size} prompts, "
                f"and has {len(self.prompt)}"
            )
        return [
            Request(
                prompt=prompt,
                adapter=None if self.model in config.served_names else self._adapter(config.model_id),
                sampling=self._sampling(),
                max_new_tokens=self.max_completion_tokens or self.max_tokens,
                ignore_eos=self.ignore_eos or self.ignore_eos_token,
                stop=tuple(self.stop),
            )
            for prompt in self.prompt
        ]

    def _adapter(self, model_id: str) -> AdapterName | None:
        if self.model in (model_id, *BASE_MODEL_IDS, *_PLACEHOLDER_MODELS):
            return None
        # SGLang's clients write "base:adapter".
        return AdapterName(self.model.removeprefix(f"{model_id}:") or self.model, self.adapter_source)

    def _sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=random_seed() if self.seed is None else self.seed % 2**64,
            top_n=self.logprobs or 0,
        )
