"""The router's side of the processes in `worker`."""

import asyncio
import marshal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lorikeet_router.grammars import worker
from lorikeet_router.text.tokenizer import Tokenizer


class Ended:
    """In place of a reply: the process has gone, nearly always because it passed its limits."""


class VocabularyProcess:
    """It ends after this object and its own forks have, so it can't outlive the server."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], cpu_seconds: float) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        weakref.finalize(self, self._control.close)
        arguments = (theirs, tokenizer, size, end_ids, cpu_seconds)
        threading.Thread(target=_run, args=arguments, name="vocabulary", daemon=True).start()

    def fork(self) -> socket.socket:
        """The line to a new fork, which may be written to at once. Raises OSError if none can be had."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours


def _run(
    control: socket.socket, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], cpu_seconds: float
) -> None:
    command = [sys.executable, "-P", "-m", worker.__name__, str(control.fileno()), str(cpu_seconds)]
    with control, tempfile.TemporaryFile() as vocabulary:
        marshal.dump(([tokenizer.bytes_of(at) for at in range(size)], list(end_ids)), vocabulary)
        vocabulary.seek(0)
        # In its own session, Ctrl-C doesn't reach it.
        child = subprocess.Popen(
            command, stdin=vocabulary, pass_fds=[control.fileno()], start_new_session=True
        )
    child.wait()


class GrammarProcess:
    """Replies come in the order of the questions, of which any number may be under way."""

    def __init__(self, line: socket.socket) -> None:
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._reading = asyncio.create_task(self._read(line))
        self._reading.add_done_callback(self._fail_waiting)

    @property
    def is_alive(self) -> bool:
        return not self._reading.done()

    @property
    def is_working(self) -> bool:
        return bool(self._waiting)

    def tell(self, message: object) -> None:
        if self._writer is None:
            self._unsent.append(worker.framed(message))
        elif not self._writer.is_closing():
            self._writer.write(worker.framed(message))

    def ask(self, question: object) -> asyncio.Future[Any]:
        """The future's result is the reply, or `Ended`."""
        reply = asyncio.get_running_loop().create_future()
        if self.is_alive:
            self._waiting.append(reply)
            self.tell(question)
        else:
            reply.set_result(Ended())
        return reply

    def end(self) -> None:
        self._reading.cancel()

    async def _read(self, line: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=line, limit=1 << 20)
        try:
            self._writer.writelines(self._unsent)
            self._unsent.clear()
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = worker.LENGTH.unpack(await reader.readexactly(worker.LENGTH.size))
                    message = marshal.loads(await reader.readexactly(length))
                    if not (reply := self._waiting.popleft()).cancelled():
                        reply.set_result(message)
        finally:
            self._writer.close()

    def _fail_waiting(self, _: object) -> None:
        while self._waiting:
            if not (reply := self._waiting.popleft()).cancelled():
                reply.set_result(Ended())
