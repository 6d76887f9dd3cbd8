"""What OpenAI's two routes share: all of a reply but the content of its choices."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from lorikeet_router.api.exchange import Reply
from lorikeet_router.api.headers import compute_headers, cost_headers, model_headers
from lorikeet_router.api.openai_body import OpenAiBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.generation import Generation
from lorikeet_router.pipeline import Pipeline
from lorikeet_router.request import FinishReason, Token
from lorikeet_router.text.tokenizer import Tokenizer

Json = dict[str, object]
T = TypeVar("T")
Body = TypeVar("Body", bound=OpenAiBody)

_FINISH_REASONS: dict[FinishReason | None, str | None] = {
    None: None,
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
}


class OpenAiRoute(ABC, Generic[Body]):
    _body: type[Body]
    _id_prefix: ClassVar[str]
    _object: ClassVar[str]
    _streamed_object: ClassVar[str]

    def __init__(self, config: RouterConfig, device: str, pipeline: Pipeline) -> None:
        self._config = config
        self._device = device
        self._pipeline = pipeline

    async def complete(self, raw: dict[str, Any], reply: Reply) -> None:
        body = self._body.parse(raw)
        envelope: Json = {
            "id": f"{self._id_prefix}-{uuid.uuid4().hex}",
            "object": self._streamed_object if body.stream else self._object,
            "created": int(time.time()),
            "model": body.model or self._config.default_adapter or self._config.listed_names[0],
            "system_fingerprint": f"lorikeet-{self._config.version}",
        }
        await (self._stream if body.stream else self._answer)(body, envelope, reply)

    async def _answer(self, body: Body, envelope: Json, reply: Reply) -> None:
        async def collect(index: int, generation: Generation) -> Json:
            return self._choice(body, index, generation, [token async for token in generation])

        async with self._pipeline.run(body.requests(self._config)) as generations:
            self._announce(body, generations[0], reply)
            choices = await _side_by_side([collect(*numbered) for numbered in enumerate(generations)])
        if len(generations) == 1:
            reply.headers.update(cost_headers(generations[0]))
        await reply.json(envelope | {"choices": choices, "usage": _usage(generations)})

    async def _stream(self, body: Body, envelope: Json, reply: Reply) -> None:
        include_usage = body.stream_options.include_usage
        if include_usage:
            envelope = envelope | {"usage": None}

        async def forward(index: int, generation: Generation) -> None:
            async for token in generation:
                reply.add_event(envelope | {"choices": [self._choice(body, index, generation, [token])]})
                if not generation.has_more:
                    await reply.flush()

        async with self._pipeline.run(body.requests(self._config)) as generations, reply.kept_alive():
            self._announce(body, generations[0], reply)
            await _side_by_side([forward(*numbered) for numbered in enumerate(generations)])
        if include_usage:
            reply.add_event(envelope | {"choices": [], "usage": _usage(generations)})
        await reply.end_stream(b"data: [DONE]\n\n")

    def _announce(self, body: Body, generation: Generation, reply: Reply) -> None:
        reply.headers.update(model_headers(self._config.model_id, generation))
        reply.headers.update(compute_headers(self._device, body.characters))

    def _choice(self, body: Body, index: int, generation: Generation, tokens: list[Token]) -> Json:
        """A whole choice, or a stream's next part of one."""
        is_first = generation.generated_tokens == len(tokens)
        choice = self._content(body, generation.tokenizer, tokens, is_first)
        choice["index"] = index
        choice["finish_reason"] = _FINISH_REASONS[tokens[-1].finish]
        if body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if is_first:  # a stream says it only once
                choice["prompt_token_ids"] = generation.prompt
        return choice

    @abstractmethod
    def _content(self, body: Body, tokenizer: Tokenizer, tokens: list[Token], is_first: bool) -> Json:
        """The text and the logprobs of these tokens, in the route's shape."""


def _usage(generations: Sequence[Generation]) -> Json:
    prompt = sum(len(generation.prompt) for generation in generations)
    completion = sum(generation.generated_tokens for generation in generations)
    cached = sum(generation.cached_tokens for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def _side_by_side(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure stops the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
