import errno
import socket

import pytest

from lorikeet.commands.serve.listener import listen, url_of
from lorikeet_router.errors import LaunchError


@pytest.mark.parametrize("hostname", ["127.0.0.1", "localhost"])
def test_the_url_names_the_port_that_was_picked(hostname):
    with listen(hostname, 0) as listener, socket.create_connection(listener.getsockname()) as client:
        assert url_of(listener) == f"http://127.0.0.1:{client.getpeername()[1]}"


@pytest.mark.parametrize("hostname", ["::1", "[::1]"])
def test_ipv6(hostname):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with listen(hostname, 0) as listener:
        assert url_of(listener) == f"http://[::1]:{listener.getsockname()[1]}"


def test_a_port_is_refused_while_it_is_taken_and_free_right_after():
    with listen("127.0.0.1", 0) as first, socket.create_connection(address := first.getsockname()):
        with pytest.raises(LaunchError, match=f"port {address[1]} is in use"):
            listen(*address)
        first.accept()[0].close()  # closing first leaves the port in TIME_WAIT
    with listen(*address) as second:
        assert second.getsockname() == address


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("create_server", OSError(errno.EACCES, ""), "choose a --port above 1023"),
        ("create_server", OSError(errno.EADDRNOTAVAIL, ""), "not an address of this machine"),
        ("getaddrinfo", socket.gaierror(socket.EAI_NONAME, ""), "not an address of this machine"),
        ("getaddrinfo", UnicodeError("label too long"), "not an address of this machine"),
    ],
)
def test_other_failures_name_the_remedy(monkeypatch, call, error, reason):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(socket, call, fail)
    with pytest.raises(LaunchError, match=reason):
        listen("127.0.0.1", 80)
