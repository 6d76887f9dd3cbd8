"""OpenAI's /v1/chat/completions."""

import secrets
import string
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, model_validator

from lorikeet_router.api.fields.base import Count
from lorikeet_router.api.fields.messages import MessageShape, read_messages
from lorikeet_router.api.fields.tools import ToolFields
from lorikeet_router.api.http.examples import CITY, MESSAGES
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.choices import ChoiceWriter, Json, OpenAiBody, respond
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES
from lorikeet_router.api.openai.replies import ChatChunk, ChatCompletion
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Chat, Effort, Message, Request, Token, ToolCallDelta
from lorikeet_router.text.tokenizer import Tokenizer

_EXAMPLE: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}
_Shape = Annotated[list[MessageShape], Field(min_length=1)]


class ChatBody(OpenAiBody, ToolFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    messages: Annotated[tuple[Message, ...], PlainValidator(read_messages, json_schema_input_type=_Shape)]
    logprobs: bool = Field(False, description="Report each token's logprob.")
    top_logprobs: Count = Field(0, description="With `logprobs`, this many likeliest tokens beside each.")
    add_generation_prompt: bool = Field(True, description="Have the template open the assistant's turn.")
    continue_final_message: bool = Field(False, description="Continue the last message, not answer it.")
    reasoning_effort: Effort | None = Field(None, description="`none` turns thinking off, any other on.")
    thinking_token_budget: int = Field(-1, ge=-1, description="Close the thoughts after this many tokens.")
    include_reasoning: bool = Field(True, description="Whether the reply holds the thoughts.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    guideline: str = Field("", description="For a chat template that has this variable, as ShieldGemma's.")

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        implied = {"apply_chat_template": True, "best_of": self.n}
        self._refuse_ignored("beside `messages`", implied)
        if self.unknown.get("prompt"):
            raise InvalidRequestError("`prompt` would be ignored here; post it to /v1/completions")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError('`top_logprobs` would be ignored; send "logprobs": true with it')
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                raise InvalidRequestError(
                    "`continue_final_message` and `add_generation_prompt` are both true; keep one"
                )
            if "tool_calls" in self.messages[-1]:
                raise InvalidRequestError(
                    "a last message with tool calls can't be continued; add their results"
                )
        for name in ("messages", "add_generation_prompt", "continue_final_message", "tools", "documents"):
            if name in self.chat_template_kwargs:
                raise InvalidRequestError(f"`chat_template_kwargs` can't set `{name}`; leave it out there")
        return self

    @property
    def characters(self) -> int:
        return sum(len(str(message["content"])) for message in self.messages)

    def request(self, config: RuntimeConfig, split_thoughts: bool = False) -> Request:
        """`split_thoughts` is for the dialects that have a place for thoughts without --reasoning-parser."""
        split_thoughts |= config.generation.reasoning_parser not in (None, "none")
        for name in (
            () if split_thoughts else ("reasoning_effort", "thinking_token_budget", "include_reasoning")
        ):
            if getattr(self, name) != ChatBody.model_fields[name].default:
                raise InvalidRequestError(
                    f"`{name}` needs a server with --reasoning-parser; "
                    "without one, use `chat_template_kwargs` instead"
                )
        variables = self.chat_template_kwargs | ({"guideline": self.guideline} if self.guideline else {})
        budget = None if self.thinking_token_budget < 0 else self.thinking_token_budget
        if (effort := self.reasoning_effort) is not None:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort} | variables
            if not variables["enable_thinking"]:
                budget = 0  # some templates have no switch, and always open the thoughts
        request = self._request(config, (), self.top_logprobs)
        chat = Chat(
            self.messages,
            self.add_generation_prompt and not self.continue_final_message,
            variables,
            self.offered_tools(request.grammar),
            self.continue_final_message,
            split_thoughts,
            budget,
        )
        return replace(request, prompts=(chat,))


class _ChatWriter(ChoiceWriter[ChatBody]):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _shows_more_than_text(self) -> bool:
        return self._body.logprobs

    def _content(self, tokens: list[Token]) -> Json:
        message: Json = {"content": "".join([token.text for token in tokens])}
        if (thought := "".join([token.thought for token in tokens])) and self._body.include_reasoning:
            message |= {"reasoning": thought, "reasoning_content": thought}  # clients read one or the other
        if self._generation.has_tool_calls:
            message["content"] = message["content"] or None
            by_call: dict[int, list[ToolCallDelta]] = {}
            for delta in (delta for token in tokens for delta in token.calls):
                by_call.setdefault(delta.position, []).append(delta)
            if by_call:
                message["tool_calls"] = [self._call(deltas) for deltas in by_call.values()]
        # OpenAI's client would join the roles of all chunks into one word. TGI's needs these in each.
        if self._is_first or self._body.model == "tgi":
            message = {"role": "assistant", "tool_calls": None} | message
        logprobs = None
        if self._body.logprobs:
            tokenizer = self._generation.tokenizer
            logprobs = {"content": [token_logprobs(tokenizer, token, self._label) for token in tokens]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _call(self, deltas: list[ToolCallDelta]) -> Json:
        position, name, _ = deltas[0]
        function = {"arguments": "".join([delta.arguments for delta in deltas])}
        call: Json = {"index": position} if self._body.stream else {}
        if name is not None:
            return call | {"id": _call_id(), "type": "function", "function": {"name": name} | function}
        if self._body.model == "tgi":  # its client needs every field in each chunk
            return call | {"id": "", "type": "function", "function": {"name": None, **function}}
        return call | {"function": function}


def _call_id() -> str:
    """Make an id of nine letters and digits, which Mistral's templates insist on in later turns."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def token_logprobs(tokenizer: Tokenizer, token: Token, label: Callable[[int], str] | None = None) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        raw = tokenizer.bytes_of(token_id)
        return {"token": (label or tokenizer.label)(token_id), "logprob": logprob, "bytes": list(raw) or None}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.top]}


async def complete(exchange: Exchange) -> None:
    await respond(exchange, ChatBody, _ChatWriter)


def _example(**fields: object) -> dict[str, object]:
    return {"messages": MESSAGES, "max_tokens": 48, **fields}


_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
EXAMPLES = {
    "The base model": _example(),
    "An adapter, with logprobs": _example(model="pirate", logprobs=True, top_logprobs=2),
    "A stream": _example(stream=True, stream_options={"include_usage": True}),
    "A JSON schema": _example(response_format=_FORMAT),
    "A tool call": _example(tools=_TOOLS, tool_choice="required"),
    "A streamed tool call": _example(tools=_TOOLS, tool_choice="required", stream=True),
}
ROUTES = [
    Route(
        "/v1/chat/completions",
        complete,
        "Answer a conversation",
        body=ChatBody,
        reply=ChatCompletion,
        event=ChatChunk,
        examples=EXAMPLES,
        failures=OPENAI_FAILURES,
    )
]
