import threading

import grpc
import pytest

from lorikeet_server.runner.pipelining import pipelined_map


def test_the_next_step_runs_while_an_answer_is_still_being_sent():
    ran = [threading.Event() for _ in range(3)]
    answers = pipelined_map(lambda number: ran[number].set() or number, iter(range(3)))
    assert next(answers) == 0
    assert ran[2].wait(60)
    assert list(answers) == [1, 2]


def test_a_broken_stream_ends_the_answers():
    def requests():
        yield 1
        raise grpc.RpcError

    assert list(pipelined_map(str, requests())) == ["1"]


def test_a_steps_error_follows_the_earlier_answers():
    answers = pipelined_map(lambda number: 1 / number, iter([2, 0]))
    assert next(answers) == 0.5
    with pytest.raises(ZeroDivisionError):
        next(answers)
