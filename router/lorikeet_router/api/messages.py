"""A conversation as clients send it, to the messages that a chat template reads."""

import json
import re
from typing import Any

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.request import Message

# Templates skip a role that they don't know, so no other may reach them.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED = ("audio", "function_call", "images", "tool_call_id", "tool_calls")
_REASONING = ("reasoning_content", "thinking", "reasoning")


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
    # Templates ask whether a field is there, not whether it is empty.
    message = {name: item for name, item in value.items() if item is not None and name not in _UNSUPPORTED}
    message |= {"role": _ROLES[role], "content": _text(value.get("content"), f"{field}.content")}
    for name in _REASONING:
        if name in message:  # templates differ in what they call it, so transformers fills in two names
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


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
