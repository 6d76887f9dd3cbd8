"""Overload, bodies past their limits, huge prompts, and clients that stall."""

import asyncio
import json
import socket
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorikeet_router.api.http import body, connection
from lorikeet_router.api.http.errors import UnreadableBodyError
from lorikeet_router.auth.tenants import Tenant
from tests.support.fake_engine import STALL
from tests.support.http_app import wait_until
from tests.support.live_app import listening, make_app

ENDLESS = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 10**8}}).encode()
SHORT = {"inputs": "a", "parameters": {"max_new_tokens": 1}}


@pytest.fixture
def start(tmp_path, engine, tokenizer):
    with ExitStack() as stack:

        def start(**changes):
            app = make_app(tmp_path, engine, tokenizer, max_total_tokens=10**9, **changes)
            url = stack.enter_context(listening(app))
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))

        yield start


@contextmanager
def connected(client, sent=b""):
    with socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.settimeout(60)
        raw.connect(("127.0.0.1", client.base_url.port))
        raw.sendall(sent)
        yield raw


def head(length, path="/generate_stream", key="none"):
    fields = f"content-type: application/json\r\nauthorization: Bearer {key}\r\ncontent-length: {length}"
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def rest_of(raw):
    parts = []
    with suppress(ConnectionResetError):
        while part := raw.recv(1 << 16):
            parts.append(part)
    return b"".join(parts)


def test_a_full_server_says_when_to_retry_before_it_reads_the_body(start, engine):
    client, engine.script = start(max_concurrent_requests=1), [70, STALL]
    with connected(client, head(len(ENDLESS)) + ENDLESS):
        wait_until(lambda: engine.streams)
        with connected(client, head(50_000)) as raw:
            answer = raw.recv(4096)
        assert answer.startswith(b"HTTP/1.1 429") and b"retry-after: 1\r\n" in answer
        assert client.post("/unload_lora_adapter", json={"lora_name": "x"}).status_code == 404
    wait_until(lambda: engine.streams[0].closed)
    assert client.post("/generate", json=SHORT).status_code == 200


def test_a_tenant_at_its_limit_leaves_the_rest_to_others(start, engine):
    client = start(tenant_keys=(Tenant("acme", ("a",), (), 1), Tenant("zed", ("z",), ())))
    engine.script = [70, STALL]

    def status(key):
        return client.post("/generate", json=SHORT, headers={"authorization": f"Bearer {key}"}).status_code

    with connected(client, head(len(ENDLESS), key="a") + ENDLESS):
        wait_until(lambda: engine.streams)
        assert (status("a"), status("z")) == (429, 200)
    wait_until(lambda: engine.streams[0].closed)
    assert status("a") == 200


def test_large_bodies_have_a_budget_that_small_ones_pass(start, engine, monkeypatch):
    monkeypatch.setattr("lorikeet_router.pipeline.admission._LARGE_BODIES", 1)
    client, engine.script = start(payload_limit=200_000), [70, STALL]
    large = json.dumps(SHORT).ljust(200_000)

    def status(content):
        return client.post(
            "/generate", content=content, headers={"content-type": "application/json"}
        ).status_code

    with connected(client, head(200_000) + ENDLESS.ljust(200_000)):
        wait_until(lambda: engine.streams)
        assert (status(large), status(large[:60_000])) == (429, 200)
    wait_until(lambda: engine.streams[0].closed)
    assert status(large) == status(large) == 200


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/generate", SHORT),
        ("/generate_stream", SHORT),
        ("/tokenize", {"inputs": "a"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True}),
    ],
)
def test_an_answered_request_leaves_room_for_the_very_next(
    tmp_path, engine, tokenizer, monkeypatch, path, sent
):
    monkeypatch.setattr("lorikeet_router.pipeline.admission._LARGE_BODIES", 1)
    app, followers = (
        make_app(tmp_path, engine, tokenizer, payload_limit=200_000, max_concurrent_requests=1),
        [],
    )

    async def followed_at_once(scope, receive, send):
        async def send_and_follow(message):
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                followers.append(asyncio.create_task(status(app)))

        await app(scope, receive, send_and_follow)

    async def status(app):
        request = httpx.Request(
            "POST",
            f"http://127.0.0.1{path}",
            content=json.dumps(sent).ljust(200_000),
            headers={"content-type": "application/json"},
        )
        return (await httpx.ASGITransport(app).handle_async_request(request)).status_code

    async def main():
        return await status(followed_at_once), await followers[0]

    assert asyncio.run(main()) == (200, 200)


def test_a_body_too_large_is_refused_by_its_length_or_as_it_comes(start):
    client = start()
    with connected(client, head(100_001)) as raw:
        assert raw.recv(4096).startswith(b"HTTP/1.1 413")
    chunks = iter([b" " * 60_000] * 2)
    assert client.post("/", content=chunks, headers={"content-type": "application/json"}).status_code == 413


def test_headers_without_end_are_refused(start):
    client = start()
    assert client.get("/info", headers={"cookie": "c" * 60_000}).status_code == 200
    with connected(client, b"GET /health HTTP/1.1\r\ncookie: " + b"c" * 70_000) as raw:
        assert rest_of(raw).startswith(b"HTTP/1.1 400")


def test_a_client_that_stalls_in_its_request_is_dropped(start, monkeypatch):
    monkeypatch.setattr(body, "STALL_SECONDS", 0.1)
    client = start()
    with connected(client, head(10) + b"{") as raw:
        assert raw.recv(4096).startswith(b"HTTP/1.1 408")
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.05)
    for sent in (b"", b"POST / HT"):
        with connected(client, sent) as raw:
            assert rest_of(raw) == b""


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(start, engine, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
    client, engine.script = start(), [70, STALL]
    with connected(client, head(len(ENDLESS)) + ENDLESS):  # it only waits, which is no stall
        wait_until(lambda: engine.streams)
        engine.script = [70]
        wordy = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 10**8, "top_n_tokens": 5}})
        with connected(client, head(len(wordy)) + wordy.encode()):
            wait_until(lambda: len(engine.streams) == 2)
            assert client.post("/generate", json=SHORT).status_code == 200
            wait_until(lambda: engine.streams[1].closed)
        assert not engine.streams[0].closed


def test_the_shape_of_a_body_is_limited(client_with):
    client = client_with(payload_limit=10**6)

    def answer(notes, stop="x"):
        sent = f'{{"prompt": "a", "max_tokens": 1, "stop": "{stop}", "metadata": {notes}}}'
        return client.post("/v1/completions", content=sent, headers={"content-type": "application/json"})

    assert [answer("[" * depth + "]" * depth).status_code for depth in (127, 128)] == [200, 400]
    assert [answer(json.dumps([[]] * count)).status_code for count in (49_994, 49_995)] == [200, 413]
    assert answer(json.dumps(dict.fromkeys(range(50_000)))).status_code == 413
    assert [answer(0, "x" * length).status_code for length in (1024, 1025)] == [200, 422]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text('[]{}:"\\é∢', max_size=6), max_size=4), st.sampled_from(["utf-8", "utf-16"]))
def test_brackets_in_strings_neither_count_nor_hide_those_outside(texts, encoding):
    def nested(depth):
        value = []
        for _ in range(depth - 2):
            value = [value]
        return bytearray(json.dumps([*texts, "[" * 200, value, *texts], ensure_ascii=False), encoding)

    assert body.parse_json(nested(128))[: len(texts)] == texts
    with pytest.raises(UnreadableBodyError, match="nested"):
        body.parse_json(nested(129))
