"""Against a real uvicorn, with room for one request: however one ends, exactly one more then fits."""

import json
import logging
import socket
import threading
from http.client import HTTPConnection

import pytest
import uvicorn

from lorikeet_router.api.http import reply
from lorikeet_router.errors import GenerationError
from tests.support.fake_engine import STALL
from tests.support.http_app import wait_until
from tests.support.live_app import make_app

ROUTES = {
    "native": ("/generate", {"inputs": "a", "parameters": {"adapter_id": "pirate"}}),
    "native stream": ("/generate_stream", {"inputs": "a", "parameters": {"adapter_id": "pirate"}}),
    "openai": ("/v1/completions", {"prompt": "a", "model": "pirate"}),
    "openai stream": ("/v1/completions", {"prompt": "a", "model": "pirate", "stream": True}),
}


class Server:
    def __init__(self, port, engine):
        self.port = port
        self.engine = engine

    def send(self, path, body):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return connection

    def ask(self, path="/generate", body=None):
        connection = self.send(path, body or {"inputs": "a"})
        response = connection.getresponse()
        reply = response.status, response.read().decode()
        connection.close()
        return reply

    def assert_one_free_slot(self):
        self.engine.script = [70]
        wait_until(lambda: self.ask()[0] == 200)
        self.engine.script, before = [STALL], len(self.engine.streams)
        holder = self.send("/generate", {"inputs": "a"})
        wait_until(lambda: len(self.engine.streams) > before)
        status, body = self.ask()
        assert (status, json.loads(body)["error_type"]) == (429, "overloaded")
        holder.close()
        wait_until(lambda: all(stream.closed for stream in self.engine.streams))


@pytest.fixture
def server(hub, tmp_path, engine, tokenizer, pirate):
    app = make_app(tmp_path, engine, tokenizer, max_concurrent_requests=1)
    running = uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        yield Server(port, engine)
        running.should_exit = True
        thread.join(30)


@pytest.mark.parametrize("route", ROUTES)
def test_hanging_up_at_any_stage(server, engine, route, caplog):
    engine.checks_stall = True
    connection = server.send(*ROUTES[route])
    wait_until(lambda: engine.checked)
    connection.close()
    server.assert_one_free_slot()
    engine.checks_stall = False

    for tokens in (0, 2):
        engine.script, engine.streams = [70] * tokens + [STALL], []
        connection = server.send(*ROUTES[route])
        wait_until(lambda tokens=tokens: engine.streams and engine.streams[0].sent == tokens)
        if tokens and "stream" in route:
            assert connection.getresponse().readline().startswith(b"data: ")
        assert not engine.streams[0].closed
        connection.close()
        wait_until(lambda: engine.streams[0].closed)
        server.assert_one_free_slot()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("route", ["native stream", "openai stream"])
@pytest.mark.parametrize("tokens", [0, 2])
def test_a_silent_stream_is_kept_alive(server, engine, monkeypatch, route, tokens):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    engine.script = [70] * tokens + [STALL]
    connection = server.send(*ROUTES[route])
    response = connection.getresponse()
    assert (response.status, response.headers["x-adapter-id"]) == (200, "pirate")
    assert response.headers["content-type"] == "text/event-stream"
    for _ in range(tokens):
        while not response.readline().startswith(b"data: "):
            assert not response.isclosed()
        response.readline()
    assert response.read(6) == b":\n\n:\n\n"
    connection.close()
    server.assert_one_free_slot()


def test_hanging_up_in_the_middle_of_the_body(server, caplog):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{")
    server.assert_one_free_slot()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_every_failure_frees_the_slot(server, engine):
    for script, body, status in [
        ([70], {"inputs": "a " * 100}, 422),
        ([70], {"inputs": "a", "parameters": {"adapter_id": "nobody"}}, 424),
        ([GenerationError("no")], {"inputs": "a"}, 424),
        ([70, GenerationError("no")], {"inputs": "a", "stream": True}, 200),
        ([RuntimeError("a secret path")], {"inputs": "a"}, 500),
    ]:
        engine.script = script
        got, text = server.ask("/", body)
        assert (got, "error_type" in text, "secret" in text) == (status, True, False)
        server.assert_one_free_slot()


def test_more_prompts_than_slots_is_no_overload(server):
    assert server.ask("/v1/completions", {"prompt": ["a", "b"]})[0] == 422
