"""OpenAI's /v1/responses."""

import itertools
import time

from lorikeet_router.api.http.examples import CITY, MESSAGES
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.chat import ChatBody, token_logprobs
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES
from lorikeet_router.api.openai.translated import Block, BlockWriter, Json, new_id
from lorikeet_router.api.responses.body import ResponsesBody
from lorikeet_router.api.responses.replies import ResponseEvent, ResponseReply, Status
from lorikeet_router.errors import RequestError
from lorikeet_router.pipeline.request import Token

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _ResponseWriter(BlockWriter):
    def __init__(self, exchange: Exchange, body: ResponsesBody, chat: ChatBody) -> None:
        super().__init__(exchange, body, chat)
        self._body = body
        self._id, self._created_at = new_id("resp"), int(time.time())
        self._numbers = itertools.count()
        self._items: list[Json] = []  # the finished ones
        self._logprobs: list[Json] = []  # of the answer's tokens
        self._reported = 0  # how many of them belong to text that has been sent
        self._reasoning_tokens = 0

    def _take(self, token: Token) -> None:
        is_thought = self._generation.reasoning_tokens > self._reasoning_tokens
        self._reasoning_tokens = self._generation.reasoning_tokens
        if is_thought:
            self._logprobs.clear()  # an opening tag's first tokens look like an answer's
        elif self._chat.logprobs and not token.special:
            self._logprobs.append(_with_bytes(token_logprobs(self._generation.tokenizer, token)))
        super()._take(token)

    def _begin(self) -> None:
        self._event("created", response=self._response("in_progress"))
        self._event("in_progress", response=self._response("in_progress"))

    def _open(self, block: Block) -> None:
        self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._event("content_part.added", **_place(block), part=self._part(block))

    def _extend(self, block: Block, piece: str) -> None:
        fields = _place(block)
        if block.kind == "text":
            fields["logprobs"], self._reported = self._logprobs[self._reported :], len(self._logprobs)
        self._event(f"{_EVENTS[block.kind]}.delta", **fields, delta=piece)

    def _close(self, block: Block) -> None:
        if block.kind == "call":
            self._event("function_call_arguments.done", **_place(block), arguments=block.text)
        else:
            part = self._part(block)
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._event(f"{_EVENTS[block.kind]}.done", **_place(block), **whole)
            self._event("content_part.done", **_place(block), part=part)
        self._items.append(self._item(block, self._status))
        self._event("output_item.done", output_index=block.index, item=self._items[-1])

    def _finish(self) -> Json:
        generation, response = self._generation, self._response(self._status)
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": len(generation.prompt),
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": len(generation.prompt) + generation.generated_tokens,
        }
        self._event(self._status, response=response)
        return response

    def _fail(self, error: RequestError) -> None:
        details = {"code": "server_error", "message": self._exchange.dialect.failure(error).message}
        self._event("failed", response=self._response("failed") | {"error": details})

    @property
    def _status(self) -> Status:
        return "incomplete" if self._generation.finish == "length" else "completed"

    def _event(self, kind: str, **fields: object) -> None:
        self._send(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs[: self._reported]
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, status: Status) -> Json:
        item = {"id": _place(block)["item_id"], "status": status}
        if block.kind == "call":
            tool, namespace = self._body.functions[block.name]
            call = {"call_id": f"call_{block.id}", "name": tool["name"], "arguments": block.text}
            return {"type": "function_call", **item, **call} | ({"namespace": namespace} if namespace else {})
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _response(self, status: Status) -> Json:
        body = self._body
        repeated = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._items),
            "usage": None,
            "store": False,
            **{name: getattr(body, name) for name in repeated},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "temperature": self._chat.temperature,
            "text": {"format": {"type": "text"}} | body.text.model_dump(by_alias=True, exclude_unset=True),
            "tools": body.offered_tools,
            "top_p": self._chat.top_p,
        }


def _place(block: Block) -> Json:
    place = {"item_id": f"{_ID_PREFIXES[block.kind]}_{block.id}", "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _with_bytes(entry: Json) -> Json:
    """Unlike chat's, this API's `bytes` is never null."""
    for one in (entry, *entry["top_logprobs"]):
        one["bytes"] = one["bytes"] or []
    return entry


async def create(exchange: Exchange) -> None:
    body = ResponsesBody.parse(exchange.body)
    chat = body.as_chat()
    await _ResponseWriter(exchange, body, chat).respond(
        chat.request(exchange.runtime.config, split_thoughts=True)
    )


_EXAMPLE = {"input": MESSAGES[0]["content"], "max_output_tokens": 48}
_CALL = {
    "tools": [{"type": "function", "name": "get_weather", "parameters": CITY}],
    "tool_choice": "required",
}
ROUTES = [
    Route(
        "/v1/responses",
        create,
        "Answer a conversation, in the Responses API",
        body=ResponsesBody,
        reply=ResponseReply,
        event=ResponseEvent,
        examples={
            "An adapter, with logprobs": _EXAMPLE | {"model": "pirate", "top_logprobs": 2},
            "A JSON schema": _EXAMPLE
            | {"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}},
            "A streamed tool call": _EXAMPLE | _CALL | {"stream": True},
        },
        failures=OPENAI_FAILURES,
    )
]
