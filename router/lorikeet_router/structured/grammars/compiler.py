"""Turns a request's grammar into its job's constraint. A tenant's equal grammars share one compiled copy."""

import asyncio
import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import partial

from lorikeet_router.engine.interface import Constraint
from lorikeet_router.errors import GenerationError, InvalidRequestError, OverloadedError
from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.processes import Ended, GrammarProcess, VocabularyProcess
from lorikeet_router.structured.grammars.worker import MEMORY_BYTES
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant

logger = logging.getLogger(__name__)

MOST_CHARACTERS = 1_000_000
_MOST_COMPILING = 4
_MOST_IN_USE = 256  # different grammars
_MOST_IDLE = 16  # kept compiled for their next request
_MOST_VOCABULARIES = 4  # kept ready for new grammars
_ATTEMPTS = 3  # at one compilation or mask, if processes are lost through no fault of the grammar


class _Compiled:
    """A grammar and its process, which is started again if it is lost."""

    def __init__(
        self, source: object, fork: Callable[[], GrammarProcess], slots: FairSemaphore, too_costly: str
    ) -> None:
        self.tenant = current_tenant.get()
        self.answers = 0
        self.too_costly = too_costly
        self.process: GrammarProcess | None = None
        self._source, self._fork, self._slots = source, fork, slots
        self._compiling: asyncio.Task[GrammarProcess] | None = None

    @property
    def is_ready(self) -> bool:
        return self.process is not None and self.process.is_alive

    async def ready(self) -> GrammarProcess:
        if self.process is not None and self.process.is_alive:
            return self.process
        if self._compiling is None or self._compiling.done():
            self._compiling = asyncio.create_task(self._compile())
        return await asyncio.shield(self._compiling)

    def close(self) -> None:
        if self._compiling is not None:
            self._compiling.cancel()
        if self.process is not None:
            self.process.kill()

    async def _compile(self) -> GrammarProcess:
        current_tenant.set(self.tenant)  # after a loss, it is the engine's task that asks
        async with self._slots.slot():
            for _ in range(_ATTEMPTS):
                with ExitStack() as unless_compiled:
                    process = self._fork()
                    unless_compiled.callback(process.kill)
                    reply = await process.ask(self._source)
                    if reply is None:
                        unless_compiled.pop_all()
                        self.process = process
                        return process
                if isinstance(reply, str):
                    raise InvalidRequestError(reply)
                if reply.over_limit:
                    raise InvalidRequestError(
                        f"the schema, regular expression or tools can't be enforced: {self.too_costly}"
                    )
                logger.warning("A grammar's process %s", reply.cause)
        raise _lost(reply)


class _Answer:
    """A `Constraint`. It remembers its tokens, to replay them in a process that replaces a lost one."""

    def __init__(self, compiled: _Compiled, number: int) -> None:
        self._compiled, self._number = compiled, number
        self._tokens: list[int] = []
        self._process: GrammarProcess | None = None  # the one that has seen them
        self._is_open = True

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        self._tokens += taken
        for _ in range(_ATTEMPTS):
            if not self._is_open:
                raise GenerationError("the request has ended")
            process = await self._compiled.ready()
            unseen, self._process = list(taken) if process is self._process else self._tokens, process
            reply = await process.ask((self._number, unseen, list(drafts)))
            if isinstance(reply, list):
                return reply
            if isinstance(reply, str) or reply.over_limit:
                reason = f"{reply}; simplify it" if isinstance(reply, str) else self._compiled.too_costly
                raise InvalidRequestError(f"the answer can't go on under its grammar: {reason}")
            if self._is_open:
                logger.warning("A grammar's process %s", reply.cause)
        raise _lost(reply)

    def close(self) -> None:
        self._is_open = False
        if self._process is not None:
            self._process.tell((self._number, None, None))


def _lost(ended: Ended) -> GenerationError:
    return GenerationError(
        f"the server's process that enforces the format or the tools {ended.cause}, "
        f"after {_ATTEMPTS - 1} restarts; try again"
    )


class Compiler:
    def __init__(self, cpu_seconds: float = 2.0) -> None:
        """`cpu_seconds` is for compiling a grammar, and for each of its masks."""
        self._cpu_seconds = cpu_seconds
        self._too_costly = (
            f"it takes over {cpu_seconds:g} s or {MEMORY_BYTES >> 20} MiB, or nests too deeply; simplify it"
        )
        self._slots = FairSemaphore(_MOST_COMPILING)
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
        for one in (grammar, grammar.alternative):
            if one is not None and one.kind != "lark" and len(one.text) > MOST_CHARACTERS:
                raise InvalidRequestError(
                    f"a schema or a regular expression may have at most {MOST_CHARACTERS} characters, "
                    f"and this has {len(one.text)}; shorten it"
                )
        ends = tuple(sorted(token for token in end_ids if token < vocab_size))
        if not ends:
            raise InvalidRequestError("the model has no end token to end a grammar's answer with; send none")
        # All of a server's tokenizers are the base's, but for these changes.
        added = tuple((at, tokenizer.bytes_of(at)) for at in sorted(tokenizer.changes.tokens))
        vocabulary = (vocab_size, ends, added)
        drops_space = opens_text and tokenizer.drops_opening_space
        # Tenants share no process, since its answers wait for each other and share its limits.
        key = (current_tenant.get(), vocabulary, grammar, drops_space)

        compiled = self._compiled.get(key)
        if compiled is None or not compiled.answers:
            self._require_room()
        if compiled is None:
            fork = partial(self._fork, vocabulary, tokenizer, vocab_size, ends)
            source = (astuple(grammar), drops_space)
            compiled = self._compiled[key] = _Compiled(source, fork, self._slots, self._too_costly)
        self._compiled.move_to_end(key)
        answer = _Answer(compiled, next(self._numbers))
        compiled.answers += 1
        held.callback(self._release, key, answer)
        await compiled.ready()
        return answer

    def _fork(self, key: Hashable, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> GrammarProcess:
        try:
            if (parent := self._vocabularies.get(key)) is not None and parent.is_usable:
                self._vocabularies.move_to_end(key)
                with suppress(ConnectionError, BlockingIOError):  # it has been killed, or reads no more
                    return parent.fork()
                parent.kill()
            parent = self._vocabularies[key] = VocabularyProcess(tokenizer, size, ends, self._cpu_seconds)
            if len(self._vocabularies) > _MOST_VOCABULARIES:
                self._vocabularies.popitem(last=False)
            return parent.fork()
        except OSError as error:
            raise OverloadedError(f"it can't start another grammar ({error}); try again shortly") from error

    def _require_room(self) -> None:
        """Leave room for others: a tenant gets another grammar only while more are free than it holds."""
        in_use = Counter(compiled.tenant for compiled in self._compiled.values() if compiled.answers)
        tenant = current_tenant.get()
        if _MOST_IN_USE - in_use.total() <= (in_use[tenant] if tenant else 0):
            raise OverloadedError(
                f"it takes {_MOST_IN_USE} different grammars at once, shared among tenants; try again shortly"
            )

    def _release(self, key: Hashable, answer: _Answer) -> None:
        answer.close()
        compiled = self._compiled[key]
        compiled.answers -= 1
        if compiled.answers:
            return
        if not compiled.is_ready or (compiled.process and compiled.process.is_working):
            self._compiled.pop(key).close()  # nobody waits for that work any more
        idle = [key for key, compiled in self._compiled.items() if not compiled.answers]
        for oldest in idle[: max(0, len(idle) - _MOST_IDLE)]:
            self._compiled.pop(oldest).close()
