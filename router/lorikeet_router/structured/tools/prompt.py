"""Renders a conversation with tools. What the chat template doesn't support is written into the messages.

Templates silently drop what they don't know. So each form is first rendered with unique markers in place of
the tools, the calls and the results, and is used only if every marker appears in the output.
"""

import hashlib
import itertools
import re
import secrets
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, get_args

from cachetools import LRUCache

from lorikeet_router.errors import TemplateError
from lorikeet_router.pipeline.request import Chat, Effort, Message, Tools
from lorikeet_router.structured.tools.notation import to_json
from lorikeet_router.structured.tools.syntax import (
    HARMONY,
    LFM2,
    PHI4_MINI,
    CallSyntax,
    derive,
    speaks_harmony,
    takes_tools_in_system,
)
from lorikeet_router.text.renderer import Renderer
from lorikeet_router.text.tokenizer import Tokenizer

_MOST_SYNTAXES = 256
_EFFORTS = get_args(Effort)
_HARMONY_EFFORTS = ("low", "medium", "high")
_INTRODUCTION = "You have these tools:"


class Prompter:
    """Renders chats, and caches the tool-call syntax of each template."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._syntaxes: LRUCache[Hashable, CallSyntax] = LRUCache(_MOST_SYNTAXES)

    async def syntax(self, tokenizer: Tokenizer) -> CallSyntax:
        template, changes = tokenizer.tool_template, tokenizer.changes
        key = (template and template.source, changes.model_dump_json(exclude={"template", "tool_template"}))
        if (syntax := self._syntaxes.get(key)) is None:
            syntax = await derive(lambda chat: self._renderer.render(template, chat), tokenizer)
            self._syntaxes[key] = syntax
        return syntax

    async def render(self, tokenizer: Tokenizer, chat: Chat) -> str:
        """A `reasoning_effort` that the template doesn't know becomes the nearest that it does."""
        if (effort := chat.variables.get("reasoning_effort")) not in _EFFORTS:
            return await self._render(tokenizer, chat)
        known = _HARMONY_EFFORTS if speaks_harmony(tokenizer) else _EFFORTS
        failures, wanted = [], _EFFORTS.index(effort) + 0.25  # of two that are as near, the higher
        for level in sorted(known, key=lambda one: abs(_EFFORTS.index(one) - wanted)):
            variables = {**chat.variables, "reasoning_effort": level}
            try:
                return await self._render(tokenizer, replace(chat, variables=variables))
            except TemplateError as error:
                failures.append(error)
                if "effort" not in str(error):
                    raise
        raise failures[0]

    async def _render(self, tokenizer: Tokenizer, chat: Chat) -> str:
        template = tokenizer.chat_template if chat.tools is None else tokenizer.tool_template
        has_history = any(one["role"] == "tool" or "tool_calls" in one for one in chat.messages)
        if template is None or (chat.tools is None and not has_history):
            return await self._renderer.render(template, chat)
        syntax = await self.syntax(tokenizer)
        chat = replace(chat, messages=_adapted_history(chat.messages, syntax))
        if takes_tools_in_system(template) and syntax.opening == PHI4_MINI.opening:
            return await self._renderer.render(template, _phi4_mini_form(chat, syntax))
        if syntax.opening == LFM2.opening and "tool_calls" not in template.source:
            chat = replace(chat, messages=tuple(_with_calls_written(one, syntax) for one in chat.messages))
        marked, marks = _marked(chat)
        failure = None
        for own_tools, own_history in itertools.product(
            (True, False) if chat.tools and "tools" in template.source else (False,),
            (True, False) if has_history and "tool" in template.source else (False,),
        ):
            try:
                text = await self._renderer.render(template, _form(marked, syntax, own_tools, own_history))
                if all(mark in text for mark in marks):
                    return await self._renderer.render(template, _form(chat, syntax, own_tools, own_history))
                failure = None
            except TemplateError as error:
                failure = error
        raise failure or TemplateError(
            "the chat template leaves out messages that hold the tools, their calls or their results; "
            "send no tools, or start the server with another --chat-template"
        )


def _adapted_history(messages: tuple[Message, ...], syntax: CallSyntax) -> tuple[Message, ...]:
    """Fit calls that another server or model wrote to what this template accepts."""
    turns: list[tuple[Any, list[Message]]] = []  # each message, with the results of its calls
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    adapted: list[Message] = []
    for at, (message, results) in enumerate(turns):
        calls: Any = message.get("tool_calls")
        if not calls:
            adapted.append(message)
            continue
        if syntax is HARMONY and message.get("thinking") and message["content"]:
            # The template refuses both beside a call, and would show either as thoughts.
            message = {**message, "thinking": f"{message['thinking']}\n{message['content']}", "content": ""}
        if syntax.has_ids:  # calls and results without one pair up in their order
            calls = [_with_short_id(call, "id", f"{at}.{n}") for n, call in enumerate(calls)]
            results = [
                _with_short_id(result, "tool_call_id", calls[min(n, len(calls) - 1)]["id"])
                for n, result in enumerate(results)
            ]
        if syntax.separator is None and len(calls) == len(results):  # one call a turn, each with its result
            places = {str(call.get("id")): n for n, call in enumerate(calls)}
            results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
            for call, result in zip(calls, results, strict=True):
                adapted += [{**message, "tool_calls": [call]}, result]
                message = {"role": "assistant", "content": ""}
        else:
            adapted += [{**message, "tool_calls": calls}, *results]
    return tuple(adapted)


def _with_short_id(holder: Message, field: str, default: str) -> Message:
    """Make an id nine letters and digits, as Mistral's templates require. A hash keeps prompts cacheable."""
    key = str(holder.get(field) or default)
    if not re.fullmatch("[A-Za-z0-9]{9}", key):
        key = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:9]
    return {**holder, field: key}


def _phi4_mini_form(chat: Chat, syntax: CallSyntax) -> Chat:
    """Adapt a chat to Phi-4-mini's template, which knows no calls and takes the tools as a string."""
    messages = [
        {**one, "role": "tool_response"} if one["role"] == "tool" else _with_calls_written(one, syntax)
        for one in chat.messages
    ]
    if chat.tools is not None:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _INTRODUCTION})
        messages[0] = {**messages[0], "tools": to_json([one["function"] for one in chat.tools.definitions])}
    return _form(replace(chat, messages=tuple(messages)), syntax, own_tools=True, own_history=True)


def _marked(chat: Chat) -> tuple[Chat, list[str]]:
    """Replace each tool's name, call and result with a unique marker. Return the chat and the markers."""
    marks: list[str] = []
    stem = secrets.token_hex(4)

    def mark() -> str:
        marks.append(f"m{stem}{len(marks)}m")
        return marks[-1]

    def renamed(one: Any) -> dict[str, Any]:
        return {**one, "function": {**one["function"], "name": mark()}}

    messages: list[dict[str, Any]] = [dict(message) for message in chat.messages]
    for message in messages:
        if message["role"] == "tool":
            message["content"] = mark()
        elif "tool_calls" in message:
            message["tool_calls"] = [renamed(call) for call in message["tool_calls"]]
    tools = chat.tools and replace(chat.tools, definitions=tuple(map(renamed, chat.tools.definitions)))
    return replace(chat, messages=tuple(messages), tools=tools), marks


def _form(chat: Chat, syntax: CallSyntax, own_tools: bool, own_history: bool) -> Chat:
    """Write the tools and earlier calls into the messages, unless `own_*` leaves them to the template."""
    messages = list(chat.messages) if own_history else _written_history(chat.messages, syntax)
    if chat.tools is not None and (notice := _notice(chat.tools, syntax, own_tools)):
        # It goes into a user message: templates may drop or refuse a system message, or lose their default.
        at = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if at is None:
            messages.insert(int(messages[0]["role"] == "system"), {"role": "user", "content": notice})
        else:
            messages[at] = {**messages[at], "content": f"{notice}\n\n{messages[at]['content']}"}
    return replace(chat, messages=tuple(messages), tools=chat.tools if own_tools else None)


def _notice(tools: Tools, syntax: CallSyntax, own_tools: bool) -> str:
    """Return the text that tells the model of the tools and of how to call them."""
    lines = [tools.introduction] if tools.introduction else []
    if not own_tools:
        lines = lines or [_INTRODUCTION]
        lines += [to_json(definition["function"]) for definition in tools.definitions]
    if not (own_tools and syntax.is_own):
        example = syntax.write([("NAME", {"ARGUMENT": "VALUE"})]).replace('"VALUE"', "VALUE")
        lines.append(
            f"To call a tool, write:\n{example}" if tools.callable else "Answer without calling any."
        )
    return "\n".join(lines)


def _written_history(messages: tuple[Message, ...], syntax: CallSyntax) -> list[Message]:
    """Turn calls into assistant text and results into user messages, keeping the roles alternating."""
    written: list[Message] = []
    after_result = False
    for original in messages:
        message = _with_calls_written(original, syntax)
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if (is_result or after_result) and written and written[-1]["role"] == message["role"] == "user":
            message["content"] = f"{written.pop()['content']}\n{message['content']}"
        written.append(message)
        after_result = is_result
    return written


def _with_calls_written(original: Message, syntax: CallSyntax) -> dict[str, Any]:
    message: dict[str, Any] = dict(original)
    if calls := message.pop("tool_calls", None):
        text = syntax.write((one["function"]["name"], one["function"]["arguments"]) for one in calls)
        message["content"] = f"{message['content']}\n{text}" if message["content"] else text
    return message
