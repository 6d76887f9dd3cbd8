"""Validates a chat's messages, and converts them to the form that chat templates expect."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Message

# Templates skip a role that they don't know, so no other may reach them.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_UNSUPPORTED = ("audio", "function_call", "images", "prefix")
_ROLE_OF_FIELD = {"tool_calls": "assistant", "tool_call_id": "tool"}
_PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "input_audio", "file")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class CalledFunction(TypedDict):
    """A function call in an earlier message. `arguments` is a JSON object, or a string that holds one."""

    name: str
    arguments: NotRequired[str | dict[str, Any]]


class EarlierCall(TypedDict):
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class MessageShape(TypedDict):
    """One chat message. The assistant and tools may omit `content`. Other fields go to the template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart] | None]
    tool_calls: NotRequired[list[EarlierCall] | None]
    tool_call_id: NotRequired[str | None]


def read_messages(value: object, field: str = "messages") -> tuple[Message, ...]:
    if not isinstance(value, list) or not value:
        raise InvalidRequestError(f"`{field}` must be a list of one or more messages")
    return tuple(_message(item, f"{field}.{at}") for at, item in enumerate(value))


def messages_in_text(inputs: str) -> tuple[Message, ...]:
    """Read LoRAX's `inputs` as a JSON list of messages, or else as a single message from the user."""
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
    if role in ("assistant", "tool"):
        message.setdefault("content", message.get("refusal", ""))
    if role == "tool" and not _is_text(message["content"]):  # a function's result, as it returned it
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    message |= {"role": _ROLES[role], "content": text_of(message.get("content"), f"{field}.content")}
    for name in _REASONING:
        if name in message:  # templates differ in what they call it, so transformers fills in two names
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _call(call: Any, field: str) -> dict[str, object]:
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InvalidRequestError(f"`{field}` must have a `function` with its `name` and `arguments`")
    arguments = read_arguments(function.get("arguments"), f"{field}.function.arguments")
    key = {} if call.get("id") is None else {"id": call["id"]}
    return key | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_arguments(arguments: object, field: str) -> dict[str, Any]:
    """Decode a call's arguments, which clients send as a string and templates expect as an object."""
    arguments = arguments or {}
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some servers encode them twice
            arguments = json.loads(arguments.strip() or "null")
    arguments = {} if arguments is None else arguments
    if not isinstance(arguments, dict):
        raise InvalidRequestError(f"`{field}` must hold a whole JSON object; correct it")
    return arguments


def _is_text(content: object) -> bool:
    """Whether content is a string or a list of typed parts, and no other JSON."""
    if isinstance(content, list):
        return any(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in content)
    return isinstance(content, str)


def is_media(kind: str) -> bool:
    return len(kind) < 40 and any(word in kind for word in ("image", "audio", "video"))


def media_refusal(field: str, kind: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"`{field}` is of type {kind!r}; only text is served, even on a model that can see or hear, "
        "so leave it out"
    )


def text_of(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"`{field}` must be a string or a list of text parts")
    texts = []
    for at, part in enumerate(content):
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "reasoning_text" | "summary_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if is_media(kind):
                raise media_refusal(f"{field}.{at}", kind)
            case _:
                raise InvalidRequestError(
                    f'`{field}.{at}` must be {{"type": "text", "text": ...}}; only text is served'
                )
    return "\n".join(texts)
