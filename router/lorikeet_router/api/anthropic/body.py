"""The body of /v1/messages, and its translation to a chat completion's."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lorikeet_router.api.fields.base import Count, Fields, Positive, Text
from lorikeet_router.api.fields.messages import is_media, media_refusal
from lorikeet_router.api.fields.tools import MOST_TOOLS, ToolName
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.api.openai.translated import Json, TranslatedBody, earlier_call, joined
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Effort

_NEEDS_STATE = ("container", "mcp_servers", "thread", "resumption", "compaction", "fallbacks")
# Claude Code sends this edit, which removes nothing.
_KEEP_THOUGHTS = {"type": "clear_thinking_20251015", "keep": "all"}


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = Field(
        description="A string, or text, thinking, tool_use and tool_result blocks."
    )


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field([])
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_anthropics_own(cls, tool: object) -> object:
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            raise ValueError(
                f"is Anthropic's own tool {str(tool['type'])[:40]!r}; send only tools with an `input_schema`"
            )
        return tool

    def as_chat(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return {"function": function | examples, "strict": self.strict}


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> object:
        return {"any": "required", "tool": {"name": self.name}}.get(self.type, self.type)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = Field(None, description="The thoughts are closed after this many tokens.")
    display: Literal["summarized", "omitted"] = Field("summarized", description="They are never shortened.")


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name in self.unknown:
            raise ValueError(f"has no field {name[:40]!r}; its fields are effort and format")
        return self


class CountBody(TranslatedBody):
    messages: Annotated[list[InputMessage], Field(min_length=1, fail_fast=True)] = Field(
        description="A last message of the assistant's is continued."
    )
    system: str | list[Json] = ""
    max_tokens: Positive | None = Field(None, description="The answer also ends where the context does.")
    stop_sequences: Annotated[list[Text], Field(fail_fast=True)] = Field([])
    temperature: float | None = Field(None, ge=0, description="0 is greedy. By default 1.")
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: Count | None = None
    tools: list[ClientTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = Field(None, description="By default as the chat template has it.")
    output_config: OutputConfig = OutputConfig.model_validate({})
    output_format: OutputFormat | None = Field(None, description="The older place of `output_config.format`.")

    def as_chat(self) -> ChatBody:
        self._refuse_state()
        messages = [{"role": "system", "content": system}] if (system := _text(self.system, "system")) else []
        for at, message in enumerate(self.messages):
            messages += _messages(message, f"messages.{at}.content")
        wanted, thinking = self.output_config.format or self.output_format, self.thinking
        translated = {
            "messages": joined(messages),
            "continue_final_message": self.messages[-1].role == "assistant" or None,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": wanted and {"type": "json_schema", "schema": wanted.schema_},
            "reasoning_effort": self._effort,
            "thinking_token_budget": thinking and thinking.budget_tokens,
            "include_reasoning": thinking and thinking.display != "omitted",
        }
        return self._as_chat(translated)

    @property
    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "high"

    def _refuse_state(self) -> None:
        for name in _NEEDS_STATE:
            if self.unknown.get(name):
                raise InvalidRequestError(f"`{name}` needs Anthropic's servers; leave it out")
        if self.unknown.get("context_management", {}) not in ({}, {"edits": []}, {"edits": [_KEEP_THOUGHTS]}):
            raise InvalidRequestError("`context_management` is not supported; shorten `messages` yourself")


class MessagesBody(CountBody):
    max_tokens: Positive = Field(description="The answer also ends where the context does.")


def _messages(message: InputMessage, field: str) -> Iterator[Json]:
    """Yield a chat message for each block."""
    role = message.role
    if isinstance(message.content, str) or not message.content:
        yield {"role": role, "content": message.content or ""}
        return
    for at, block in enumerate(message.content):
        match role, block:
            case _, {"type": "text", "text": str(text)}:
                yield {"role": role, "content": text}
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                yield {"role": role, "reasoning": thought}
            case "assistant", {"type": "redacted_thinking"}:  # only Anthropic's models can read it
                yield {"role": role}
            case "assistant", {
                "type": "tool_use",
                "id": str(key),
                "name": str(name),
                "input": dict(arguments),
            }:
                yield earlier_call(key, name, arguments)
            case "user", {"type": "tool_result", "tool_use_id": str(key)}:
                result = _text(block.get("content") or "", f"{field}.{at}.content")
                result = f"Error: {result}" if block.get("is_error") else result
                yield {"role": "tool", "tool_call_id": key, "content": result}
            case _:
                raise InvalidRequestError(
                    f"`{field}.{at}`, of the type {str(block.get('type'))[:40]!r}, is incomplete or not "
                    "supported; send text, the assistant's thinking and tool_use, or the user's tool_result"
                )


def _text(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for at, block in enumerate(content if isinstance(content, list) else [None]):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if is_media(kind):
                raise media_refusal(f"{field}.{at}", kind)
            case _:
                raise InvalidRequestError(f"`{field}.{at}` must be a text block; only text is served")
    return "\n\n".join(texts)
