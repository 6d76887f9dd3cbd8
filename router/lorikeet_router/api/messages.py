"""A conversation as clients send it, to the messages that a chat template reads."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.request import Message

# Templates skip a role that they don't know, so no other may reach them.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_UNSUPPORTED = ("audio", "function_call", "images")
_ROLE_OF_FIELD = {"tool_calls": "assistant", "tool_call_id": "tool"}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class CalledFunction(TypedDict):
    """`arguments` is a JSON object, or a string that holds one."""

    name: str
    arguments: NotRequired[str | dict[str, Any]]


class EarlierCall(TypedDict):
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class MessageShape(TypedDict):
    """`content` may be missing only beside `tool_calls`. Any other field goes to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart] | None]
    tool_calls: NotRequired[list[EarlierCall] | None]
    tool_call_id: NotRequired[str | None]


def read_messages(value: object, field: str = "messages") -> tuple[Message, ...]:
    if not isinstance(value, list) or not value:
        raise InvalidRequestError(f"`{field}` must be a list of one or more messages")
    return tuple(_message(item, f"{field}.{at}") for at, item in enumerate(value))


def messages_in_text(inputs: str) -> tuple[Message, ...]:
    """LoRAX's `inputs` for a template: a list of messages written as JSON, or else what the user says."""
    if not re.match(r"\s*\[\s*\{", inputs):
        return ({"role": "user", "content": inputs},)
    try:
        return read_messages(json.loads(inputs), "inputs")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"`inputs` starts like a list of messages, but is not valid JSON ({error}); correct it"
        ) from None


def _message(value: object, field: str) -> Message:
    if not isinstance(value, dict):
        raise InvalidRequestError(f"`{field}` must be a JSON object with `role` and `content`")
    role = value.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequestError(
            f"`{field}.role` {str(role)[:40]!r} is not supported; use one of {', '.join(_ROLES)}"
        )
    for name in _UNSUPPORTED:
        if value.get(name):
            raise InvalidRequestError(f"`{field}.{name}` is not supported; leave it out")
    for name, owner in _ROLE_OF_FIELD.items():
        if value.get(name) and role != owner:
            raise InvalidRequestError(f"`{field}.{name}` belongs to the role {owner!r}; leave it out here")
    # Templates ask whether a field is there, not whether it is empty.
    message = {name: item for name, item in value.items() if item is not None and name not in _UNSUPPORTED}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"`{field}.tool_calls` must be a list")
        message["tool_calls"] = [_call(call, f"{field}.tool_calls.{at}") for at, call in enumerate(calls)]
        message.setdefault("content", "")
    message |= {"role": _ROLES[role], "content": _text(message.get("content"), f"{field}.content")}
    for name in _REASONING:
        if name in message:  # templates differ in what they call it, so transformers fills in two names
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _call(call: Any, field: str) -> dict[str, object]:
    """Clients send the arguments as a string. Templates expect the object, and would quote a string."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InvalidRequestError(f"`{field}` must have a `function` with its `name` and `arguments`")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise InvalidRequestError(f"`{field}.function.arguments` must hold a whole JSON object; correct it")
    key = {} if call.get("id") is None else {"id": call["id"]}
    return key | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"`{field}` must be a string or a list of text parts")
    for at, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InvalidRequestError(
                f'`{field}.{at}` must be {{"type": "text", "text": ...}}; only text is served'
            )
    return "\n".join(part["text"] for part in content)
