import logging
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


@pytest.fixture(autouse=True)
def log_levels_restored():
    """Commands set these for the whole process, which would hide records from later tests."""
    names = "lorikeet", "lorikeet_router", "lorikeet_router.requests", "lorikeet_server"
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)
