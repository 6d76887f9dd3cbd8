"""A client that goes away gives back all that it held. Here, one request holds all that there is."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from ..support.server import completion, serve, wait_until

ENDLESS = completion("Once", "a", max_tokens=None)


@pytest.fixture(scope="module")
def server(toy, toy_adapters):
    pool = (toy_adapters / "a" / "adapter_model.safetensors").stat().st_size * 7 // 4
    limits = "--adapter-memory", pool, "--max-batch-size", 1, "--max-concurrent-requests", 1
    with serve("--model-id", toy, "--adapter-root", toy_adapters, *limits) as server:
        yield server


def status_of_another(server):
    return server.post("/v1/completions", completion("Twice", "b", max_tokens=1)).status_code


def test_during_a_stream(server):
    with server.stream(ENDLESS):
        assert status_of_another(server) == 429
    wait_until(lambda: status_of_another(server) == 200)


def test_before_an_unstreamed_answer(server):
    def refuses_another():
        # It asks for too much, so it is turned away without ever keeping the endless request out.
        return server.post("/v1/completions", completion("Twice", max_tokens=2**21)).status_code == 429

    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(ENDLESS), {"Content-Type": "application/json"}
        )
        wait_until(refuses_another)
    wait_until(lambda: status_of_another(server) == 200)
    assert "Traceback" not in server.log
