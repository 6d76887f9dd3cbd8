"""Compiles a grammar with llguidance, and follows its answers token by token. It runs in `worker`."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.lark import to_lark

# An answer may take any branch, and has to satisfy every matcher of that branch. One Lark grammar can't
# express this: its lexer never backtracks, so a call and a format that both start with `{` would clash.
_Branches = list[list[LLMatcher]]


class RefusalError(Exception):
    """The grammar is at fault. The message is for the caller."""


class Matchers:
    """A compiled grammar, and the parser state of each answer that follows it."""

    def __init__(
        self, tokenizer: LLTokenizer, textless: Sequence[int], grammar: Grammar, drops_space: bool
    ) -> None:
        """`textless` are the ids that add no text and don't end an answer."""
        self._tokenizer, self._textless, self._drops_space = tokenizer, textless, drops_space
        self._mask_bytes = (tokenizer.vocab_size + 7) // 8
        self._answers: dict[int, _Branches] = {}
        self._start = [[self._compile_naming_culprit(grammar)]]
        if grammar.alternative is not None:
            others = [grammar.alternative] + ([Grammar("lark", grammar.guard)] if grammar.guard else [])
            self._start.append(list(map(self._compile_naming_culprit, others)))

    def masks(self, answer: int, taken: list[int], drafts: list[int], ended: list[int]) -> list[bytes]:
        """Advance an answer by `taken`. Return its next mask, and one more for each draft token that fits.

        `ended` are other answers, whose state can be dropped.
        """
        for number in ended:
            self._answers.pop(number, None)
        branches = self._answers.get(answer) or _copy(self._start)
        branches = self._answers[answer] = _consume(branches, taken)
        masks = [self._mask(branches)]
        if drafts:
            # Drafts advance a copy, so that a rejected one leaves the answer's state unchanged.
            with suppress(RefusalError):
                self._look_ahead(_copy(branches), drafts, masks)
        return masks

    def _compile_naming_culprit(self, grammar: Grammar) -> LLMatcher:
        """Compile a grammar. If that fails, compile each tool alone, so that the error can name one."""
        try:
            return self._compile(grammar)
        except RefusalError as refusal:
            subject = {"lark": "the tools", "ebnf": "the grammar"}.get(
                grammar.kind, "the schema or regular expression"
            )
            reason, remedy = refusal, "change or simplify it"
        for name, text, strict in grammar.schemas:
            try:
                self._compile(replace(grammar, text="start: schema_0", schemas=((name, text, strict),)))
            except RefusalError as refusal:
                subject, reason = f"the schema of the tool {name!r}", refusal
                remedy += ', or send the tool without "strict": true' if strict else ""
                break
        raise RefusalError(f"{subject} can't be enforced: {reason}; {remedy}")

    def _compile(self, grammar: Grammar) -> LLMatcher:
        try:
            lark = to_lark(grammar, self._drops_space, self._textless)
            lark.encode()
        except UnicodeEncodeError:
            raise RefusalError("it has half of a surrogate pair") from None
        except (ValueError, RecursionError) as error:
            raise RefusalError(_reason(str(error))) from None
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if warnings := matcher.get_grammar_warnings():
            raise RefusalError(_reason(warnings[0]))
        self._mask([[matcher]])
        return matcher

    def _look_ahead(self, branches: _Branches, drafts: list[int], masks: list[bytes]) -> None:
        for token in drafts:
            if token >= 8 * self._mask_bytes or not masks[-1][token // 8] >> token % 8 & 1:
                return
            branches = _consume(branches, [token])
            masks.append(self._mask(branches))

    def _mask(self, branches: _Branches) -> bytes:
        if len(branches) == len(branches[0]) == 1:
            mask = self._own_mask(branches[0][0])
        else:
            allowed = 0
            for branch in branches:
                allowed |= reduce(operator.and_, (int.from_bytes(self._own_mask(one)) for one in branch))
            mask = allowed.to_bytes(self._mask_bytes) if allowed else b""
        if not mask:
            raise RefusalError("no text that the model can write matches it")
        return mask

    def _own_mask(self, matcher: LLMatcher) -> bytes:
        """Return one matcher's mask.

        It is empty at a dead end, where llguidance offers the end token as if the answer were whole.
        """
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RefusalError(_reason(matcher.get_error()))
        return b"" if matcher.is_stopped() and not matcher.is_accepting() else mask[: self._mask_bytes]


def _copy(branches: _Branches) -> _Branches:
    return [[matcher.deep_copy() for matcher in branch] for branch in branches]


def _consume(branches: _Branches, tokens: list[int]) -> _Branches:
    """Return the branches that allow the tokens. If none does, all stay, and their next mask says why."""
    return [branch for branch in branches if all(one.consume_tokens(tokens) for one in branch)] or branches


def _reason(error: str) -> str:
    """Shorten llguidance's error. Its line numbers and excerpts refer to our Lark, not to the request."""
    text = re.split(r"\n +\d+ \| ", error)[0]
    text = re.sub(r"^(?:(?:at )?\d+\(\d+\): )+|Enable 'coerce_one_of'.*", "", text)
    if "does not fetch resources" in text:
        return "a `$ref` points outside the schema, and nothing is fetched"
    return " ".join(text.split())[:500].rstrip(".")
