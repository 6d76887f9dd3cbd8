"""The routes that turn a whole text into one vector: an embedding, or a classifier's scores."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.exchange import Reply
from lorikeet_router.api.http.headers import compute_headers, pooling_headers
from lorikeet_router.api.tgi.pooling_body import (
    ClassifyBatchBody,
    ClassifyBody,
    ClassifyParameters,
    EmbedBody,
    EmbeddingOptions,
    EmbeddingsBody,
)
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import GenerationError, InvalidRequestError
from lorikeet_router.pipeline.pipeline import Pipeline, PoolingOutput
from lorikeet_router.pipeline.request import PoolRequest
from lorikeet_router.utils.concurrency import yield_to_loop


class Embedded(TypedDict):
    embeddings: list[float]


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


class Label(TypedDict):
    label: str
    score: float


class PoolingRoutes:
    def __init__(self, config: RouterConfig, device: str, pipeline: Pipeline) -> None:
        self._config = config
        self._device = device
        self._pipeline = pipeline

    async def embed(self, raw: dict[str, Any], reply: Reply) -> None:
        body = EmbedBody.parse(raw)
        (vector,) = (await self._pool(body.request(self._config), reply)).vectors
        await reply.json(Embedded(embeddings=self._embedding(vector, body.parameters).tolist()))

    async def embeddings(self, raw: dict[str, Any], reply: Reply) -> None:
        body, config = EmbeddingsBody.parse(raw), self._config
        pooled = await self._pool(body.request(config), reply)
        vectors = [self._embedding(vector, body) async for vector in yield_to_loop(pooled.vectors)]

        def data() -> Iterator[Embedding]:
            for index, numbers in enumerate(vectors):
                shown = numbers.tolist() if body.encoding_format == "float" else _base64(numbers)
                yield {"object": "embedding", "index": index, "embedding": shown}

        model = pooled.adapter.id if pooled.adapter else body.model or config.listed_names[0]
        usage = EmbeddingUsage(prompt_tokens=pooled.prompt_tokens, total_tokens=pooled.prompt_tokens)
        await reply.long_json(
            {"object": "list", "model": model, "data": data(), "embeddings": data(), "usage": usage}
        )

    async def classify(self, raw: dict[str, Any], reply: Reply) -> None:
        body = ClassifyBody.parse(raw)
        pooled = await self._pool(body.request([body.inputs], self._config), reply)
        await reply.json(_ranked(pooled.labels, pooled.vectors[0], body.parameters))

    async def classify_batch(self, raw: dict[str, Any], reply: Reply) -> None:
        body = ClassifyBatchBody.parse(raw)
        pooled = await self._pool(body.request(body.inputs, self._config), reply)
        await reply.long_json(
            [
                _ranked(pooled.labels, logits, body.parameters)
                async for logits in yield_to_loop(pooled.vectors)
            ]
        )

    async def _pool(self, request: PoolRequest, reply: Reply) -> PoolingOutput:
        try:
            pooled = await self._pipeline.pool(request, reply.record)
        except GenerationError as error:
            work = "classification" if request.pooling == "classify" else "embedding"
            raise StatusError(500, f"{work}_failure", f"Request failed during {work}: {error}") from error
        characters = sum(len(prompt) for prompt in request.prompts if isinstance(prompt, str))
        reply.headers.update(compute_headers(self._device, characters))
        reply.headers.update(pooling_headers(self._config.model_id, pooled))
        return pooled

    def _embedding(self, vector: Sequence[float], options: EmbeddingOptions) -> NDArray[np.float32]:
        kept = options.dimensions or self._config.embedding_dim or len(vector)
        if kept > len(vector):
            name = "`dimensions`" if options.dimensions else "--embedding-dim, the default of `dimensions`,"
            raise InvalidRequestError(f"{name} may be at most {len(vector)} for this model, and is {kept}")
        numbers = np.array(vector[:kept], np.float64)
        if options.normalize and (length := np.linalg.norm(numbers)) > 0:
            numbers /= length
        return numbers.astype(np.float32)


def _base64(numbers: NDArray[np.float32]) -> str:
    return base64.b64encode(numbers.astype("<f4").tobytes()).decode()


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
