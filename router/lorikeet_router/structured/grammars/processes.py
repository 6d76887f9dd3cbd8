"""The router's side of the fork server in `worker`."""

import asyncio
import marshal
import socket
import subprocess
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from lorikeet_router.structured.grammars import worker
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.helper_process import Helper, spawn


class ForkServer:
    """A process that holds a vocabulary, and forks a helper for each grammar.

    It exits once this object and its forks are gone.
    """

    def __init__(
        self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int], cpu_seconds: float
    ) -> None:
        child, self._control = spawn(worker.__name__, cpu_seconds, stdin=subprocess.PIPE)
        self._child = child
        self._control.setblocking(False)
        weakref.finalize(self, self._control.close)

        def feed_and_reap() -> None:
            child.communicate(
                marshal.dumps(([tokenizer.bytes_of(at) for at in range(size)], list(eos_token_ids)))
            )

        threading.Thread(target=feed_and_reap, name="vocabulary", daemon=True).start()

    def fork(self) -> Helper:
        """Start a grammar's helper. Raise OSError if the server is gone, or if no descriptors are left."""
        with ExitStack() as on_failure, ExitStack() as sent:
            ours, theirs = [], []
            for _ in ("connection", "lifeline"):
                near, far = socket.socketpair()
                near.setblocking(False)
                ours.append(on_failure.enter_context(near))
                theirs.append(sent.enter_context(far).fileno())
            socket.send_fds(self._control, [b"."], theirs)
            on_failure.pop_all()
        connection, lifeline = ours
        helper = Helper(connection, lifeline.close, partial(_exit_status, lifeline))
        weakref.finalize(helper, lifeline.close)
        return helper

    def kill(self) -> None:
        """Kill the server. Its forks keep running."""
        self._child.kill()


async def _exit_status(lifeline: socket.socket) -> int:
    """Ask the fork server how a fork has ended."""
    with lifeline.dup() as own:  # the helper may close the original during the wait
        own.shutdown(socket.SHUT_WR)
        if not (status := await asyncio.get_running_loop().sock_recv(own, 16)):
            raise ConnectionError("the fork server has gone too")
    return int(status)
