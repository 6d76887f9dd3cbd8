"""The processes in which llguidance runs: one that holds a vocabulary, and a fork of it for each grammar.

A grammar is a stranger's program. A thread could neither be stopped nor held to a size, and a stack overflow
in it would end the server. A fork shares the vocabulary with its parent, and ends when its socket closes.

The router sends a fork its grammar and gets None. It then sends (answer, taken, drafts) and gets masks, or
(answer, None, None) to have that answer forgotten. In place of either reply, a string explains a failure.
"""

import marshal
import os
import re
import resource
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lorikeet_router.grammars.lark import to_lark
from lorikeet_router.request import Grammar

LENGTH = struct.Struct("<I")  # in front of each message
MEMORY_BYTES = 512 << 20  # for one grammar with all of its answers
_SPECIAL = b"\xff"  # llguidance's mark on a token that is no text
_COMPILING_NICENESS = 5


class _RefusalError(Exception):
    pass


def framed(message: Any) -> bytes:
    body = marshal.dumps(message)
    return LENGTH.pack(len(body)) + body


class _Vocabulary:
    """Has what `TokenizerWrapper` asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, spellings: list[bytes], end_ids: list[int]) -> None:
        # What adds no text is special, and so is an end token whatever its text. No UTF-8 has the mark.
        self.tokens = [
            raw if raw and at not in end_ids and _SPECIAL not in raw else b"%b<[%d]>" % (_SPECIAL, at)
            for at, raw in enumerate(spellings)
        ]
        self.eos_token_id = end_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text would be tokenised, and our grammars force none


class _Answers:
    """One grammar, and how far each of its answers has come."""

    def __init__(self, tokenizer: LLTokenizer, grammar: Grammar, drops_space: bool) -> None:
        os.nice(_COMPILING_NICENESS)  # on Linux, of this thread alone
        self._mask_bytes = (tokenizer.vocab_size + 7) // 8
        self._matchers: dict[int, LLMatcher] = {}
        limits = LLParserLimits(verbose_errors=False)
        try:
            lark = to_lark(grammar, drops_space)
            lark.encode()
        except UnicodeEncodeError:
            raise _RefusalError("it has half of a surrogate pair") from None
        except (ValueError, RecursionError) as error:
            raise _RefusalError(str(error)) from None
        self._start = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        if warnings := self._start.get_grammar_warnings():
            raise _RefusalError(warnings[0])
        self._mask(self._start)

    def masks(self, answer: int, taken: list[int], drafts: list[int]) -> list[bytes]:
        if (matcher := self._matchers.get(answer)) is None:
            matcher = self._matchers[answer] = self._start.deep_copy()
        matcher.consume_tokens(taken)
        masks = [self._mask(matcher)]
        if drafts:
            # On a copy, so that a draft which leads nowhere costs the answer nothing.
            with suppress(_RefusalError):
                self._look_ahead(matcher.deep_copy(), drafts, masks)
        return masks

    def forget(self, answer: int) -> None:
        self._matchers.pop(answer, None)

    def _look_ahead(self, matcher: LLMatcher, drafts: list[int], masks: list[bytes]) -> None:
        for token in drafts:
            if token >= 8 * self._mask_bytes or not masks[-1][token // 8] >> token % 8 & 1:
                return
            matcher.consume_token(token)
            masks.append(self._mask(matcher))

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise _RefusalError(matcher.get_error())
        # At a dead end llguidance offers the end token, as if the answer were whole.
        if matcher.is_stopped() and not matcher.is_accepting():
            raise _RefusalError("no text that the model can write matches it")
        return mask[: self._mask_bytes]


def _reason(refusal: _RefusalError) -> str:
    """Without the places and the excerpts, which are those of our Lark and not of what the caller sent."""
    text = re.split(r"\n +\d+ \| ", str(refusal))[0]
    text = re.sub(r"^at \d+\(\d+\): |Enable 'coerce_one_of'.*", "", text)
    if "does not fetch resources" in text:
        return "a `$ref` points outside the schema, and nothing is fetched"
    return " ".join(text.split())[:500].rstrip(".")


def _messages(line: socket.socket, cpu_seconds: float) -> Iterator[Any]:
    with line.makefile("rb") as incoming:
        while head := incoming.read(LENGTH.size):
            # CPU time, so that a busy machine fails nobody. The signal ends the process even inside Rust.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            (length,) = LENGTH.unpack(head)
            if len(body := incoming.read(length)) < length:
                return
            yield marshal.loads(body)


def _serve_grammar(line: socket.socket, tokenizer: LLTokenizer, cpu_seconds: float) -> None:
    _limit_memory()
    messages = _messages(line, cpu_seconds)
    if (first := next(messages, None)) is None:
        return
    kind, text, drops_space = first
    try:
        # A thread of its own can give way to the shard, while masks, for which the shard waits, do not.
        with ThreadPoolExecutor(1) as compiling:
            answers = compiling.submit(_Answers, tokenizer, Grammar(kind, text), drops_space).result()
    except _RefusalError as refusal:
        line.sendall(framed(_reason(refusal)))
        return
    line.sendall(framed(None))
    for answer, taken, drafts in messages:
        if taken is None:
            answers.forget(answer)
            continue
        try:
            line.sendall(framed(answers.masks(answer, taken, drafts)))
        except _RefusalError as refusal:
            line.sendall(framed(_reason(refusal)))


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it gets no memory
    if sys.platform == "linux":  # macOS refuses this limit
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MEMORY_BYTES
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or ceiling > limit:
            resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))


def _read_vocabulary() -> LLTokenizer:
    spellings, end_ids = marshal.loads(sys.stdin.buffer.read())
    return LLTokenizer(TokenizerWrapper(_Vocabulary(spellings, end_ids)), eos_token=end_ids)


def _fork_for_each(control: socket.socket, cpu_seconds: float) -> None:
    tokenizer = _read_vocabulary()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks leave no zombies
    descriptors: Sequence[int]
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as line:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve_grammar(line, tokenizer, cpu_seconds)
                except (ConnectionError, MemoryError):
                    pass
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # for all of them: in a container, nobody else might


if __name__ == "__main__":
    _fork_for_each(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2]))
