"""The shard's end of the steps' socket; see lorikeet_proto/steps.py."""

import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lorikeet_proto.shard_pb2 import StepRequest, StepResponse
from lorikeet_proto.steps import LENGTH, framed, step_socket_path

Enqueue = Callable[[StepRequest], Callable[[], StepResponse]]  # starts a step; its result waits for the end


def serve_steps(socket_path: Path, steps: Callable[[], Enqueue], overlap: bool) -> None:
    """Listen, and answer steps in order on a new thread. `steps` is called for each connection.

    With `overlap`, a second thread waits for each response and sends it while the next step is enqueued.
    A step that computes on the host has no use for that, and would lose a core to each thread that wakes.
    """
    listener = socket.create_server(step_socket_path(socket_path), family=socket.AF_UNIX)

    def serve() -> None:
        while True:
            with listener.accept()[0] as connection:
                _answer(connection, steps(), overlap)

    threading.Thread(target=serve, name="step", daemon=True).start()


def _answer(connection: socket.socket, enqueue: Enqueue, overlap: bool) -> None:
    with ThreadPoolExecutor(1, "respond") as sender:
        for request in _requests(connection):
            if overlap:
                sender.submit(_send, connection, enqueue(request))
            else:
                _send(connection, enqueue(request))


def _requests(connection: socket.socket) -> Iterator[StepRequest]:
    with connection.makefile("rb") as stream, suppress(ConnectionError):
        while len(header := stream.read(LENGTH.size)) == LENGTH.size:
            (length,) = LENGTH.unpack(header)
            if len(data := stream.read(length)) == length:
                yield StepRequest.FromString(data)


def _send(connection: socket.socket, respond: Callable[[], StepResponse]) -> None:
    data = framed(respond())
    with suppress(ConnectionError):
        connection.sendall(data)
