"""A request's grammar to its job's constraint. Requests with equal grammars share one compiled copy."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from socket import socket
from typing import Any

from lorikeet_router.errors import InvalidRequestError, OverloadedError
from lorikeet_router.grammars.processes import Ended, GrammarProcess, VocabularyProcess
from lorikeet_router.grammars.worker import MEMORY_BYTES
from lorikeet_router.jobs import Constraint
from lorikeet_router.request import Grammar
from lorikeet_router.text.tokenizer import Tokenizer

MOST_CHARACTERS = 250_000
_MOST_IN_USE = 256  # different grammars
_MOST_IDLE = 16  # kept compiled for their next request
_MOST_VOCABULARIES = 4  # kept ready for new grammars


@dataclass(slots=True)
class _Compiled:
    process: GrammarProcess
    verdict: asyncio.Future[Any]  # None, or why the grammar can't be used
    answers: int = 0

    @property
    def is_idle(self) -> bool:
        return self.answers == 0 and not self.process.is_working


@dataclass(frozen=True, slots=True)
class _Answer:
    """A `Constraint`."""

    process: GrammarProcess
    number: int
    too_costly: str

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        reply = await self.process.ask((self.number, list(taken), list(drafts)))
        if isinstance(reply, list):
            return reply
        reason = self.too_costly if isinstance(reply, Ended) else reply
        raise InvalidRequestError(f"the answer can't go on under its grammar: {reason}; simplify the grammar")


class Compiler:
    def __init__(self, cpu_seconds: float = 2.0) -> None:
        """`cpu_seconds` is for compiling a grammar, and for each of its masks."""
        self._cpu_seconds = cpu_seconds
        self._too_costly = f"it takes over {cpu_seconds:g} s or {MEMORY_BYTES >> 20} MiB, or nests too deeply"
        self._vocabularies: OrderedDict[Hashable, VocabularyProcess] = OrderedDict()
        self._compiled: OrderedDict[Hashable, _Compiled] = OrderedDict()
        self._numbers = itertools.count()

    async def constrain(
        self,
        grammar: Grammar,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_ids: frozenset[int],
        opens_text: bool,
        held: ExitStack,
    ) -> Constraint:
        """For one answer, until `held` is closed. `opens_text` is false if it continues a prompt's text."""
        if len(grammar.text) > MOST_CHARACTERS:
            raise InvalidRequestError(
                f"a schema or a regular expression may have at most {MOST_CHARACTERS} characters, "
                f"and this has {len(grammar.text)}; shorten it"
            )
        ends = tuple(sorted(token for token in end_ids if token < vocab_size))
        if not ends:
            raise InvalidRequestError("the model has no end token to end a grammar's answer with; send none")
        # All of a server's tokenizers are the base's, but for these changes.
        added = tuple((at, tokenizer.bytes_of(at)) for at in sorted(tokenizer.changes.tokens))
        vocabulary = (vocab_size, ends, added)
        drops_space = opens_text and tokenizer.drops_opening_space
        key = (vocabulary, grammar, drops_space)

        compiled = self._compiled.get(key)
        if compiled is None or not compiled.process.is_alive:
            self._make_room()
            process = GrammarProcess(self._fork(vocabulary, tokenizer, vocab_size, ends))
            verdict = process.ask((grammar.kind, grammar.text, drops_space))
            compiled = self._compiled[key] = _Compiled(process, verdict)
        self._compiled.move_to_end(key)
        answer = _Answer(compiled.process, next(self._numbers), self._too_costly)
        compiled.answers += 1
        held.callback(self._release, compiled, answer.number)

        if (refusal := await asyncio.shield(compiled.verdict)) is not None:
            reason = self._too_costly if isinstance(refusal, Ended) else refusal
            raise InvalidRequestError(
                f"the schema or regular expression can't be enforced: {reason}; change or simplify it"
            )
        return answer

    def _fork(self, key: Hashable, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> socket:
        try:
            if (parent := self._vocabularies.get(key)) is not None:
                self._vocabularies.move_to_end(key)
                with suppress(ConnectionError):  # it has been killed
                    return parent.fork()
            parent = self._vocabularies[key] = VocabularyProcess(tokenizer, size, ends, self._cpu_seconds)
            if len(self._vocabularies) > _MOST_VOCABULARIES:
                self._vocabularies.popitem(last=False)
            return parent.fork()
        except OSError as error:
            raise OverloadedError(f"it can't start another grammar ({error}); try again shortly") from error

    def _make_room(self) -> None:
        self._forget_idle()
        # One that still compiles counts even if its request has gone.
        if sum(not compiled.is_idle for compiled in self._compiled.values()) >= _MOST_IN_USE:
            raise OverloadedError(f"it takes {_MOST_IN_USE} different grammars at once; try again shortly")

    def _release(self, compiled: _Compiled, number: int) -> None:
        compiled.answers -= 1
        compiled.process.tell((number, None, None))
        if compiled.answers == 0:
            self._forget_idle()

    def _forget_idle(self) -> None:
        for key in [key for key, compiled in self._compiled.items() if not compiled.process.is_alive]:
            del self._compiled[key]
        idle = [key for key, compiled in self._compiled.items() if compiled.is_idle]
        for key in idle[: max(0, len(idle) - _MOST_IDLE)]:
            self._compiled.pop(key).process.end()
