"""What a network or a proxy can do to a request, played from a socket."""

import json
import pickle
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lorikeet import client as ours

TOKEN = {"token": {"id": 1, "text": "a", "logprob": 0, "special": False}, "details": None}
DELTA = {"choices": [{"delta": {"content": "a"}, "finish_reason": None}]}
EVENT_STREAM = "Content-Type: text/event-stream"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if self.server.reply is None:
            self.rfile.read()  # silent until the client hangs up
        else:
            self.wfile.write(self.server.reply.encode())


@pytest.fixture(scope="module")
def canned():
    """Sets the reply to every POST, and returns the address."""

    def answer_with(status, *headers, body=""):
        head = "\r\n".join([f"HTTP/1.1 {status} Whatever", "Connection: close", *headers])
        server.reply = status and f"{head}\r\n\r\n{body}"
        return f"http://127.0.0.1:{server.server_port}"

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield answer_with
        server.shutdown()


def test_a_refused_connection(connect):
    with socket.socket() as ours_but_deaf:
        ours_but_deaf.bind(("127.0.0.1", 0))
        client = connect(f"http://me:s3cret@127.0.0.1:{ours_but_deaf.getsockname()[1]}")
        for ask in (client.info, lambda: next(client.chat_stream("a"))):
            with pytest.raises(ours.ConnectionFailedError, match=r"from http://127\.0\.0\.1:") as raised:
                ask()
            assert type(raised.value) is ours.ConnectionFailedError


def test_silence(connect, canned):
    with pytest.raises(ours.RequestTimeoutError, match="raise `timeout`"):
        connect(canned(None), timeout=0.2).generate("a")


@pytest.mark.parametrize(("method", "event"), [("generate_stream", TOKEN), ("chat_stream", DELTA)])
@pytest.mark.parametrize("framing", [(), ("Content-Length: 9999",)], ids=["closed", "broken"])
def test_a_cut_stream_is_never_taken_for_a_whole_one(connect, canned, method, event, framing):
    url = canned(200, EVENT_STREAM, *framing, body=f':\n\ndata: {json.dumps(event)}\r\n\r\ndata: {{"to')
    stream = getattr(connect(url), method)("a")
    assert next(stream).text == "a"
    with pytest.raises(ours.StreamCutError):
        next(stream)


def test_a_break_after_the_last_token_loses_nothing(connect, canned):
    details = {"finish_reason": "length", "prompt_tokens": 1, "generated_tokens": 1, "seed": None}
    body = f"data: {json.dumps(TOKEN | {'details': details})}\n\n"
    stream = connect(canned(200, EVENT_STREAM, "Content-Length: 9999", body=body)).generate_stream("a")
    assert [chunk.finish_reason for chunk in stream] == ["length"]


def test_retry_after_and_the_errors_of_proxies(connect, canned):
    client = connect(canned(None))

    def error_for(*reply, body):
        canned(*reply, body=body)
        with pytest.raises(ours.ServerError) as raised:
            client.generate("a")
        return pickle.loads(pickle.dumps(raised.value))  # as a process pool hands it back

    error = error_for(429, "Retry-After: 3", body='{"error": "Busy", "error_type": "overloaded"}')
    assert (type(error), str(error), error.retry_after) == (ours.OverloadedError, "Busy", 3)
    error = error_for(
        503, f"Retry-After: {formatdate(time.time() + 3600, usegmt=True)}", body="<h1>Down</h1>"
    )
    assert (type(error), error.kind) == (ours.UnavailableError, None)
    assert 3000 < error.retry_after <= 3600
    error = error_for(418, "Retry-After: soon", body='{"error": 1, "error_type": []}')
    assert (type(error), error.status, error.retry_after) == (ours.ServerError, 418, None)
    error = error_for(422, body='{"error": {"message": "No"}, "error_type": "template_error"}')
    assert (type(error), str(error)) == (ours.TemplateError, "No")


@pytest.mark.parametrize(("status", "body"), [(200, "<h1>Sign in</h1>"), (200, "{}"), (302, "")])
def test_a_reply_of_something_else(connect, canned, status, body):
    client = connect(canned(status, body=body))
    for ask in (client.generate, client.load_adapter, lambda text: next(client.generate_stream(text))):
        with pytest.raises(ours.UnexpectedReplyError):
            ask("a")


def test_bad_arguments_are_refused_without_showing_a_secret():
    with pytest.raises(ValueError, match="must start with http"):
        ours.Client("localhost:3000")
    with pytest.raises(ValueError, match=r"^`api_key` must be printable ASCII$"):
        ours.Client(api_key="s3\ncret")
