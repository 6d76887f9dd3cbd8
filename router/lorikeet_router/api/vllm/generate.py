"""vLLM's /inference/v1/generate, which takes and gives token ids. It is a completion in another shape."""

from typing import Literal, NotRequired, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from lorikeet_router.api.fields.base import AdapterId, Count, Fields
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.choices import (
    CacheSalt,
    ChoiceWriter,
    Json,
    OpenAiBody,
    Priority,
    StreamOptions,
    respond,
)
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES, OpenAiDialect
from lorikeet_router.api.openai.replies import Envelope, FinishReason, PromptLogprobs, Usage
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Request, Token


class TokensDialect(OpenAiDialect):
    prefix = "/inference/v1/"


class TokensBody(Fields):
    token_ids: list[Count] = Field(min_length=1, fail_fast=True, description="The prompt.")
    sampling_params: dict[str, object] = Field({}, description="The fields of /v1/completions.")
    model: AdapterId = Field("", description="The adapter's id. By default the base model.")
    request_id: str = Field("", max_length=1024, description="It is sent back.")
    cache_salt: CacheSalt = None
    priority: Priority = 0
    return_token_ids: bool = Field(False, description="Add `prompt_token_ids` to the reply.")
    stream: bool = Field(False, description="Send one chunk for each token, as server-sent events.")
    stream_options: StreamOptions | None = None
    output_mode: Literal["tokens", "text"] = Field("tokens", description="With `text`, choices have it too.")
    api_token: str = Field("", repr=False, description="For a private adapter on the hub.")

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        for name in ("token_ids", "model", "stream"):
            if self.sampling_params.get(name):
                raise InvalidRequestError(
                    f"`{name}` is no sampling parameter; put it beside `sampling_params`"
                )
        for name in self.unknown:
            if name in ("features", "content_parts"):
                raise InvalidRequestError(f"`{name}` is for images and audio, which no model here takes")
            if name in _FlatBody.model_fields:
                raise InvalidRequestError(f"`{name}` would be ignored here; move it into `sampling_params`")
        refuse_foreign(self.unknown, vars(self))
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), "beside `token_ids`")
        return self


class _FlatBody(OpenAiBody):
    """A TokensBody, with its `sampling_params` lifted to the top as on OpenAI's routes."""

    token_ids: list[int]
    logprobs: Count | None = None
    request_id: str = ""
    output_mode: str = "tokens"

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        self._refuse_ignored("in `sampling_params`", {})
        return self

    @property
    def characters(self) -> int:
        return 0

    def request(self, config: RuntimeConfig) -> Request:
        return self._request(config, (tuple(self.token_ids),), self.logprobs or 0)


class Candidate(TypedDict):
    """`token` is `token_id:N`, for clients of vLLM before 0.32. `rank` is null beyond the top tokens."""

    token: str
    token_id: int
    logprob: float
    rank: int | None


class SampledLogprob(Candidate):
    """`top_logprobs` has the sampled token first, and then the other likeliest ones."""

    top_logprobs: list[Candidate]


class TokensChoice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: list[int]
    logprobs: dict[Literal["content"], list[SampledLogprob]] | None
    text: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]


class TokensReply(Envelope):
    """A whole reply, or a stream's chunk. What concerns the prompt is in each choice's first chunk."""

    object: Literal["generate"]
    choices: list[TokensChoice]
    usage: NotRequired[Usage | None]
    request_id: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class _TokensWriter(ChoiceWriter[_FlatBody]):
    id_prefix = reply_object = chunk_object = "generate"

    def beside_choices(self) -> Json:
        fields = super().beside_choices() | {"request_id": self._body.request_id}
        if self._body.return_token_ids and self._is_first:
            fields["prompt_token_ids"] = self._generation.prompt
        return fields

    def _content(self, tokens: list[Token]) -> Json:
        logprobs = None if self._body.logprobs is None else {"content": list(map(self._logprob, tokens))}
        content: Json = {"token_ids": [token.id for token in tokens], "logprobs": logprobs}
        if self._body.output_mode == "text":
            content["text"] = "".join([token.text for token in tokens])
        return content

    def _logprob(self, token: Token) -> SampledLogprob:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(token.top, start=1)}
        candidates = [
            Candidate(token=f"token_id:{each}", token_id=each, logprob=logprob, rank=ranks.get(each))
            for each, logprob in ({token.id: token.logprob} | dict(token.top)).items()
        ]
        return {**candidates[0], "top_logprobs": candidates}


async def generate(exchange: Exchange) -> None:
    given = {name: value for name, value in exchange.body.items() if value is not None}
    flat = TokensBody.parse(given).sampling_params | {"request_id": exchange.context.id}
    own = TokensBody.model_fields.keys() - {"sampling_params"}
    exchange.body = flat | {name: given[name] for name in own & given.keys()}
    await respond(exchange, _FlatBody, _TokensWriter)


_PROMPT = {"token_ids": [70, 71, 72], "model": "pirate"}
_SAMPLES = {"n": 2, "max_tokens": 8, "temperature": 0.8, "logprobs": 0}
ROUTES = [
    Route(
        "/inference/v1/generate",
        generate,
        "Continue token ids with token ids",
        body=TokensBody,
        reply=TokensReply,
        event=TokensReply,
        examples={
            "Two samples": _PROMPT | {"sampling_params": _SAMPLES, "cache_salt": "v1"},
            "Scoring": _PROMPT | {"sampling_params": {"max_tokens": 1, "prompt_logprobs": 1}},
        },
        failures=OPENAI_FAILURES,
    )
]
