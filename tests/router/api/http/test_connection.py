"""How long connections are kept, and which are closed when there are too many."""

import asyncio
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from starlette.requests import Request
from starlette.responses import Response

from lorikeet_router.api.http import connection
from tests.support.http_app import wait_until
from tests.support.live_app import listening


@pytest.fixture
def connect():
    """Opens connections to an app that answers /slow only once `connect.held` is emptied."""

    async def app(scope, receive, send):
        if scope["path"] != "/":
            connect.held.append(scope["path"])
        await Request(scope, receive).body()
        while scope["path"] in connect.held:
            await asyncio.sleep(0.01)
        await Response()(scope, receive, send)

    def connect():
        client = stack.enter_context(closing(HTTPConnection(url.removeprefix("http://"), timeout=60)))
        client.connect()
        client.auto_open = False
        return client

    connect.held = []
    with listening(app) as url, ExitStack() as stack:
        yield connect


def status(client):
    client.request("GET", "/")
    with client.getresponse() as response:
        return response.status


def test_a_used_connection_outlasts_stalled_ones_until_the_keep_alive_ends(connect, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    used, stalled = connect(), connect()
    assert status(used) == status(stalled) == 200
    stalled.send(b"GET / HT")
    assert stalled.sock.recv(1) == connect().sock.recv(1) == b""
    (kept,) = connection.Connection._open
    assert kept.timeout_keep_alive > 600
    assert status(used) == 200

    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.01)
    brief = connect()
    assert status(brief) == 200
    assert brief.sock.recv(1) == b""


def test_at_the_limit_those_that_wait_longest_for_their_client_make_room(connect, monkeypatch):
    monkeypatch.setattr(connection, "max_http_connections", lambda: 3)
    (busy := connect()).request("GET", "/slow")
    idle = connect()
    assert status(idle) == 200
    (uploading := connect()).request("POST", "/upload", headers={"content-length": "9"})
    wait_until(lambda: len(connect.held) == 2)
    for closed in (idle, uploading):
        assert status(connect()) == 200
        assert closed.sock.recv(1) == b""
    connect.held.clear()
    assert busy.getresponse().status == 200
