"""Stand-ins for replicas, which answer a POST with their address."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Echo(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, address, port):
        super().__init__((address, port), _Handler)
        self.address = address
        self.status = 200  # of a POST
        self.held = []  # an entry for each POST to /hold, whose answer waits for `release`
        self.release = threading.Event()

    def handle_error(self, *_):
        """HAProxy ends each of its checks with a reset."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200 if self.path == "/ready" else 404, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/hold":
            self.server.held.append(len(body))
            self.server.release.wait()
        self._answer(self.server.status, {"address": self.server.address, "bytes": len(body)})

    def _answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def start_echo(address, port):
    with Echo(address, port) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
