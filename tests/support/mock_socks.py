"""A SOCKS5 proxy on loopback, which connects every client to one loopback port."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        client.recv(16)
        if self.server.broken:
            return client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        client.sendall(b"\5\0")  # no authentication
        client.recv(512)
        self.server.connections += 1
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            client.sendall(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=_pump, args=(target, client), daemon=True).start()
            return _pump(client, target)


@contextmanager
def serve_mock_socks(monkeypatch, target_port):
    """Set ALL_PROXY to a new mock, and unset the other proxy variables."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.daemon_threads, proxy.broken, proxy.connections, proxy.target_port = True, False, 0, target_port
        for name in ("all_proxy", "http_proxy", "https_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
        threading.Thread(target=proxy.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
