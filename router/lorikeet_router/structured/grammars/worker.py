"""The fork server for grammars. It holds a vocabulary, and forks a helper process for each grammar.

A grammar is untrusted code. A thread could be neither stopped nor limited in memory, and a stack overflow in
it would end the server. A fork shares llguidance's index of the vocabulary, which is slow to build.

For each grammar the router sends two sockets. The fork answers calls on the first. The server keeps the
second, the lifeline: when the router closes that, the server kills the fork and sends back its exit status.
"""

import marshal
import os
import selectors
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars.matcher import Matchers
from lorikeet_router.structured.grammars.schemas import outline
from lorikeet_router.utils.helper_process import serve

MEMORY_BYTES = 512 << 20  # for one grammar with all of its answers
_SPECIAL = b"\xff"  # llguidance's mark on a token that is no text
_COMPILING_NICENESS = 5


class _Vocabulary:
    """The interface that llguidance's `TokenizerWrapper` expects of a tokenizer."""

    bos_token_id = None

    def __init__(self, token_bytes: list[bytes], eos_token_ids: list[int]) -> None:
        # End tokens and tokens without text are special. The mark never occurs in valid UTF-8.
        self.tokens = [
            raw if raw and at not in eos_token_ids and _SPECIAL not in raw else b"%b<[%d]>" % (_SPECIAL, at)
            for at, raw in enumerate(token_bytes)
        ]
        self.eos_token_id = eos_token_ids[0]
        self.textless = [at for at, raw in enumerate(token_bytes) if not raw and at not in eos_token_ids]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text would be tokenised, and our grammars force none


class _Fork:
    """A fork's function. The first call compiles the grammar, and later ones go to `Matchers.masks`."""

    def __init__(self, tokenizer: LLTokenizer, textless: list[int]) -> None:
        self._tokenizer, self._textless = tokenizer, textless
        self._matchers: Matchers | None = None

    def __call__(self, *arguments: Any) -> list[bytes]:
        if self._matchers is not None:
            return self._matchers.masks(*arguments)
        # Compiling gives way to the shard, but masks don't, as the shard waits for them. On Linux, `nice`
        # changes only the calling thread.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_COMPILING_NICENESS,)) as thread:
            self._matchers = thread.submit(self._compile, *arguments).result()
        return []

    def _compile(self, fields: Any, drops_space: bool, outline_depth: int | None) -> Matchers:
        kind, text, schemas, alternative, *others = fields
        if outline_depth is not None:
            schemas = [
                (name, schema if strict else outline(schema, outline_depth), strict)
                for name, schema, strict in schemas
            ]
        grammar = Grammar(kind, text, schemas, alternative and Grammar(*alternative), *others)
        return Matchers(self._tokenizer, self._textless, grammar, drops_space)


def _fork_for_each(control: socket.socket, cpu_seconds: float) -> None:
    token_bytes, eos_token_ids = marshal.loads(sys.stdin.buffer.read())
    vocabulary = _Vocabulary(token_bytes, eos_token_ids)
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=eos_token_ids)
    selector = selectors.PollSelector()  # select() fails on descriptors from 1024 on
    selector.register(control, selectors.EVENT_READ)
    while selector.get_map():
        for key, _ in selector.select():
            if key.fileobj is not control:
                selector.unregister(key.fd)
                _end_fork(key.data, key.fd)
            elif descriptors := socket.recv_fds(control, 1, 2)[1]:
                with socket.socket(fileno=descriptors[0]) as connection:
                    if (pid := os.fork()) == 0:
                        for descriptor in (descriptors[1], *(one.fd for one in selector.get_map().values())):
                            os.close(descriptor)
                        try:
                            serve(
                                connection, _Fork(tokenizer, vocabulary.textless), cpu_seconds, MEMORY_BYTES
                            )
                        finally:
                            os._exit(1)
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
