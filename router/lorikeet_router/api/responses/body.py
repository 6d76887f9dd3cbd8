"""The body of /v1/responses, and its translation to a chat completion's."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from lorikeet_router.api.fields.base import Count, Fields, Positive
from lorikeet_router.api.fields.messages import read_arguments, text_of
from lorikeet_router.api.fields.tools import MOST_TOOLS
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.api.openai.translated import Json, TranslatedBody, earlier_call, joined
from lorikeet_router.errors import InvalidRequestError, ToolError
from lorikeet_router.pipeline.request import Effort

_WHOLE_CONVERSATION = "send the whole conversation in `input`"
_NEEDS_STATE = {  # with the remedy
    "previous_response_id": _WHOLE_CONVERSATION,
    "conversation": _WHOLE_CONVERSATION,
    "background": "use `stream` for a long answer",
    "prompt": "send its text in `instructions` and `input`",
    "context_management": "shorten `input` yourself",
}
_LOGPROBS = "message.output_text.logprobs"


class Reasoning(Fields):
    """No summary is made: the reply holds the whole thoughts."""

    effort: Effort | None = Field(None, description="`none` turns thinking off, any other on.")


class TextFormat(Fields):
    """The schema is always enforced, and the model is shown none of it."""

    name: str = ""
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")

    def as_chat(self) -> Json:
        if self.type == "json_schema" and self.schema_ is None:
            raise InvalidRequestError("`text.format.schema` is required with the type 'json_schema'")
        return {"type": self.type, "schema": self.schema_}


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Literal["medium"] = "medium"


class Function(NamedTuple):
    tool: Json  # as it was sent
    namespace: str | None


class ResponsesBody(TranslatedBody):
    input: str | Annotated[list[Json], Field(min_length=1)] = Field(
        description="What the user says, or message, reasoning, function_call and function_call_output items."
    )
    instructions: str | None = Field(None, description="A system message in front of `input`.")
    max_output_tokens: Positive | None = Field(
        None, description="With the thoughts. By default all that fit."
    )
    temperature: float | None = Field(None, ge=0, description="0 is greedy. By default 1.")
    top_p: float | None = Field(None, gt=0, le=1)
    tools: list[Json] = Field([], max_length=MOST_TOOLS, description="Functions, and namespaces of them.")
    tool_choice: Literal["auto", "required", "none"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning.model_validate({})
    include: list[str] = Field([], description=f"`{_LOGPROBS}` asks for logprobs. Others add nothing.")
    top_logprobs: Count = Field(0, description="Report this many likeliest tokens beside each.")
    truncation: Literal["disabled"] = "disabled"
    store: bool = Field(False, description="Nothing is stored either way.")
    metadata: dict[str, str] = Field({}, description="It is repeated in the reply.")

    def as_chat(self) -> ChatBody:
        for name, remedy in _NEEDS_STATE.items():
            if self.unknown.get(name):
                raise InvalidRequestError(f"`{name}` needs state, and the server keeps none; {remedy}")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += [_message(item, f"input.{at}") for at, item in enumerate(items)]
        translated = {
            "messages": joined(messages),
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [_chat_tool(name, function.tool) for name, function in self._functions()],
            "tool_choice": _chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format and self.text.format.as_chat(),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
        }
        return self._as_chat(translated)

    @cached_property
    def functions(self) -> dict[str, Function]:
        """The functions, by the names that the model knows them under."""
        return dict(self._functions())

    @property
    def offered_tools(self) -> list[Json]:
        return [tool for tool in self.tools if not _searches_cache(tool)]

    def _functions(self) -> Iterator[tuple[str, Function]]:
        for at, tool in enumerate(self.tools):
            members: list[Any] = [] if _searches_cache(tool) else [tool]
            namespace = None
            if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
                members, namespace = tool["tools"], str(tool.get("name") or "")
            for member in members:
                match member:
                    case {"type": "function", "name": str(name)}:
                        yield _qualified(namespace, name), Function(member, namespace)
                    case _:
                        kind = member.get("type") if isinstance(member, dict) else None
                        raise ToolError(
                            f"`tools.{at}` has a tool of the type {str(kind)[:40]!r} that is incomplete "
                            'or not supported; send {"type": "function", "name": ..., "parameters": ...}'
                        )


def _searches_cache(tool: Json) -> bool:
    """Codex always offers a search of OpenAI's own cache. It is left out, as the reply's `tools` shows."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _qualified(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _chat_tool(name: str, tool: Json) -> Json:
    known = {field: tool.get(field) for field in ("description", "parameters", "strict")}
    # Chat's check of these finds a schema that was put under another name.
    others = {field: value for field, value in tool.items() if field not in ("type", "name", *known)}
    return others | {"function": {"name": name, **known}}


def _chat_choice(choice: str | Json) -> object:
    match choice:
        case str():
            return choice
        case {"type": "function", "name": str(name)}:
            return {"name": _qualified(choice.get("namespace"), name)}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    raise ToolError('`tool_choice` must be "auto", "required", "none" or {"type": "function", "name": ...}')


def _message(item: Json, field: str) -> Json:
    match item.get("type") or ("message" if "role" in item else "item_reference"), item:
        case "message", {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return {
                "role": role.replace("developer", "system"),
                "content": text_of(content, f"{field}.content"),
            }
        case "reasoning", _:
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "reasoning": text_of(parts, f"{field}.content")}
        case "function_call", {"call_id": str(key), "name": str(name), "arguments": arguments}:
            name = _qualified(item.get("namespace"), name)
            return earlier_call(key, name, read_arguments(arguments, f"{field}.arguments"))
        case "function_call_output", {"call_id": str(key), "output": output}:
            return {"role": "tool", "tool_call_id": key, "content": text_of(output, f"{field}.output")}
        case "item_reference", {"id": _}:
            raise InvalidRequestError(
                f"`{field}` refers to a stored item, and the server keeps none; "
                'send the item itself, with "store": false'
            )
    raise InvalidRequestError(
        f"`{field}`, of the type {str(item.get('type', 'message'))[:40]!r}, is incomplete or not supported; "
        "send message, reasoning, function_call and function_call_output items"
    )
