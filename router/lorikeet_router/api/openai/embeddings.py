"""OpenAI's /v1/embeddings, with LoRAX's extra fields."""

import base64
from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from typing_extensions import TypedDict

from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.fields.adapter import AdapterSelection
from lorikeet_router.api.fields.base import AdapterId
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.prompts import Prompts, TruncatePromptTokens, kept_tokens
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.http.examples import PROMPT
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES
from lorikeet_router.api.tgi.body import NativeAdapterId
from lorikeet_router.api.tgi.pooling import IMPLIED, EmbeddingOptions, pool
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import PoolRequest
from lorikeet_router.utils.concurrency import yield_to_loop


class LoraxAdapter(AdapterSelection):
    adapter_id: NativeAdapterId = ""

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name in self.unknown:
            raise ValueError(f"only names the adapter; send {name[:40]!r} beside `input`")
        return self


class EmbeddingsBody(EmbeddingOptions):
    input: Prompts = Field(description="A text, a list of token ids, or a list of either.")
    model: AdapterId = Field("", description="The adapter, or the base model's name.")
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="`base64` holds little-endian float32."
    )
    truncate_prompt_tokens: TruncatePromptTokens = Field(None, description="vLLM's `truncate`. It may be -1.")
    add_special_tokens: bool = Field(True, description="Add BOS and its like to a text.")
    parameters: LoraxAdapter | None = Field(None, description="LoRAX's way to name the adapter.")

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, body: object) -> object:
        """LoRAX's fields count as if they stood beside `input`."""
        if not (isinstance(body, dict) and isinstance(body.get("parameters"), dict)):
            return body
        lifted = dict(body)
        for name in AdapterSelection.model_fields:
            if (value := body["parameters"].get(name)) in (None, ""):
                continue
            # The bearer stands in for `api_token`, and yields to one in the body.
            if name != "api_token" and body.get(name) not in (None, value):
                raise InvalidRequestError(f"`{name}` and `parameters.{name}` differ; keep one")
            lifted[name] = value
        return lifted

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        if self.truncate and self.truncate_prompt_tokens not in (None, self.truncate):
            raise InvalidRequestError("`truncate` and `truncate_prompt_tokens` differ; keep one")
        refuse_foreign(self.unknown, vars(self) | IMPLIED)
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), "beside `input`")
        return self

    def request(self, config: RuntimeConfig) -> PoolRequest:
        adapter_id = adapter_id_in(self.model, config)
        if self.parameters is None or not (lorax_id := self.parameters.adapter_id):
            adapter = self._adapter_or_blend(adapter_id, config.default_adapter)
        elif adapter_id and adapter_id != lorax_id:
            raise InvalidRequestError("`model` and `parameters.adapter_id` name different adapters; keep one")
        else:
            adapter = self.native_adapter(lorax_id, config.default_adapter)
        truncate = self.truncate or kept_tokens(self.truncate_prompt_tokens, 0, config.limits)
        return PoolRequest(tuple(self.input), self.pooling, adapter, truncate, self.add_special_tokens)


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    """`embeddings` is LoRAX's name for `data`."""

    object: Literal["list"]
    model: str
    data: list[Embedding]
    embeddings: list[Embedding]
    usage: EmbeddingUsage


async def embeddings(exchange: Exchange) -> None:
    body, config = EmbeddingsBody.parse(exchange.body), exchange.runtime.config
    pooled = await pool(exchange, body.request(config))
    vectors = [body.embedding(vector, config) async for vector in yield_to_loop(pooled.vectors)]

    def data() -> Iterator[Embedding]:
        for index, numbers in enumerate(vectors):
            shown = numbers.tolist() if body.encoding_format == "float" else _base64(numbers)
            yield {"object": "embedding", "index": index, "embedding": shown}

    model = pooled.adapter.id if pooled.adapter else body.model or config.listed_names[0]
    usage = EmbeddingUsage(prompt_tokens=pooled.prompt_tokens, total_tokens=pooled.prompt_tokens)
    await exchange.reply.long_json(
        {"object": "list", "model": model, "data": data(), "embeddings": data(), "usage": usage}
    )


def _base64(numbers: NDArray[np.float32]) -> str:
    return base64.b64encode(numbers.astype("<f4").tobytes()).decode()


_EXAMPLES = {
    "Two texts": {"input": [PROMPT, "The sea is"]},
    "An adapter, in base64": {"input": PROMPT, "model": "sql", "encoding_format": "base64"},
}
ROUTES = [
    Route(
        "/v1/embeddings",
        embeddings,
        "Embed texts",
        body=EmbeddingsBody,
        reply=EmbeddingList,
        examples=_EXAMPLES,
        failures=OPENAI_FAILURES,
    )
]
