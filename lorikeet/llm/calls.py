"""One prompt of a call to `LLM`: its validation as an HTTP body, and its way through the pipeline."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from lorikeet.llm.inputs import LoRARequest, PoolingParams, Tokenization
from lorikeet.llm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    completion_output,
    logprobs_at,
)
from lorikeet_router.adapters.ids import BASE_MODEL, AdapterName
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.api.openai.completions import CompletionsBody
from lorikeet_router.api.openai.embeddings import EmbeddingsBody
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import Pooling, SamplingParams
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.pipeline.pipeline import Pipeline, PoolingRequestOutput
from lorikeet_router.pipeline.request import Chat, Request

Result = TypeVar("Result")


def _context() -> RequestContext:
    return RequestContext("LLM", Caller())


class Call(ABC, Generic[Result]):
    """The work for one prompt. `fields` are its body, without the adapter."""

    def __init__(
        self,
        fields: dict[str, Any],
        adapter: AdapterName | None,
        lora: LoRARequest | None,
        config: RuntimeConfig,
    ) -> None:
        if adapter is not None and adapter.id == BASE_MODEL:
            fields, adapter = fields | {"model": BASE_MODEL}, None
        self.adapter = adapter  # without one, the body chooses between the base model and --adapter-id
        self._lora = lora
        self._config = config
        self._read(fields)

    @abstractmethod
    def _read(self, fields: dict[str, Any]) -> None:
        """Validate the body. Raises InvalidRequestError."""

    async def check(self, pipeline: Pipeline) -> None:
        """Raise what `run` would raise for bad input, without computing anything."""

    @abstractmethod
    async def run(self, pipeline: Pipeline, request_id: str) -> Result: ...


class Generate(Call[RequestOutput]):
    def _read(self, fields: dict[str, Any]) -> None:
        self._top, self._prompt_top = fields.get("logprobs"), fields.get("prompt_logprobs")
        if "messages" in fields:
            logprobs = {"logprobs": self._top is not None, "top_logprobs": self._top}
            request = ChatBody.parse(fields | logprobs).request(self._config)
        else:
            request = CompletionsBody.parse(fields).request(self._config)
        self._request = replace(request, adapter=self.adapter or request.adapter, may_fill_context=True)

    async def check(self, pipeline: Pipeline) -> None:
        async with pipeline.run(self._request, _context()):
            pass  # leaving the block aborts the sequences before their first step

    async def run(self, pipeline: Pipeline, request_id: str) -> RequestOutput:
        request, (prompt,) = self._request, self._request.prompts
        if isinstance(prompt, Chat):
            async with pipeline.tokenize(request, _context()) as tokenized:
                prompt = tokenized.text
        (samples,) = await pipeline.generate(request, _context())
        first, top = samples[0].generation, self._prompt_top
        return RequestOutput(
            request_id=request_id,
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=list(first.prompt),
            prompt_logprobs=None
            if top is None
            else [None, *(logprobs_at(token, top, first.tokenizer) for token in first.prompt_logprobs)],
            outputs=[
                completion_output(index, output, self._top, self._lora)
                for index, output in enumerate(samples[: request.n])
            ],
            lora_request=self._lora,
            num_cached_tokens=first.cached_tokens,
        )


class _Pool(Call[Result]):
    def _read(self, fields: dict[str, Any]) -> None:
        prompt = fields.pop("prompt")
        if unknown := fields.keys() - {*PoolingParams.__annotations__, *Tokenization.__annotations__}:
            known = ", ".join(PoolingParams.__annotations__)
            raise InvalidRequestError(f"pooling has no parameter {min(unknown)!r}; it has {known}")
        activation = {"normalize": fields.pop("use_activation", None)}
        self._body = EmbeddingsBody.parse(fields | activation | {"input": prompt})

    async def _pool(self, pipeline: Pipeline, pooling: Pooling) -> tuple[list[int], PoolingRequestOutput]:
        """Return the prompt's token ids and its vector."""
        request = self._body.request(self._config)
        request = replace(request, pooling=pooling, adapter=self.adapter or request.adapter)
        (prompt,) = request.prompts
        if isinstance(prompt, str):
            text = Request((prompt,), SamplingParams(), adapter=request.adapter, truncate=request.truncate)
            text = replace(text, add_special_tokens=request.add_special_tokens)
            async with pipeline.tokenize(text, _context()) as tokenized:
                prompt = tuple(token_id for token_id, _, _ in tokenized.spans)
        pooled = await pipeline.pool(replace(request, prompts=(prompt,)), _context())
        return list(prompt[-(request.truncate or 0) :]), pooled


class Embed(_Pool[EmbeddingRequestOutput]):
    async def run(self, pipeline: Pipeline, request_id: str) -> EmbeddingRequestOutput:
        ids, pooled = await self._pool(pipeline, self._body.pooling)
        embedding = self._body.embedding(pooled.vectors[0], self._config).tolist()
        return EmbeddingRequestOutput(request_id, ids, EmbeddingOutput(embedding))


class Classify(_Pool[ClassificationRequestOutput]):
    def _read(self, fields: dict[str, Any]) -> None:
        for name in fields.keys() & {"dimensions", "pooling"}:
            raise InvalidRequestError(f"`{name}` is for embeddings; leave it out")
        super()._read(fields)

    async def run(self, pipeline: Pipeline, request_id: str) -> ClassificationRequestOutput:
        ids, pooled = await self._pool(pipeline, "classify")
        scores = np.array(pooled.vectors[0])
        if self._body.normalize:  # a softmax, which for one label against a logit of 0 is the sigmoid
            scores = np.exp(scores - np.logaddexp.reduce(scores if len(scores) > 1 else [*scores, 0]))
        output = ClassificationOutput(scores.tolist(), list(pooled.labels))
        return ClassificationRequestOutput(request_id, ids, output)
