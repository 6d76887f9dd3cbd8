"""A model's thoughts, which it writes between tags such as `<think>` and `</think>` before its answer.

`ThoughtReader` separates them from the answer. `ThoughtConstraint` follows the same tokens with a reader of
its own, so a grammar starts to bind exactly where the reply's answer starts.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from lorikeet_router.engine.interface import Constraint, Job
from lorikeet_router.pipeline.request import Chat
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.stops import begun_length
from lorikeet_router.text.tokenizer import Tokenizer

_GAP = 2  # line breaks that templates put between the thoughts and the answer
_MOST_LEADING_BLANKS = 8  # tokens before the opening tag


class Tags(NamedTuple):
    opening: str
    closing: str


_THINK = Tags("<think>", "</think>")
# By vLLM's name for their parser. Its other names mean `_THINK`.
_OTHER_TAGS = {"gemma4": Tags("<|channel>thought", "<channel|>"), "mistral": Tags("[THINK]", "[/THINK]")}
_ALL_TAGS = (_THINK, *_OTHER_TAGS.values())


def _tags_in_template(tokenizer: Tokenizer) -> Tags | None:
    source = "" if (template := tokenizer.chat_template) is None else template.source
    return next((tags for tags in _ALL_TAGS if any(tag in source for tag in tags)), None)


def thought_tags(tokenizer: Tokenizer) -> Tags:
    """Return the tags that the chat template writes, or else the usual ones."""
    return _tags_in_template(tokenizer) or _THINK


def parser_tags(tokenizer: Tokenizer, parser: str | None) -> Tags | None:
    """Return the tags to look for under a --reasoning-parser, or None if the model doesn't think."""
    if (tags := _tags_in_template(tokenizer)) is not None or parser in (None, "none"):
        return tags
    if parser != "auto":
        return _OTHER_TAGS.get(str(parser), _THINK)
    return next((tags for tags in _ALL_TAGS if tokenizer.id_of(tags.closing) is not None), None)


class Phase(Enum):
    START = auto()  # the model may yet open thoughts
    THOUGHTS = auto()
    GAP = auto()
    ANSWER = auto()


def first_phase(chat: Chat, rendered: str, tags: Tags) -> Phase:
    """Tell from the prompt's end whether the template has opened the thoughts, closed them, or neither."""
    if chat.continue_final_message:
        begun = str(chat.messages[-1]["content"])
        return Phase.THOUGHTS if begun.rfind(tags.opening) > begun.rfind(tags.closing) else Phase.ANSWER
    end = rendered.rstrip()
    if end.endswith(tags.opening):
        return Phase.THOUGHTS
    return Phase.ANSWER if end.endswith(tags.closing) else Phase.START


class Split(NamedTuple):
    """What one token adds to the thoughts and to the answer."""

    thought: str = ""
    answer_ids: Sequence[int] = ()  # this token, after any that were held back as a possible opening tag
    answer_text: str = ""  # what the token that completes the closing tag holds beyond it


class Reader(Protocol):
    phase: Phase
    tokens: int  # of the thoughts, with their tags

    def add(self, token: int, is_last: bool = False, hidden: bool = False) -> Split:
        """A `hidden` token, such as an end token, adds no text."""


class ThoughtReader:
    """Splits a sequence's tokens. A tag may be a token of its own, special or not, or be spelled out."""

    def __init__(self, tokenizer: Tokenizer, tags: Tags, phase: Phase, has_grammar: bool) -> None:
        self.phase = phase
        self.held: list[int] = []  # the tokens of the START phase
        self.tokens = 0
        self.gap = _GAP  # line breaks that may still be skipped
        self._tokenizer, self._has_grammar = tokenizer, has_grammar
        self._opening, self._closing = tags
        self._detokenizer = Detokenizer(tokenizer, ())
        self._unsent = ""
        self._has_begun = False

    def add(self, token: int, is_last: bool = False, hidden: bool = False) -> Split:
        if self.phase is Phase.START:
            return self._read_start(token, "" if hidden else self._spelling(token), is_last)
        if self.phase is Phase.THOUGHTS:
            self.tokens += 1
            self._unsent += "" if hidden else self._spelling(token)
            return self._read_thoughts(is_last)
        if self.phase is Phase.GAP:
            if self.is_gap(token):
                self.gap -= len(self._tokenizer.bytes_of(token))
                return Split()
            self.phase = Phase.ANSWER
        return Split(answer_ids=(token,))

    def is_gap(self, token: int) -> bool:
        raw = self._tokenizer.bytes_of(token)
        return 0 < len(raw) <= self.gap and not raw.strip(b"\n")

    def _spelling(self, token: int) -> str:
        if self._tokenizer.is_special(token):
            label = self._tokenizer.label(token)
            if self._opening.startswith(label) or label == self._closing:
                return label
        return self._detokenizer.add(token)

    def _read_start(self, token: int, piece: str, is_last: bool) -> Split:
        self.held.append(token)
        self._unsent = (self._unsent + piece).lstrip()
        if self._unsent.startswith(self._opening):
            self.phase, self.tokens = Phase.THOUGHTS, len(self.held)
            self._unsent = self._unsent.removeprefix(self._opening)
            return self._read_thoughts(is_last)
        may_open = (
            self._opening.startswith(self._unsent) if self._unsent else len(self.held) <= _MOST_LEADING_BLANKS
        )
        if piece and may_open and not is_last:
            return Split()
        self.phase = Phase.ANSWER
        return Split(answer_ids=self.held)

    def _read_thoughts(self, is_last: bool) -> Split:
        """Whitespace around the thoughts is left out, since templates add it again in later turns."""
        text = self._unsent if self._has_begun else self._unsent.lstrip()
        thought, closing, rest = text.partition(self._closing)
        if closing:
            # No grammar has checked the rest of this token, so it can't be part of a constrained answer.
            answer = "" if self._has_grammar else rest.lstrip("\n")
            self.phase = Phase.ANSWER if answer else Phase.GAP
            return Split(thought.rstrip(), answer_text=answer)
        if is_last:
            return Split((text + self._detokenizer.flush()).rstrip())
        begun = begun_length(text, self._closing)
        thought = text[: len(text) - begun].rstrip()
        self._unsent = text[len(thought) :]
        self._has_begun |= bool(thought)
        return Split(thought)


class ThoughtConstraint:
    """Leaves the thoughts free, closes them when the budget is spent, and holds the answer to its grammar."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, vocab_size: int, tags: Tags, phase: Phase, budget: int | None
    ) -> None:
        self._grammar, self._stop_token_ids = job.constraint, job.stop_token_ids
        self._tokenizer, self._vocab_size, self._budget = tokenizer, vocab_size, budget
        self._reader = ThoughtReader(tokenizer, tags, phase, job.constraint is not None)
        self._opening, self._closing = map(self._ids_of, tags)
        self._spent_at: int | None = None  # the length of the thoughts when the budget ran out

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        reader = self._reader
        answer = [one for token in taken for one in reader.add(token).answer_ids]
        if reader.phase is Phase.ANSWER and self._grammar is not None:
            return await self._grammar.masks(answer, drafts)
        allowed = (1 << self._vocab_size) - 1
        if reader.phase is Phase.THOUGHTS:
            if self._budget is not None and reader.tokens >= self._budget:
                self._spent_at = reader.tokens if self._spent_at is None else self._spent_at
                allowed = 1 << self._closing[(reader.tokens - self._spent_at) % len(self._closing)]
            elif self._grammar is not None:  # an end here would leave the request without its answer
                allowed &= ~_bits(self._stop_token_ids)
        elif self._grammar is not None:
            allowed = await self._before_answer(self._grammar)
        mask = allowed.to_bytes((self._vocab_size + 7) // 8, "little")
        return [mask] * (1 + len(drafts) if reader.phase is Phase.ANSWER else 1)

    async def _before_answer(self, grammar: Constraint) -> int:
        """Allow the answer's next token, or else the next one of the opening tag or of the gap."""
        if self._reader.phase is Phase.GAP:
            ids = [one for size in range(self._reader.gap) for one in self._ids_of("\n" * (size + 1))]
            breaks = filter(self._reader.is_gap, ids)
            return int.from_bytes((await grammar.masks([]))[0], "little") | _bits(breaks)
        # The held tokens go as drafts, since the grammar must not advance if they turn out to be the tag.
        held = self._reader.held
        masks = await grammar.masks([], held)
        allowed = int.from_bytes(masks[-1], "little") if len(masks) > len(held) else 0
        if held == self._opening[: len(held)]:
            allowed |= _bits(self._opening[len(held) :][:1])
        return allowed

    def _ids_of(self, text: str) -> list[int]:
        token = self._tokenizer.id_of(text)
        return self._tokenizer.encode(text, add_special_tokens=False) if token is None else [token]


def _bits(ids: Iterable[int]) -> int:
    return sum(1 << token for token in set(ids))
