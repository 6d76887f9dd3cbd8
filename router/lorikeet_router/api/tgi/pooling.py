"""/embed, /classify and /classify_batch, which turn a whole text into one vector."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, WithJsonSchema, model_validator
from typing_extensions import TypedDict

from lorikeet_router.api.fields.adapter import AdapterSelection
from lorikeet_router.api.fields.base import Fields, Positive, Text
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.examples import PROMPT
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.headers import model_headers
from lorikeet_router.api.http.route import GENERATION_FAILURES, Route
from lorikeet_router.api.tgi.body import NativeAdapterId, Truncate, refuse_ignored
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import GenerationError, InvalidRequestError
from lorikeet_router.pipeline.pipeline import PoolingRequestOutput
from lorikeet_router.pipeline.request import PoolRequest
from lorikeet_router.utils.concurrency import yield_to_loop

IMPLIED: dict[str, object] = {"add_special_tokens": True, "apply_chat_template": False}


def _only_false(stream: bool) -> bool:
    if stream:
        raise ValueError("must be false: this route has no stream")
    return stream


NoStream = Annotated[  # `Literal[False]` would take 0 too
    bool,
    AfterValidator(_only_false),
    WithJsonSchema({"type": "boolean", "const": False, "description": "LoRAX's client sends it."}),
]


class EmbeddingOptions(AdapterSelection):
    truncate: Truncate = None
    pooling: Literal["last", "mean"] = Field(
        "last", description="The last token's final hidden state, or the mean of all tokens'."
    )
    normalize: bool = Field(True, description="Scale the vector to length 1.")
    dimensions: Positive | None = Field(
        None, description="Keep only this many of the vector's first numbers, before it is scaled."
    )

    def embedding(self, vector: Sequence[float], config: RuntimeConfig) -> NDArray[np.float32]:
        kept = self.dimensions or config.generation.embedding_dim or len(vector)
        if kept > len(vector):
            name = "`dimensions`" if self.dimensions else "--embedding-dim, the default of `dimensions`,"
            raise InvalidRequestError(f"{name} may be at most {len(vector)} for this model, and is {kept}")
        numbers = np.array(vector[:kept], np.float64)
        if self.normalize and (length := np.linalg.norm(numbers)) > 0:
            numbers /= length
        return numbers.astype(np.float32)


class EmbedParameters(EmbeddingOptions):
    adapter_id: NativeAdapterId = ""


class EmbedBody(Fields):
    inputs: Text = Field(description="The text to embed.")
    parameters: EmbedParameters = EmbedParameters.model_validate({})
    stream: NoStream = False

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_ignored(self, self.parameters, IMPLIED)
        return self

    def request(self, config: RuntimeConfig) -> PoolRequest:
        given = self.parameters
        adapter = given.native_adapter(given.adapter_id, config.default_adapter)
        return PoolRequest((self.inputs,), given.pooling, adapter, given.truncate)


class ClassifyParameters(AdapterSelection):
    adapter_id: NativeAdapterId = ""
    truncate: Truncate = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        None, description="From logits to scores. By default softmax, or sigmoid if there is one label."
    )
    top_k: Positive | None = Field(None, description="Give only this many labels. By default, all.")


class _ClassifyFields(Fields):
    parameters: ClassifyParameters = ClassifyParameters.model_validate({})
    stream: NoStream = False

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_ignored(self, self.parameters, IMPLIED)
        return self

    def request(self, texts: list[str], config: RuntimeConfig) -> PoolRequest:
        given = self.parameters
        adapter = given.native_adapter(given.adapter_id, config.default_adapter)
        return PoolRequest(tuple(texts), "classify", adapter, given.truncate)


class ClassifyBody(_ClassifyFields):
    inputs: Text = Field(description="The text to classify.")


class ClassifyBatchBody(_ClassifyFields):
    inputs: list[Text] = Field(min_length=1, fail_fast=True, description="The texts to classify.")


class Embedded(TypedDict):
    embeddings: list[float]


class Label(TypedDict):
    label: str
    score: float


async def embed(exchange: Exchange) -> None:
    body, config = EmbedBody.parse(exchange.body), exchange.runtime.config
    (vector,) = (await pool(exchange, body.request(config))).vectors
    await exchange.reply.json(Embedded(embeddings=body.parameters.embedding(vector, config).tolist()))


async def classify(exchange: Exchange) -> None:
    body = ClassifyBody.parse(exchange.body)
    pooled = await pool(exchange, body.request([body.inputs], exchange.runtime.config))
    await exchange.reply.json(_ranked(pooled.labels, pooled.vectors[0], body.parameters))


async def classify_batch(exchange: Exchange) -> None:
    body = ClassifyBatchBody.parse(exchange.body)
    pooled = await pool(exchange, body.request(body.inputs, exchange.runtime.config))
    ranked = [_ranked(pooled.labels, one, body.parameters) async for one in yield_to_loop(pooled.vectors)]
    await exchange.reply.long_json(ranked)


async def pool(exchange: Exchange, request: PoolRequest) -> PoolingRequestOutput:
    """Run a pooling request, with LoRAX's error types and response headers."""
    try:
        pooled = await exchange.runtime.pipeline.pool(request, exchange.context)
    except GenerationError as error:
        work = "classification" if request.pooling == "classify" else "embedding"
        raise StatusError(500, f"{work}_failure", f"Request failed during {work}: {error}") from error
    characters = sum(len(prompt) for prompt in request.prompts if isinstance(prompt, str))
    exchange.reply.headers.update(model_headers(exchange.runtime, pooled.adapter, characters))
    exchange.reply.headers.update(dict.fromkeys(("x-prompt-tokens", "x-total-tokens"), pooled.prompt_tokens))
    return pooled


def _ranked(labels: Sequence[str], logits: Sequence[float], parameters: ClassifyParameters) -> list[Label]:
    """As transformers' text-classification pipeline scores them, the best first."""
    scores = np.array(logits, np.float64)
    function = parameters.function_to_apply or ("softmax" if len(labels) > 1 else "sigmoid")
    if function == "softmax":
        scores = np.exp(scores - np.logaddexp.reduce(scores))
    elif function == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    best = np.argsort(-np.array(logits), kind="stable")[: parameters.top_k]
    return [{"label": labels[at], "score": float(scores[at])} for at in best]


_TEXTS = {
    "The base model": {"inputs": PROMPT},
    "An adapter, and the mean": {"inputs": PROMPT, "parameters": {"adapter_id": "sql", "pooling": "mean"}},
}
_REVIEW = {"inputs": "I loved it", "parameters": {"adapter_id": "sentiment"}}
_REVIEWS = {"inputs": ["I loved it", "Dull"], "parameters": {"adapter_id": "sentiment", "top_k": 1}}
_route = partial(Route, failures=GENERATION_FAILURES)
ROUTES = [
    _route("/embed", embed, "Embed a text", body=EmbedBody, reply=Embedded, examples=_TEXTS),
    _route(
        "/classify",
        classify,
        "Score a classifier's labels",
        body=ClassifyBody,
        reply=list[Label],
        examples={"A review": _REVIEW},
        reply_example=[{"label": "positive", "score": 0.75}, {"label": "negative", "score": 0.25}],
    ),
    _route(
        "/classify_batch",
        classify_batch,
        "The same for several texts",
        body=ClassifyBatchBody,
        reply=list[list[Label]],
        examples={"Two reviews": _REVIEWS},
    ),
]
