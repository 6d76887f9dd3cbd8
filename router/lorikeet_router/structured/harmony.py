"""Harmony, gpt-oss's format, in which a reply is a series of messages, each on a channel.

A message is a header, `<|message|>`, its text and `<|end|>`. Thoughts are on the channel `analysis`, the
answer is on `final`, and a call is a message whose header says `to=functions.NAME`. The prompt ends inside
the first header, after `<|start|>assistant`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from lorikeet_router.engine.interface import Constraint
from lorikeet_router.pipeline.request import Grammar, Tools
from lorikeet_router.structured.reasoning import Phase, Split
from lorikeet_router.structured.tools.grammar import argument_schemas, text_without
from lorikeet_router.structured.tools.syntax import HARMONY, NAME, literal
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer

_START, _END, _CHANNEL, _MESSAGE = "<|start|>", "<|end|>", "<|channel|>", "<|message|>"
_RECIPIENT = re.compile(rf"to=functions\.({NAME.pattern})")
_LONGEST_HEADER = 256  # characters


class HarmonyReader:
    """Splits a sequence's tokens like `ThoughtReader`. Its START phase is a header."""

    def __init__(self, tokenizer: Tokenizer, phase: Phase, has_tools: bool) -> None:
        self.phase = phase
        self.tokens = 0  # of the thoughts, with their headers
        self._tokenizer, self._has_tools = tokenizer, has_tools
        self._detokenizer = Detokenizer(tokenizer, ())
        self._header: list[int] = []
        self._begun: set[Phase] = set()

    def add(self, token: int, is_last: bool = False, hidden: bool = False) -> Split:
        mark = self._tokenizer.label(token) if self._tokenizer.is_special(token) else ""
        if self.phase is Phase.START:
            return self._read_header(token, mark, is_last, hidden)
        self.tokens += self.phase is Phase.THOUGHTS
        if mark == _END:
            self.phase = Phase.START
            return Split(self._detokenizer.flush())
        if self.phase is Phase.ANSWER:
            return Split(answer_ids=(token,))
        thought = "" if hidden else self._detokenizer.add(token)
        return Split(thought + self._detokenizer.flush() if is_last else thought)

    def _read_header(self, token: int, mark: str, is_last: bool, hidden: bool) -> Split:
        tokens = self._header
        tokens.append(token)
        header = "".join(map(self._tokenizer.label, tokens))
        if mark != _MESSAGE:
            # A model that writes no header, such as one that was tuned on another template, has answered.
            has_marks = any(map(self._tokenizer.is_special, tokens[: len(tokens) - hidden]))
            if len(header) <= _LONGEST_HEADER and (has_marks or not is_last):
                return Split()
            self.phase, self._header = Phase.ANSWER, []
            return Split(answer_ids=tokens)
        self._header = []
        if self._has_tools and (recipient := _RECIPIENT.search(header)):
            self.phase = Phase.ANSWER
            return Split(answer_text=HARMONY.opening + recipient[1] + HARMONY.middle)
        self.phase = Phase.THOUGHTS if f"{_CHANNEL}analysis" in header else Phase.ANSWER
        gap = "\n" * (self.phase in self._begun)  # between two messages of one kind
        self._begun.add(self.phase)
        if self.phase is Phase.ANSWER:
            return Split(answer_text=gap)
        self.tokens += len(tokens)
        return Split(gap)


class HarmonyBudget:
    """Ends the thoughts when their budget is spent. A grammar covers the whole reply, with its thoughts."""

    def __init__(
        self, grammar: Constraint | None, tokenizer: Tokenizer, vocab_size: int, budget: int
    ) -> None:
        self._grammar, self._vocab_size, self._budget = grammar, vocab_size, budget
        self._reader = HarmonyReader(tokenizer, Phase.START, has_tools=False)
        # A grammar allows no second thoughts, and leaves the choice between an answer and a call.
        closing = _END if grammar else f"{_END}{_START}assistant{_CHANNEL}final{_MESSAGE}"
        self._closing = tokenizer.encode(closing, add_special_tokens=False)
        self._forced: list[int] = []
        self._spent = 0

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        del self._forced[: len(taken)]
        for token in taken:
            self._spent += self._reader.phase is Phase.THOUGHTS
            self._reader.add(token)
        is_answering = self._reader.phase is Phase.ANSWER
        drafts = drafts if is_answering else ()
        size = (self._vocab_size + 7) // 8
        if self._grammar is None:
            masks = [((1 << self._vocab_size) - 1).to_bytes(size, "little")] * (1 + len(drafts))
        else:
            masks = await self._grammar.masks(taken, drafts)
        is_call = self._grammar is not None and not _allows(masks[0], self._closing[0])
        if self._reader.phase is Phase.THOUGHTS and self._spent >= self._budget and not is_call:
            self._forced = list(self._closing)
        return [(1 << self._forced[0]).to_bytes(size, "little")] if self._forced else masks


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def reply_grammar(
    tokenizer: Tokenizer, phase: Phase, tools: Tools | None, text_format: Grammar | None
) -> Grammar | None:
    """Return the grammar of a whole reply: any thoughts, and then the answer or one call."""
    start, end, channel, message, constrain = (
        f"<[{tokenizer.id_of(mark)}]>" for mark in (_START, _END, _CHANNEL, _MESSAGE, "<|constrain|>")
    )
    next_header = f'{end} {start} "assistant"'
    thoughts = f'({channel} "analysis" {message} /(?s:.*)/ {next_header})?'
    final = f'{thoughts} {channel} "final" {message}'
    remark = f'{thoughts} ({channel} "commentary" {message} TEXT {next_header})?'
    if phase is Phase.ANSWER:  # a continued message
        thoughts, final, remark = next_header, "", f"TEXT {next_header}"
    answer = text_format and replace(text_format, lead=final)
    if tools is None:
        return answer
    # The template names the function before the channel, and the model does so after it.
    calls = (
        f"(/ to=functions\\.{name}/ channel | channel / to=functions\\.{name}/) type {message} schema_{at}"
        for at, name in enumerate(map(literal, tools.callable))
    )
    is_free = answer is None and not tools.required
    rules = [
        f"start: {final} TEXT | {remark} call" if is_free else f"start: {thoughts} call",
        f"call: {' | '.join(calls)}",
        f'channel: {channel} ("commentary" | "analysis")',
        f'type: (" json" | " "? {constrain} / ?json/)?',
        f"TEXT: {text_without(_CHANNEL)}",
    ]
    return Grammar("lark", "\n".join(rules), argument_schemas(tools), None if tools.required else answer)
