"""The router's side of the processes in `worker`."""

import asyncio
import marshal
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from lorikeet_router.structured.grammars import worker
from lorikeet_router.text.tokenizer import Tokenizer

_STALL_SECONDS = 30.0  # a process that uses no CPU time would never reach its limit
_STATUS_SECONDS = 5.0
# The CPU timer, a failed allocation in Rust, a stack overflow (two signals), and one in Python.
_OVER_LIMIT = {-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, worker.OUT_OF_MEMORY}


class Ended(NamedTuple):
    """Takes the place of a reply when the process has gone."""

    cause: str  # completes "the process ..."
    over_limit: bool = False  # whether the grammar is to blame


class VocabularyProcess:
    """Holds a vocabulary and forks for each grammar. It exits once this object and its forks are gone."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], cpu_seconds: float) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        weakref.finalize(self, self._control.close)
        with theirs:
            command = [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno()), str(cpu_seconds)]
            # In its own session, Ctrl-C doesn't reach it.
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.is_usable = True
        arguments = (self._child, tokenizer, size, end_ids)
        threading.Thread(target=_feed_and_reap, args=arguments, name="vocabulary", daemon=True).start()

    def fork(self) -> "GrammarProcess":
        """Raises OSError if this process is gone, or if no descriptors are left."""
        with ExitStack() as on_failure, ExitStack() as sent:
            ours, theirs = [], []
            for _ in ("line", "lifeline"):
                near, far = socket.socketpair()
                near.setblocking(False)
                ours.append(on_failure.enter_context(near))
                theirs.append(sent.enter_context(far).fileno())
            socket.send_fds(self._control, [b"."], theirs)
            on_failure.pop_all()
        return GrammarProcess(self, *ours)

    def kill(self) -> None:
        """Its forks keep running."""
        self.is_usable = False
        self._child.kill()


def _feed_and_reap(
    child: subprocess.Popen[bytes], tokenizer: Tokenizer, size: int, ends: Sequence[int]
) -> None:
    child.communicate(marshal.dumps(([tokenizer.bytes_of(at) for at in range(size)], list(ends))))


class GrammarProcess:
    """One grammar's fork. Any number of questions may be under way, and replies come in their order.

    When the lifeline closes, the parent kills the fork and sends back its exit status.
    """

    def __init__(self, parent: VocabularyProcess, line: socket.socket, lifeline: socket.socket) -> None:
        self._parent = weakref.ref(parent)
        self._line, self._lifeline = line, lifeline
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._ended = Ended("was stopped")
        self._has_replied = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(self._clean_up)

    @property
    def is_alive(self) -> bool:
        return not (self._reading.done() or self._reading.cancelling())

    @property
    def is_working(self) -> bool:
        return bool(self._waiting)

    def tell(self, message: object) -> None:
        if self._writer is None:
            self._unsent.append(worker.add_special_tokens(message))
        elif not self._writer.is_closing():
            self._writer.write(worker.add_special_tokens(message))

    def ask(self, question: object) -> asyncio.Future[Any]:
        """The future's result is the reply, or `Ended`."""
        reply = asyncio.get_running_loop().create_future()
        if self.is_alive:
            self._waiting.append(reply)
            self.tell(question)
            if len(self._waiting) == 1:
                self._reset_watchdog()
        else:
            reply.set_result(self._ended)
        return reply

    def kill(self) -> None:
        self._reading.cancel()

    async def _read(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._line, limit=1 << 20)
        self._writer.writelines(self._unsent)
        self._unsent.clear()
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = worker.LENGTH.unpack(await reader.readexactly(worker.LENGTH.size))
                message = marshal.loads(await reader.readexactly(length))
                if not (reply := self._waiting.popleft()).cancelled():
                    reply.set_result(message)
                self._has_replied = True
                self._reset_watchdog()
        self._ended = await self._cause_of_death()

    async def _cause_of_death(self) -> Ended:
        with suppress(OSError, ValueError):  # no status comes if the parent is gone too
            self._lifeline.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_STATUS_SECONDS):
                status = int(await asyncio.get_running_loop().sock_recv(self._lifeline, 16))
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return Ended(cause, status in _OVER_LIMIT)
        self._replace_parent()
        return Ended("was lost with its parent")

    def _reset_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._waiting:
            self._watchdog = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._stalled)

    def _stalled(self) -> None:
        self._ended = Ended(f"gave no answer in {_STALL_SECONDS:g} s")
        self.kill()
        if not self._has_replied:  # it may never have been forked
            self._replace_parent()

    def _replace_parent(self) -> None:
        if (parent := self._parent()) is not None:
            parent.kill()

    def _clean_up(self, _: object) -> None:
        self._lifeline.close()
        if self._writer is None:
            self._line.close()
        else:
            self._writer.transport.abort()
        while self._waiting:
            if not (reply := self._waiting.popleft()).cancelled():
                reply.set_result(self._ended)
        self._reset_watchdog()
