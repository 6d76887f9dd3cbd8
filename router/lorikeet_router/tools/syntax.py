"""How a model writes its calls, read off what its chat template makes of some made-up ones."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

from lorikeet_router.errors import TemplateError
from lorikeet_router.request import Chat, Message, Tools
from lorikeet_router.text.tokenizer import Tokenizer

NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")  # of a function
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_NO_THOUGHTS = re.compile(r"\s*(?:(?:<think>\s*)?</think>\s*)?")


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """Calls are `opening` name `middle` arguments, then `separator` name ... for each further one, and
    `closing`. The arguments are a JSON object."""

    opening: str
    middle: str
    separator: str | None  # None: the model makes one call at a time
    closing: str
    special: tuple[tuple[int, str], ...] = ()  # (id, text) of the special tokens in these
    is_own: bool = True

    @property
    def tag(self) -> str | None:
        """With it, calls may follow text. Bare JSON is a call only at the start of an answer."""
        found = _TAG.match(self.opening)
        return found[0] if found else None

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and its arguments as JSON."""
        between = self.closing + "\n" + self.opening if self.separator is None else self.separator
        bodies = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + between.join(bodies) + self.closing


# Hermes's, which many models have met even if their templates have not.
COMMON = CallSyntax(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    is_own=False,
)

_NAMES = ("first_probe", "second_probe")
_IDS = ("a1b2c3d4e", "f5g6h7i8j")  # Mistral's templates insist on nine characters
_ARGUMENTS = {"place": "Oslo"}
_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where."}},
    "required": ["place"],
}
_TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": _PARAMETERS}}
    for name in _NAMES
)
_QUESTION: Message = {"role": "user", "content": "Look."}


async def derive(render: Callable[[Chat], Awaitable[str]], tokenizer: Tokenizer) -> CallSyntax:
    """COMMON if the template writes no calls, or writes their arguments as anything but JSON."""
    one = await _pieces(render, tokenizer, 1)
    if one is None or not one[0] or not one[1] or NAME.match(one[1]):
        return COMMON
    opening, middle, closing = one
    syntax = CallSyntax(opening, middle, None, closing)
    two = await _pieces(render, tokenizer, 2)
    if two is not None and two[:2] == [opening, middle] and two[3] == middle:
        separator, last = two[2], two[4]
        if not last.startswith(separator):
            syntax = replace(syntax, separator=separator, closing=last)
    ids = tokenizer.encode(f"{opening} {middle} {syntax.separator or ''} {syntax.closing}", framed=False)
    special = sorted({(token, tokenizer.label(token)) for token in ids if tokenizer.is_special(token)})
    if any(token in tokenizer.end_ids for token, _ in special):
        return COMMON
    if syntax.tag is None and any(text in opening for _, text in special):
        return COMMON
    return replace(syntax, special=tuple(special))


async def _pieces(
    render: Callable[[Chat], Awaitable[str]], tokenizer: Tokenizer, count: int
) -> list[str] | None:
    """What stands before, between and after the names and the arguments of that many calls."""
    made = list(zip(_IDS, _NAMES[:count], strict=False))
    calls = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for key, name in made
    ]
    turn: Message = {"role": "assistant", "content": "", "tool_calls": calls}
    tools = Tools(_TOOLS, _NAMES)
    try:
        prompt = await render(Chat((_QUESTION,), tools=tools))
        whole = await render(Chat((_QUESTION, turn), add_generation_prompt=False, tools=tools))
    except TemplateError:
        return None
    prompt = prompt.rstrip()
    prompt = prompt[: prompt.rfind("<think>")].rstrip() if prompt.endswith("think>") else prompt
    if not whole.startswith(prompt):
        return None
    reply = _NO_THOUGHTS.sub("", whole[len(prompt) :], count=1)
    for token in tokenizer.end_ids:
        if end := tokenizer.label(token):
            reply = reply.partition(end)[0]
    arguments = re.escape(json.dumps(_ARGUMENTS)).replace(r"\ ", " ?")
    pattern = "".join(f"(.*?){name}(.*?){arguments}" for _, name in made) + "(.*)"
    found = re.fullmatch(pattern, reply.rstrip(), re.DOTALL) if len(reply) < 2000 else None
    return list(found.groups()) if found else None
