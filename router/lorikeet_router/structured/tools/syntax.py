"""A model's tool-call syntax, derived from how its chat template renders sample calls."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lorikeet_router.errors import TemplateError
from lorikeet_router.pipeline.request import Chat, Message, Notation, Tools
from lorikeet_router.structured.reasoning import thought_tags
from lorikeet_router.structured.tools.notation import GEMMA_QUOTE, write_arguments
from lorikeet_router.text.config import is_harmony
from lorikeet_router.text.tokenizer import ChatTemplate, Tokenizer

NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")  # a function's name
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
# Stands for any call's id in a syntax. Mistral's templates insist on nine letters and digits.
_ID = "a1b2c3d4e"
_ID_FIELD = re.compile(rf',\s*"id":\s*"{_ID}"')
_ANY_ID = "[A-Za-z0-9]{9}"
_ARGUMENTS_KEYS = ('"arguments"', '"parameters"')
_PLAIN_OPENING = re.compile(r'\{\s*"name":\s*"')


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """The fixed text around a model's calls.

    Calls are `opening` name `middle` arguments, then `separator` name ... for each further one, and
    `closing`. The arguments are a JSON object, or its members in another notation.
    """

    opening: str
    middle: str
    separator: str | None  # None: the model makes one call at a time
    closing: str
    special: tuple[tuple[int, str], ...] = ()  # (id, text) of the special tokens in these
    is_own: bool = True  # false if the model was not trained on it, so the prompt has to explain it
    lead: int | None = None  # a special token that the model may put in front of `opening`
    notation: Notation = "json"

    @property
    def tag(self) -> str | None:
        """The tag that opens calls, such as `<tool_call>`. Without one, calls can't follow text."""
        found = _TAG.match(self.opening)
        return found[0] if found else None

    @property
    def has_ids(self) -> bool:
        return _ID in self.opening + self.middle + self.closing

    def patterns(self, gap: str) -> "Patterns":
        """Return a pattern for each fixed text. They allow variants, as models stray from the template.

        `gap` matches the optional whitespace around tags and JSON's punctuation.
        """
        opening, middle, closing = (
            self._pattern(one, gap) for one in (self.opening, self.middle, self.closing)
        )
        opening = opening.removeprefix(gap)
        if _PLAIN_OPENING.fullmatch(self.opening):
            # Llama 3 often copies the wrapper of the tools' definitions, wholly or in part.
            typed, nested = self._pattern('"type":"function",', gap), self._pattern('"function":{', gap)
            opening = f'{literal("{")}{gap}(?:{typed})?(?:{nested})?"(?:name|function)"{gap}:{gap}"'
            closing += f"(?:{literal('}')}{gap})?"
        separator = None if self.separator is None else self._pattern(self.separator, gap)
        return Patterns(opening, middle, separator, closing)

    def _pattern(self, text: str, gap: str) -> str:
        marks = [re.escape(label) for _, label in self.special] + [_TAG.pattern, r"[][{},:]"]
        pattern = ""
        for at, piece in enumerate(re.split(rf"\s*({'|'.join([_ID_FIELD.pattern, *marks])})\s*", text)):
            if _ID_FIELD.fullmatch(piece):
                pattern += f'(?:{gap},{gap}"id"{gap}:{gap}"{_ANY_ID}")?'
            elif at % 2:
                pattern = pattern.removesuffix(gap) + gap + literal(piece) + gap
            elif piece in _ARGUMENTS_KEYS:
                pattern += f"(?:{'|'.join(_ARGUMENTS_KEYS)})"
            else:
                pattern += literal(piece).replace(_ID, _ANY_ID)
        return pattern

    def write(self, calls: Iterable[tuple[str, Mapping[str, object]]]) -> str:
        """Write calls as the model would, given each one's name and arguments."""
        between = self.closing + "\n" + self.opening if self.separator is None else self.separator
        bodies = (name + self.middle + write_arguments(arguments, self.notation) for name, arguments in calls)
        return self.opening + between.join(bodies) + self.closing


class Patterns(NamedTuple):
    """A `CallSyntax` as regular expressions, which Python and llguidance read alike."""

    opening: str
    middle: str
    separator: str | None
    closing: str


def literal(text: str) -> str:
    """Escape text for a regular expression in Python or in Lark."""
    return re.sub(r'(?![\w"])[\x00-\x7f]', lambda sign: f"\\x{ord(sign[0]):02x}", text)


ANY_GAP = r"[ \t\r\n]*"

# The Hermes syntax, which many models know even if their templates don't write it.
COMMON = CallSyntax(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    is_own=False,
)

# Phi-4-mini's template writes no calls, so it can't show the syntax that the model was trained on.
PHI4_MINI = CallSyntax(
    opening='<|tool_call|>[{"name": "',
    middle='", "arguments": ',
    separator='}, {"name": "',
    closing="}]<|/tool_call|>",
)

# Nor do LFM2's first templates.
LFM2 = CallSyntax(
    opening="<|tool_call_start|>[",
    middle="(",
    separator="), ",
    closing=")]<|tool_call_end|>",
    notation="python",
)

# The header of a call has many spellings, so `HarmonyReader` passes each on as this one.
HARMONY = CallSyntax(
    opening="<|channel|>commentary to=functions.", middle="<|message|>", separator=None, closing="<|call|>"
)

_NAMES = ("first_probe", "second_probe")
_IDS = (_ID, "f5g6h7i8j")
_ARGUMENTS = {"place": "Oslo"}
# How each notation writes them.
_WRITTEN: dict[Notation, str] = {
    "json": r'\{"place": ?"Oslo"\}',
    "xml": re.escape(write_arguments(_ARGUMENTS, "xml")),
    "gemma": rf"(?<=\{{){re.escape(write_arguments(_ARGUMENTS, 'gemma'))}(?=\}})",
    "python": r"""(?<=\()place=["']Oslo["'](?=\))""",
}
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


def takes_tools_in_system(template: ChatTemplate | None) -> bool:
    """Whether the template is Phi-4-mini's, which reads the tools as JSON from the system message."""
    return template is not None and "<|/tool|>" in template.source


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    template, marks = tokenizer.chat_template, ("start", "end", "channel", "message", "constrain")
    if template is None or not is_harmony(template.source):
        return False
    ids = [tokenizer.id_of(f"<|{mark}|>") for mark in marks]
    return all(token is not None and tokenizer.is_special(token) for token in ids)


async def derive(render: Callable[[Chat], Awaitable[str]], tokenizer: Tokenizer) -> CallSyntax:
    """Return the template's own syntax, or COMMON if it writes no calls in a known notation."""
    if speaks_harmony(tokenizer):
        return HARMONY
    syntax = await _probe(render, tokenizer)
    if syntax is None and tokenizer.id_of(LFM2.tag or "") is not None:
        syntax = LFM2
    if syntax is None and takes_tools_in_system(tokenizer.tool_template):
        syntax = PHI4_MINI
    syntax = _with_tokens(syntax or COMMON, tokenizer)
    if any(token in tokenizer.eos_token_ids for token, _ in syntax.special) or (
        syntax.tag is None and any(label in syntax.opening for _, label in syntax.special)
    ):
        return _with_tokens(COMMON, tokenizer)
    return syntax


def _with_tokens(syntax: CallSyntax, tokenizer: Tokenizer) -> CallSyntax:
    text = f"{syntax.opening} {syntax.middle} {syntax.separator or ''} {syntax.closing}"
    text += GEMMA_QUOTE * (syntax.notation == "gemma")
    ids = filter(tokenizer.is_special, tokenizer.encode(text, add_special_tokens=False))
    special = sorted({(token, label) for token in ids if (label := tokenizer.label(token)) in text})
    lead = tokenizer.id_of("<|python_tag|>")  # Llama 3 writes it, although its template doesn't
    leads = lead is not None and tokenizer.is_special(lead) and syntax.tag is None
    return replace(syntax, special=tuple(special), lead=lead if leads else None)


async def _probe(render: Callable[[Chat], Awaitable[str]], tokenizer: Tokenizer) -> CallSyntax | None:
    reply = await _sample_reply(render, tokenizer, 1)
    for notation in _WRITTEN:
        if (one := _pieces(reply, notation, 1)) is not None:
            break
    if one is None or not one[0] or not one[1] or NAME.match(one[1]):
        return None
    opening, middle, closing = one
    syntax = CallSyntax(opening, middle, None, closing, notation=notation)
    two = _pieces(await _sample_reply(render, tokenizer, 2), notation, 2)
    if two is not None and two[:2] == [opening, middle] and two[3] == middle:
        separator, last = two[2], two[4]
        if not last.startswith(separator):
            syntax = replace(syntax, separator=separator, closing=last)
    return syntax


def _pieces(reply: str, notation: Notation, count: int) -> list[str] | None:
    """Return the texts around the names and arguments of `count` sample calls."""
    pattern = "".join(f"(.*?){name}(.*?){_WRITTEN[notation]}" for name in _NAMES[:count]) + "(.*)"
    found = re.fullmatch(pattern, reply, re.DOTALL) if len(reply) < 2000 else None
    return list(found.groups()) if found else None


async def _sample_reply(render: Callable[[Chat], Awaitable[str]], tokenizer: Tokenizer, count: int) -> str:
    """Render a reply of `count` sample calls, without its empty thoughts. It is empty if that fails."""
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
        return ""
    opening, closing = map(re.escape, thought_tags(tokenizer))
    prompt = re.sub(rf"{opening}\s*(?:{closing})?$", "", prompt.rstrip()).rstrip()
    if not whole.startswith(prompt):
        return ""
    reply = re.sub(rf"^\s*(?:(?:{opening}\s*)?{closing}\s*)?", "", whole[len(prompt) :])
    for token in tokenizer.eos_token_ids:
        if end := tokenizer.label(token):
            reply = reply.partition(end)[0]
    return reply.replace(_IDS[1], _ID).rstrip()
