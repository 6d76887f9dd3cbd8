"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from lorikeet_router.api.anthropic.body import CountBody, MessagesBody
from lorikeet_router.api.anthropic.replies import (
    ContentBlock,
    MessageEvent,
    MessageReply,
    MessageUsage,
    StopReason,
    TokenCount,
)
from lorikeet_router.api.http.examples import CITY, MESSAGES
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES
from lorikeet_router.api.openai.translated import Block, BlockWriter, Json, new_id
from lorikeet_router.utils.concurrency import yield_to_loop

_DELTAS = {  # each kind of block's type of delta, and the field that holds the text
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _MessageWriter(BlockWriter):
    def _begin(self) -> None:
        self._send("message_start", message=self._message())

    def _open(self, block: Block) -> None:
        self._send("content_block_start", index=block.index, content_block=_content(block))

    def _extend(self, block: Block, piece: str) -> None:
        kind, field = _DELTAS[block.kind]
        self._send("content_block_delta", index=block.index, delta={"type": kind, field: piece})

    def _close(self, block: Block) -> None:
        self._send("content_block_stop", index=block.index)

    def _finish(self) -> MessageReply:
        message, stop = self._message(), self._generation.stop_reason
        message["stop_reason"] = self._stop_reason()
        message["stop_sequence"] = stop if isinstance(stop, str) else None
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        self._send("message_delta", delta=delta, usage=message["usage"])
        self._send("message_stop")
        return message

    @cached_property
    def _id(self) -> str:
        return new_id("msg")

    def _message(self) -> MessageReply:
        generation = self._generation
        return MessageReply(
            id=self._id,
            type="message",
            role="assistant",
            model=self._model,
            content=list(map(_content, self._blocks)),
            stop_reason=None,
            stop_sequence=None,
            usage=MessageUsage(
                input_tokens=len(generation.prompt) - generation.cached_tokens,
                cache_read_input_tokens=generation.cached_tokens,
                cache_creation_input_tokens=0,
                output_tokens=generation.generated_tokens,
            ),
        )

    def _stop_reason(self) -> StopReason:
        generation = self._generation
        if generation.finish == "length":
            was_cut = generation.max_new_tokens < (
                self._chat.max_completion_tokens or self._chat.max_tokens or 0
            )
            return "model_context_window_exceeded" if was_cut else "max_tokens"
        if isinstance(generation.stop_reason, str):
            return "stop_sequence"
        return "tool_use" if generation.has_tool_calls else "end_turn"


def _content(block: Block) -> ContentBlock:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments: Json = {}
    with suppress(ValueError, RecursionError):  # the call has just begun, or was cut short
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _body_of(exchange: Exchange) -> Json:
    """Keep `x-api-key` from the hub, since a client may fill it with a real key of Anthropic's."""
    key = exchange.http.headers.get("x-api-key", "").strip()
    return {name: value for name, value in exchange.body.items() if (name, value) != ("api_token", key)}


async def create(exchange: Exchange) -> None:
    body = MessagesBody.parse(_body_of(exchange))
    chat = body.as_chat()
    # `max_tokens` is required, so clients send a large one whatever the model's context.
    request = replace(chat.request(exchange.runtime.config, split_thoughts=True), may_fill_context=True)
    await _MessageWriter(exchange, body, chat).respond(request)


async def count_tokens(exchange: Exchange) -> None:
    chat = CountBody.parse(_body_of(exchange)).as_chat()
    request = chat.request(exchange.runtime.config, split_thoughts=True)
    async with exchange.runtime.pipeline.tokenize(request, exchange.context) as tokenized:
        count = 0
        async for _ in yield_to_loop(tokenized.spans):
            count += 1
    await exchange.reply.json(TokenCount(input_tokens=count))


_EXAMPLE = {"messages": MESSAGES, "max_tokens": 48}
_CALL = {"tools": [{"name": "get_weather", "input_schema": CITY}], "tool_choice": {"type": "any"}}
_FAILURES = {**OPENAI_FAILURES, 400: "The body is not JSON, or has a bad field or too long a prompt"}
ROUTES = [
    Route(
        "/v1/messages",
        create,
        "Answer a conversation",
        body=MessagesBody,
        reply=MessageReply,
        event=MessageEvent,
        examples={
            "An adapter": _EXAMPLE | {"model": "pirate", "system": "Be brief."},
            "A streamed tool call": _EXAMPLE | _CALL | {"stream": True},
        },
        failures=_FAILURES,
    ),
    Route(
        "/v1/messages/count_tokens",
        count_tokens,
        "Count a conversation's tokens",
        body=CountBody,
        reply=TokenCount,
        examples={"A conversation": {"messages": MESSAGES}},
        failures=_FAILURES,
    ),
]
