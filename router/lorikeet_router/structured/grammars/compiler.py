"""Turns a request's grammar into its job's constraint. A tenant's equal grammars share one compiled copy."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import partial

from cachetools import LRUCache

from lorikeet_router.engine.interface import Constraint
from lorikeet_router.errors import GenerationError, InvalidRequestError, OverloadedError
from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.processes import ForkServer
from lorikeet_router.structured.grammars.schemas import OUTLINE_DEPTHS
from lorikeet_router.structured.grammars.worker import MEMORY_BYTES
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant
from lorikeet_router.utils.helper_process import Helper, HelperError, HelperLostError, RemoteError

logger = logging.getLogger(__name__)

MOST_CHARACTERS = 1_000_000
_MOST_COMPILING = 4
_MOST_IN_USE = 256  # different grammars at once
_MOST_IDLE = 16  # grammars that stay compiled for their next request
_MOST_VOCABULARIES = 4  # fork servers that stay ready for new grammars
_ATTEMPTS = 3  # for one compilation or mask, if processes are lost through no fault of the grammar


class _Compiled:
    """A grammar and its helper process, which is started again if it is lost."""

    def __init__(
        self,
        grammar: Grammar,
        drops_space: bool,
        fork: Callable[[bool], Helper],
        slots: FairSemaphore,
        too_costly: str,
    ) -> None:
        self.tenant = current_tenant.get()
        self.answers = 0
        self.ended: list[int] = []  # answers that the helper can forget; the next call tells it
        self.helper: Helper | None = None
        self._source, self._fork, self._slots = (astuple(grammar), drops_space), fork, slots
        self._too_costly = too_costly
        has_lenient_tools = not all(strict for _, _, strict in grammar.schemas)
        self._depths = [None, *OUTLINE_DEPTHS] if has_lenient_tools else [None]  # the first is in use
        self._compiling: asyncio.Task[Helper] | None = None

    async def ready(self) -> Helper:
        if self.helper is not None and self.helper.is_alive:
            return self.helper
        if self._compiling is None or self._compiling.done():
            self._compiling = asyncio.create_task(self._compile())
        return await asyncio.shield(self._compiling)

    def close(self) -> None:
        if self._compiling is not None:
            self._compiling.cancel()
        if self.helper is not None:
            self.helper.kill()

    def blame(self, error: HelperError) -> str | None:
        """Return what is wrong with the grammar, or None if the failure is not its fault."""
        if isinstance(error, HelperLostError):
            return self._too_costly if error.over_limit else None
        assert isinstance(error, RemoteError)
        return {"RefusalError": str(error), "MemoryError": self._too_costly}.get(error.kind)

    async def _compile(self) -> Helper:
        current_tenant.set(self.tenant)  # after a loss, it is the engine's task that asks
        losses, stalled = 0, False
        async with self._slots.slot():
            while True:
                with ExitStack() as unless_compiled:
                    helper = self._fork(stalled)
                    unless_compiled.callback(helper.kill)
                    try:
                        await helper.call(*self._source, self._depths[0])
                    except HelperError as error:
                        stalled = isinstance(error, HelperLostError) and error.stalled
                        if (reason := self.blame(error)) is not None:
                            self._relax(reason)
                        else:
                            _note_loss(error, losses := losses + 1)
                    else:
                        unless_compiled.pop_all()
                        self.helper = helper
                        return helper

    def _relax(self, reason: str) -> None:
        """Go on to a shallower outline of the tools that aren't strict, or refuse the grammar."""
        if reason == self._too_costly:
            reason = f"the schema, regular expression or tools can't be enforced: {reason}"
        if len(self._depths) == 1 or self.helper is not None:  # running answers keep their grammar
            raise InvalidRequestError(reason)
        del self._depths[0]
        logger.info(
            "Tools that aren't strict are cut to an outline of %d levels, as %s", self._depths[0], reason
        )


class _GrammarConstraint:
    """One answer's `Constraint`. It keeps its tokens, to replay them in a helper that replaces a lost one."""

    def __init__(self, compiled: _Compiled, number: int) -> None:
        self._compiled, self._number = compiled, number
        self._tokens: list[int] = []
        self._helper: Helper | None = None  # the one that has seen the tokens
        self._is_open = True

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        self._tokens += taken
        compiled, losses = self._compiled, 0
        while self._is_open:
            helper = await compiled.ready()
            unseen, self._helper = list(taken) if helper is self._helper else self._tokens, helper
            ended, compiled.ended = compiled.ended, []
            try:
                masks: list[bytes] = await helper.call(self._number, unseen, list(drafts), ended)
                return masks
            except HelperError as error:
                if not (is_refusal := isinstance(error, RemoteError) and error.kind == "RefusalError"):
                    helper.kill()  # its matchers may be half advanced
                if (reason := compiled.blame(error)) is not None:
                    reason += "; simplify it" * is_refusal
                    raise InvalidRequestError(f"the answer can't go on under its grammar: {reason}") from None
                if self._is_open:
                    _note_loss(error, losses := losses + 1)
        raise GenerationError("the request has ended")

    def close(self) -> None:
        self._is_open = False
        if self._helper is not None:
            self._compiled.ended.append(self._number)


def _note_loss(error: HelperError, count: int) -> None:
    """Log that a helper was lost, and give up if that has happened too often."""
    cause = f"failed ({error})" if isinstance(error, RemoteError) else error
    logger.warning("A grammar's process %s", cause)
    if count == _ATTEMPTS:
        raise GenerationError(
            f"the server's process that enforces the format or the tools {cause}, "
            f"after {_ATTEMPTS - 1} restarts; try again"
        )


class Compiler:
    """Compiles and caches grammars. `cpu_seconds` limits each compilation and each mask."""

    def __init__(self, cpu_seconds: float = 2.0) -> None:
        self._cpu_seconds = cpu_seconds
        self._too_costly = (
            f"it takes over {cpu_seconds:g} s or {MEMORY_BYTES >> 20} MiB, or nests too deeply; simplify it"
        )
        self._slots = FairSemaphore(_MOST_COMPILING)
        self._servers: LRUCache[Hashable, ForkServer] = LRUCache(_MOST_VOCABULARIES)
        self._compiled: dict[Hashable, _Compiled] = {}  # the idle ones are in the order of their last use
        self._numbers = itertools.count()

    def close(self) -> None:
        """End all grammars' processes and the fork servers."""
        for compiled in self._compiled.values():
            compiled.close()
        for server in self._servers.values():
            server.kill()

    async def constrain(
        self,
        grammar: Grammar,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: frozenset[int],
        opens_text: bool,
        held: ExitStack,
    ) -> Constraint:
        """Return one answer's constraint, which is valid until `held` is closed.

        `opens_text` is false if the answer continues a prompt's text.
        """
        for one in (grammar, grammar.alternative):
            if one is not None and one.kind != "lark" and len(one.text) > MOST_CHARACTERS:
                raise InvalidRequestError(
                    f"a grammar, a schema or a regular expression may have at most {MOST_CHARACTERS} "
                    f"characters, and this has {len(one.text)}; shorten it"
                )
        ends = tuple(sorted(token for token in eos_token_ids if token < vocab_size))
        if not ends:
            raise InvalidRequestError("the model has no end token to end a grammar's answer with; send none")
        # An adapter's vocabulary differs from the base's only in these tokens.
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
            compiled = self._compiled[key] = _Compiled(
                grammar, drops_space, fork, self._slots, self._too_costly
            )
        answer = _GrammarConstraint(compiled, next(self._numbers))
        compiled.answers += 1
        held.callback(self._release, key, answer)
        await compiled.ready()
        return answer

    def _fork(
        self, key: Hashable, tokenizer: Tokenizer, size: int, ends: Sequence[int], stalled: bool
    ) -> Helper:
        """Fork a helper. If the last one `stalled`, it may never have been forked, so replace the server."""
        try:
            if (server := self._servers.get(key)) is not None:
                if not stalled:
                    with suppress(ConnectionError, BlockingIOError):  # it has been killed, or reads no more
                        return server.fork()
                self._servers.pop(key).kill()
            server = self._servers[key] = ForkServer(tokenizer, size, ends, self._cpu_seconds)
            return server.fork()
        except (OSError, HelperLostError) as error:
            raise OverloadedError(f"it can't start another grammar ({error}); try again shortly") from error

    def _require_room(self) -> None:
        """Leave room for others: a tenant gets another grammar only while more are free than it holds."""
        in_use = Counter(compiled.tenant for compiled in self._compiled.values() if compiled.answers)
        tenant = current_tenant.get()
        if _MOST_IN_USE - in_use.total() <= (in_use[tenant] if tenant else 0):
            raise OverloadedError(
                f"it takes {_MOST_IN_USE} different grammars at once, shared among tenants; try again shortly"
            )

    def _release(self, key: Hashable, answer: _GrammarConstraint) -> None:
        answer.close()
        compiled = self._compiled[key]
        compiled.answers -= 1
        if compiled.answers:
            return
        del self._compiled[key]
        if compiled.helper is not None and compiled.helper.is_alive and not compiled.helper.is_busy:
            self._compiled[key] = compiled
        else:
            compiled.close()  # nobody waits for its work any more
        idle = [key for key, compiled in self._compiled.items() if not compiled.answers]
        for oldest in idle[: max(0, len(idle) - _MOST_IDLE)]:
            self._compiled.pop(oldest).close()
