import socket
import tempfile
import threading
from pathlib import Path

import pytest

from lorikeet_proto.shard_pb2 import Outcome, Start, StepRequest, StepResponse
from lorikeet_proto.steps import framed, step_socket_path
from lorikeet_server.step_socket import serve_steps


def exchange(data, enqueue, overlap):
    """Sends the bytes, and returns all that comes back before the shard hangs up."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as router:
        serve_steps(Path(folder, "shard"), lambda: enqueue, overlap)
        router.connect(step_socket_path(Path(folder, "shard")))
        router.sendall(data)
        router.shutdown(socket.SHUT_WR)
        with router.makefile("rb") as stream:
            return stream.read()


def response(token):
    return StepResponse(outcomes=[Outcome(token=token)])


@pytest.mark.parametrize("overlap", [False, True])
def test_steps_of_any_size_are_answered_in_order_and_a_cut_one_is_not(overlap):
    lengths = [0, 1_000_000, 3]
    steps = [framed(StepRequest(starts=[Start(tokens=[7] * length)])) for length in lengths]
    data = b"".join(steps) + steps[-1][:-1]
    received = exchange(data, lambda step: lambda: response(len(step.starts[0].tokens)), overlap)
    assert received == b"".join(framed(response(length)) for length in lengths)


def test_the_next_step_is_enqueued_while_a_response_is_awaited():
    enqueued = [threading.Event(), threading.Event()]

    def enqueue(step):
        enqueued[step.releases[0]].set()
        return lambda: response(int(enqueued[1].wait(60)))

    data = b"".join(framed(StepRequest(releases=[number])) for number in range(2))
    assert exchange(data, enqueue, overlap=True) == 2 * framed(response(1))
