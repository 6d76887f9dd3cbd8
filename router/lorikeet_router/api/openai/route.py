"""What OpenAI's two routes share: all of a reply but the content of its choices."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Generic, TypeVar

from lorikeet_router.api.http.exchange import Reply
from lorikeet_router.api.http.headers import compute_headers, cost_headers, model_headers
from lorikeet_router.api.openai.body import OpenAiBody
from lorikeet_router.api.openai.choice import Choice, Json
from lorikeet_router.config import RouterConfig
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.pipeline import Pipeline
from lorikeet_router.pipeline.request import Request
from lorikeet_router.utils.concurrency import gather

Body = TypeVar("Body", bound=OpenAiBody)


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
        for_tgis_client = _is_tgis_client(raw, reply.user_agent)
        # It reads a stream without a look at the status, and would take a refusal for an empty answer.
        reply.fails_in_stream = for_tgis_client and raw.get("stream") is True
        body = self._body.parse(raw)
        envelope: Json = {
            "id": f"{self._id_prefix}-{uuid.uuid4().hex}",
            "object": self._streamed_object if body.stream else self._object,
            "created": int(time.time()),
            "model": body.model or self._config.default_adapter or self._config.listed_names[0],
            "system_fingerprint": f"lorikeet-{self._config.version}",
        }
        if body.stream:
            await self._stream(body, envelope, reply, for_tgis_client)
        else:
            await self._answer(body, envelope, reply)

    @abstractmethod
    async def _choice(self, body: Body, request: Request, generation: Generation) -> Choice: ...

    async def _answer(self, body: Body, envelope: Json, reply: Reply) -> None:
        async def finish(choice: Choice) -> None:
            async for _ in choice.advance():
                pass

        async with self._run(body, reply) as samples:
            await gather([finish(choice) for choice in samples])
        if len(samples) == 1:
            reply.headers.update(cost_headers(samples[0].generation))
        kept = []
        for start in range(0, len(samples), body.samples):
            group = samples[start : start + body.samples]
            if body.samples > body.n:
                group.sort(key=lambda choice: -choice.mean_logprob)
            kept += group[: body.n]
        choices = (choice.take(index) for index, choice in enumerate(kept))
        await reply.long_json(envelope | {"choices": choices, "usage": _usage(samples, body.samples)})

    async def _stream(self, body: Body, envelope: Json, reply: Reply, for_tgis_client: bool) -> None:
        options = body.stream_options
        if options.include_usage:
            envelope = envelope | {"usage": None}

        async def forward(index: int, choice: Choice) -> None:
            async for _ in choice.advance():
                part = choice.take(index)
                usage = {"usage": _usage([choice], 1)} if options.continuous_usage_stats else {}
                for one in _with_single_calls(part) if for_tgis_client else [part]:
                    reply.add_event(envelope | {"choices": [one]} | usage)
                if not choice.generation.has_more:
                    await reply.flush()

        async with self._run(body, reply) as choices, reply.kept_alive():
            await gather([forward(*numbered) for numbered in enumerate(choices)])
        if options.include_usage:
            reply.add_event(envelope | {"choices": [], "usage": _usage(choices, body.samples)})
        await reply.end_stream(b"" if for_tgis_client else b"data: [DONE]\n\n")

    @asynccontextmanager
    async def _run(self, body: Body, reply: Reply) -> AsyncIterator[list[Choice]]:
        requests = body.requests(self._config)
        async with self._pipeline.run(requests, reply.record) as generations:
            reply.headers.update(model_headers(self._config.model_id, generations[0]))
            reply.headers.update(compute_headers(self._device, body.characters))
            yield [await self._choice(body, *pair) for pair in zip(requests, generations, strict=True)]


def _usage(samples: Sequence[Choice], per_prompt: int) -> Json:
    """As at OpenAI, a prompt counts once however many answers it gets."""
    firsts = [choice.generation for choice in samples[::per_prompt]]
    prompt = sum(len(generation.prompt) for generation in firsts)
    completion = sum(choice.completion_tokens for choice in samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in firsts)},
    }


def _is_tgis_client(raw: dict[str, Any], user_agent: str) -> bool:
    """The package `text-generation`, which crashes on `[DONE]` and on a list of calls in a chunk."""
    sends_as_it_does = raw.get("model") == "tgi" and raw.get("logit_bias", {}) is None
    return sends_as_it_does and ("python-requests" in user_agent or "aiohttp" in user_agent)


def _with_single_calls(part: dict[str, Any]) -> list[Json]:
    if not (calls := part.get("delta", {}).get("tool_calls")):
        return [part]
    *earlier, last = [part | {"delta": part["delta"] | {"tool_calls": call}} for call in calls]
    return [*(one | {"finish_reason": None, "logprobs": None} for one in earlier), last]
