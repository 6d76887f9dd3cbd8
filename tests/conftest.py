import socket

import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A test whose mock is bypassed must fail, and not reach the real service."""
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", "::1", "localhost"):
            strays.append(host)
            raise socket.gaierror(f"tests stay on loopback, and this one asked for {host!r}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strays
