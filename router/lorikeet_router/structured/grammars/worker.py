"""The processes in which llguidance runs: one that holds a vocabulary, and a fork of it for each grammar.

A grammar is a stranger's program. A thread could neither be stopped nor held to a size, and a stack overflow
in it would end the server. A fork shares the vocabulary with its parent.

For each grammar the router sends the parent two sockets. The fork gets the line. The parent keeps the
lifeline: when the router closes that, the parent kills the fork and sends back its exit status.

The router sends a fork its grammar and gets None. It then sends (answer, taken, drafts) and gets masks, or
(answer, None, None) to have that answer forgotten. In place of either reply, a string explains a failure.
"""

import marshal
import os
import resource
import selectors
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from llguidance import LLTokenizer, TokenizerWrapper

from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.matcher import Matchers, RefusalError

LENGTH = struct.Struct("<I")  # in front of each message
MEMORY_BYTES = 512 << 20  # for one grammar with all of its answers
OUT_OF_MEMORY = 3  # a fork's exit status
_SPECIAL = b"\xff"  # llguidance's mark on a token that is no text
_COMPILING_NICENESS = 5


def add_special_tokens(message: Any) -> bytes:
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
        self.textless = [at for at, raw in enumerate(spellings) if not raw and at not in end_ids]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text would be tokenised, and our grammars force none


def _messages(line: socket.socket, cpu_seconds: float) -> Iterator[Any]:
    with line.makefile("rb") as incoming:
        while head := incoming.read(LENGTH.size):
            # CPU time, so that a busy machine fails nobody. The signal ends the process even inside Rust.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            (length,) = LENGTH.unpack(head)
            if len(body := incoming.read(length)) < length:
                return
            yield marshal.loads(body)


def _grammar(kind: Any, text: str, schemas: Any, alternative: Any, guard: str) -> Grammar:
    return Grammar(kind, text, schemas, alternative and _grammar(*alternative), guard)


def _serve_grammar(line: socket.socket, tokenizer: LLTokenizer, textless: list[int], seconds: float) -> None:
    _limit_memory()
    messages = _messages(line, seconds)
    if (first := next(messages, None)) is None:
        return
    fields, drops_space = first
    try:
        # A thread of its own can give way to the shard, while masks, for which the shard waits, do not.
        # On Linux, `nice` changes one thread alone.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_COMPILING_NICENESS,)) as thread:
            matchers = thread.submit(Matchers, tokenizer, textless, _grammar(*fields), drops_space).result()
    except RefusalError as refusal:
        line.sendall(add_special_tokens(str(refusal)))
        return
    line.sendall(add_special_tokens(None))
    for answer, taken, drafts in messages:
        if taken is None:
            matchers.forget(answer)
            continue
        try:
            line.sendall(add_special_tokens(matchers.masks(answer, taken, drafts)))
        except RefusalError as refusal:
            line.sendall(add_special_tokens(str(refusal)))


def _run_fork(line: socket.socket, tokenizer: LLTokenizer, textless: list[int], seconds: float) -> NoReturn:
    status = 1
    try:
        with suppress(ConnectionError):
            _serve_grammar(line, tokenizer, textless, seconds)
        status = 0
    except MemoryError:
        status = OUT_OF_MEMORY
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it gets no memory
    if sys.platform == "linux":  # macOS refuses this limit
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MEMORY_BYTES
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or ceiling > limit:
            resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))


def _fork_for_each(control: socket.socket, cpu_seconds: float) -> None:
    spellings, end_ids = marshal.loads(sys.stdin.buffer.read())
    vocabulary = _Vocabulary(spellings, end_ids)
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_ids)
    selector = selectors.PollSelector()  # select() fails on descriptors from 1024 on
    selector.register(control, selectors.EVENT_READ)
    while selector.get_map():
        for key, _ in selector.select():
            if key.fileobj is not control:
                selector.unregister(key.fd)
                _end_fork(key.data, key.fd)
            elif descriptors := socket.recv_fds(control, 1, 2)[1]:
                with socket.socket(fileno=descriptors[0]) as line:
                    if (pid := os.fork()) == 0:
                        for descriptor in (descriptors[1], *(one.fd for one in selector.get_map().values())):
                            os.close(descriptor)
                        _run_fork(line, tokenizer, vocabulary.textless, cpu_seconds)
                selector.register(descriptors[1], selectors.EVENT_READ, pid)
            else:
                selector.unregister(control)


def _end_fork(pid: int, lifeline: int) -> None:
    os.kill(pid, signal.SIGKILL)  # one that has died is still a zombie, and keeps its status
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(ConnectionError):
        os.write(lifeline, b"%d" % status)
    os.close(lifeline)


if __name__ == "__main__":
    _fork_for_each(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2]))
