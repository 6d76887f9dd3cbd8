"""Overlaps receiving and sending with the steps, so that there is no pause between two steps."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import grpc

Request = TypeVar("Request")
Response = TypeVar("Response")


def pipelined_map(step: Callable[[Request], Response], requests: Iterator[Request]) -> Iterator[Response]:
    """Like `map`, but other threads receive and send. gRPC takes about 0.4 ms for the two."""
    responses = SimpleQueue[Future[Response] | None]()

    def receive() -> None:
        try:
            with ThreadPoolExecutor(1, "step") as stepping, suppress(grpc.RpcError):  # the router has gone
                for request in requests:
                    responses.put(stepping.submit(step, request))
        finally:
            responses.put(None)

    threading.Thread(target=receive, name="receive", daemon=True).start()
    while response := responses.get():
        yield response.result()
