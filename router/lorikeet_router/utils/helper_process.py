"""Calls a function in a helper process.

Helpers run work that would hold the GIL against every stream, that has to be stopped if it takes too long, or
that imports what the router must not. They are fresh interpreters, because a process with threads can't fork
safely. A helper exits when its socket closes, so it doesn't outlive the server.

Each message is a length followed by `marshal` data, so only built-in types can be sent. A request is the
function's arguments. A reply is (None, result), or the name and the message of the exception that it raised.
"""

import asyncio
import marshal
import pkgutil
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from logging import getLogger
from pathlib import Path
from typing import Any

from lorikeet_router.utils.fair_share import FairSemaphore

logger = getLogger(__name__)

STALL_SECONDS = 30.0  # a process that uses no CPU time would never reach its CPU limit
_LENGTH = struct.Struct("<I")
# The CPU timer, a failed allocation in Rust, and the two signals of a stack overflow.
_LIMIT_STATUSES = {-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS}


class HelperError(Exception):
    """A call to a helper failed."""


class RemoteError(HelperError):
    """The function raised an exception, whose class has the name `kind`. The helper is still usable."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message or kind)
        self.kind = kind


class HelperLostError(HelperError):
    """The helper ended before it replied. The message completes the sentence "The process ..."."""

    def __init__(self, cause: str, status: int | None = None, stalled: bool = False) -> None:
        super().__init__(cause)
        self.status, self.stalled = status, stalled
        self.over_limit = status in _LIMIT_STATUSES  # the work is to blame, so a retry is pointless

    @classmethod
    def from_status(cls, status: int) -> "HelperLostError":
        return cls(
            f"was killed by signal {-status}" if status < 0 else f"exited with status {status}", status
        )


class Helper:
    """The router's end of a helper. Many calls may be in flight, and they are answered in order."""

    def __init__(
        self, connection: socket.socket, stop: Callable[[], None], exit_status: Callable[[], Awaitable[int]]
    ) -> None:
        """`stop` kills the process. `exit_status` waits for its end, or raises OSError if that is unknown."""
        connection.setblocking(False)
        weakref.finalize(self, connection.close)
        self._socket, self._stop, self._exit_status = connection, stop, exit_status
        self._unsent, self._received = bytearray(), bytearray()
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._deadline: asyncio.TimerHandle | None = None
        self._stall_seconds = STALL_SECONDS
        self._exiting: asyncio.Task[None] | None = None
        self._loss: HelperLostError | None = None

    @classmethod
    def start(cls, function: str, cpu_seconds: float = 0, memory_bytes: int = 0) -> "Helper":
        """Start a process for `function`, as in "package.module:name". The CPU limit is for each call."""
        child, connection = spawn(__name__, function, cpu_seconds, memory_bytes)
        status: Future[int] = Future()
        status.set_running_or_notify_cancel()  # so that a cancelled waiter can't cancel it
        threading.Thread(target=lambda: status.set_result(child.wait()), name="reaper", daemon=True).start()
        return cls(connection, child.kill, lambda: asyncio.wrap_future(status))

    @property
    def is_alive(self) -> bool:
        try:
            return self._loss is None and self._socket.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    @property
    def is_busy(self) -> bool:
        return bool(self._replies)

    async def call(self, *arguments: object, stall_seconds: float | None = None) -> Any:
        """Return the function's result. A helper that sends no reply for `stall_seconds` is killed."""
        if self._loss is not None:
            raise self._loss
        self._unsent += _encode(arguments)
        if not self._replies:  # an idle helper isn't registered with any event loop
            self._loop, self._stall_seconds = asyncio.get_running_loop(), stall_seconds or STALL_SECONDS
            self._loop.add_reader(self._socket.fileno(), self._read)
            self._reset_deadline()
        self._replies.append(reply := self._loop.create_future())
        self._write()
        return _decode(await reply)

    def kill(self, loss: HelperLostError | None = None) -> None:
        """End the process, and fail the calls in flight."""
        if self._loss is not None:
            return
        self._loss = loss or HelperLostError("was stopped")
        if self._replies:
            self._unregister()
        while self._replies:
            if not (reply := self._replies.popleft()).cancelled():
                reply.set_exception(self._loss)
        if self._exiting is not None:
            self._exiting.cancel()
        self._socket.close()
        self._stop()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the process has gone, which `_read` reports
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self._loop.remove_reader(self._socket.fileno())
            self._exiting = self._loop.create_task(self._report_exit())
        self._received += chunk
        while len(self._received) >= _LENGTH.size:
            if len(self._received) < (end := _LENGTH.size + _LENGTH.unpack_from(self._received)[0]):
                break
            if not (reply := self._replies.popleft()).cancelled():
                reply.set_result(self._received[_LENGTH.size : end])
            del self._received[:end]
            if self._replies:
                self._reset_deadline()
            else:
                self._unregister()

    async def _report_exit(self) -> None:
        try:
            self.kill(HelperLostError.from_status(await self._exit_status()))
        except OSError:
            self.kill(HelperLostError("was lost with its parent"))

    def _reset_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self._loop.call_later(
            self._stall_seconds, lambda: self.kill(_stall(self._stall_seconds))
        )

    def _unregister(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


class HelperPool:
    """Up to `size` helpers for one function, started on demand and shared fairly among tenants."""

    def __init__(self, function: str, size: int, cpu_seconds: float = 0, memory_bytes: int = 0) -> None:
        self._function, self._size, self._limits = function, size, (cpu_seconds, memory_bytes)
        self._slots = FairSemaphore(size)
        self._idle: list[Helper] = []

    async def call(self, *arguments: object) -> Any:
        """Call an idle helper, and a new one if that is lost through no fault of the work."""
        async with self._slots.slot():
            self._idle = [helper for helper in self._idle if helper.is_alive]
            try:
                return await self._call(self._idle.pop() if self._idle else None, arguments)
            except HelperLostError as loss:
                if loss.over_limit:
                    raise
                logger.warning("The helper process for %s %s", self._function, loss)
                return await self._call(None, arguments)

    async def call_once(self, *arguments: object, timeout: float) -> Any:
        """Call a new helper and end it afterwards, for rare work that takes much memory."""
        async with self._slots.slot():
            helper = Helper.start(self._function, *self._limits)
            try:
                return await helper.call(*arguments, stall_seconds=timeout)
            finally:
                helper.kill()

    def close(self) -> None:
        """End the idle helpers. A busy one ends when its call is cancelled."""
        while self._idle:
            self._idle.pop().kill()

    async def _call(self, helper: Helper | None, arguments: tuple[object, ...]) -> Any:
        helper = helper or Helper.start(self._function, *self._limits)
        try:
            return await helper.call(*arguments)
        finally:
            # A helper is still busy if the caller was cancelled.
            if helper.is_busy or not helper.is_alive or len(self._idle) == self._size:
                helper.kill()
            else:
                self._idle.append(helper)


def call_blocking(function: str, *arguments: object, timeout: float | None = None) -> Any:
    """Call `function` once in a new helper, from code that needs no event loop."""
    child, connection = spawn(__name__, function, 0, 0)
    with child, connection:
        try:
            connection.settimeout(timeout)
            with suppress(ConnectionError), connection.makefile("rb") as incoming:
                connection.sendall(_encode(arguments))
                if (reply := _receive(incoming.read)) is not None:
                    return _decode(reply)
            raise HelperLostError.from_status(child.wait())
        except TimeoutError:
            raise _stall(timeout or 0) from None
        finally:
            child.kill()


def spawn(
    module: str, *argv: object, stdin: int = subprocess.DEVNULL
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module, with the descriptor of its socket as the first argument. Return our end of the socket."""
    # What libraries print would spoil the server's log. In its own session, Ctrl-C doesn't reach the helper.
    streams: dict[str, Any] = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            command = [sys.executable, "-P", "-m", module, *map(str, (theirs.fileno(), *argv))]
            child = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **streams)
            on_failure.pop_all()
    except OSError as error:
        raise HelperLostError(f"could not be started ({error.strerror})") from error
    return child, ours


def serve(
    connection: socket.socket, function: Callable[..., object], cpu_seconds: float, memory_bytes: int
) -> None:
    """Answer calls until the socket closes. This is the helper's side. A limit of 0 means none."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it gets no memory
    if memory_bytes and sys.platform == "linux":  # macOS refuses this limit
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory_bytes
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or ceiling > limit:
            resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))
    with suppress(ConnectionError), connection.makefile("rb") as incoming:
        while (request := _receive(incoming.read)) is not None:
            # CPU time, so that a busy machine fails nobody. The signal ends the process even in native code.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            try:
                reply = _encode((None, function(*marshal.loads(request))))
            except Exception as error:
                reply = _encode((type(error).__name__, str(error)[:2000]))
            connection.sendall(reply)


def _encode(message: Any) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


def _receive(read: Callable[[int], bytes]) -> bytes | None:
    """Read one message from a blocking stream, or return None if the stream ends first."""
    if len(head := read(_LENGTH.size)) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(head)
    return body if len(body := read(length)) == length else None


def _decode(reply: bytes) -> Any:
    kind, value = marshal.loads(reply)
    if kind is not None:
        raise RemoteError(kind, value)
    return value


def _stall(seconds: float) -> HelperLostError:
    return HelperLostError(f"gave no answer in {seconds:g} s", stalled=True)


def _main(descriptor: str, function: str, cpu_seconds: str, memory_bytes: str) -> None:
    with suppress(Exception):  # imports don't count against the limits; a call reports their failure
        pkgutil.resolve_name(function)
    connection = socket.socket(fileno=int(descriptor))
    serve(
        connection, lambda *args: pkgutil.resolve_name(function)(*args), float(cpu_seconds), int(memory_bytes)
    )


if __name__ == "__main__":
    _main(*sys.argv[1:])
