"""What the Responses and Messages APIs share: a body that becomes chat's, and a reply in blocks."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from lorikeet_router.api.fields.base import AdapterId, Fields
from lorikeet_router.api.fields.misplaced import refuse_stray_parameter
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.headers import cost_headers, model_headers
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.errors import InvalidRequestError, RequestError
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Request, Token

Json = dict[str, Any]

# Chat's fields that ask for something for which these replies have no place.
_CHAT_ONLY = (
    "n",
    "best_of",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "return_tokens_as_token_ids",
)


class TranslatedBody(Fields):
    """Any field that the dialect lacks is read as chat's, so `seed`, `min_p` and `merged_adapters` work."""

    model: AdapterId = Field("", description="The adapter's id. By default the base model.")
    stream: bool = Field(False, description="Send the reply as server-sent events.")

    def _as_chat(self, translated: Mapping[str, object]) -> ChatBody:
        """Make the chat body. A value of None in `translated` means absent."""
        given = {name: value for name, value in translated.items() if value is not None}
        refuse_foreign({name: value for name, value in self.unknown.items() if name in _CHAT_ONLY}, {})
        strangers = {name: value for name, value in self.unknown.items() if name not in ChatBody.model_fields}
        refuse_stray_parameter(strangers, vars(self), "at the top level")
        for name, value in self.unknown.items():
            if given.get(name, value) != value:
                raise InvalidRequestError(f"`{name}` contradicts this API's own field for it; leave it out")
        return ChatBody.parse(self.unknown | given | {"model": self.model})


def joined(messages: Iterable[Json]) -> list[Json]:
    """Join neighbouring messages of one role, since many templates insist that the roles alternate."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and runs[-1][0]["role"] == message["role"] != "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        {
            **run[0],
            "content": "\n\n".join(one["content"] for one in run if one.get("content")),
            "reasoning": "\n\n".join(one["reasoning"] for one in run if one.get("reasoning")) or None,
            "tool_calls": [call for one in run for call in one.get("tool_calls", ())],
        }
        for run in runs
    ]


def earlier_call(key: str, name: str, arguments: object) -> Json:
    call = {"id": key, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(slots=True)
class Block:
    """One stretch of a reply: the thoughts, the text, or one tool call with its arguments as the text."""

    kind: Literal["thought", "text", "call"]
    index: int
    name: str = ""  # of the called tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Gathers a sequence's tokens into blocks. A subclass words each step as its dialect's events."""

    def __init__(self, exchange: Exchange, body: TranslatedBody, chat: ChatBody) -> None:
        config = exchange.runtime.config
        self._exchange, self._streams, self._chat = exchange, body.stream, chat
        self._model = body.model or config.default_adapter or config.listed_names[0]
        self._blocks: list[Block] = []
        self._generation: Generation

    async def respond(self, request: Request) -> None:
        runtime, reply = self._exchange.runtime, self._exchange.reply
        async with runtime.pipeline.run(request, self._exchange.context) as (self._generation,):
            reply.headers.update(model_headers(runtime, self._generation.adapter, self._chat.characters))
            try:
                if self._streams:
                    async with reply.kept_alive():
                        await self._read()
                else:
                    await self._read()
            except RequestError as error:
                if self._generation.generated_tokens:
                    self._fail(error)
                raise
        if self._blocks:
            self._close(self._blocks[-1])
        document = self._finish()
        if self._streams:
            await reply.end_stream()
        else:
            reply.headers.update(cost_headers(self._generation))
            await reply.long_json(document)

    async def _read(self) -> None:
        async for token in self._generation:
            # The first event waits for the first token, so that an earlier failure gets its real status.
            if self._generation.generated_tokens == 1:
                self._begin()
            self._take(token)
            if not self._generation.has_more:
                await self._exchange.reply.flush()

    def _take(self, token: Token) -> None:
        if token.thought and self._chat.include_reasoning:
            self._add("thought", token.thought)
        if token.text:
            self._add("text", token.text)
        for delta in token.calls:
            self._add("call", delta.arguments, delta.name)

    def _add(self, kind: Literal["thought", "text", "call"], piece: str, name: str | None = None) -> None:
        if name is not None or not self._blocks or self._blocks[-1].kind != kind:
            if self._blocks:
                self._close(self._blocks[-1])
            self._blocks.append(Block(kind, len(self._blocks), name or ""))
            self._open(self._blocks[-1])
        if piece:
            self._blocks[-1].pieces.append(piece)
            self._extend(self._blocks[-1], piece)

    def _send(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._exchange.reply.add_event({"type": kind, **fields}, kind)

    def _fail(self, error: RequestError) -> None:
        """Send what comes before the dialect's error event, in a stream that has begun."""
        return

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _extend(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block) -> None: ...

    @abstractmethod
    def _finish(self) -> Mapping[str, object]:
        """Send the last events, and return the whole reply."""
