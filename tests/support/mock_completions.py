"""A scripted OpenAI-compatible server on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(content):
    return f"data: {json.dumps(content)}\n\n".encode()


def full_answer(body):
    """As llama-server's: the last choice has no token."""
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
    tokens = [event({"choices": [{"text": "x", "finish_reason": None}]})] * body["max_tokens"]
    last = event({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
    return [b": a comment\n\n", *tokens, last, b"data: [DONE]\n\n"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self._has_key():
            found = self.path in self.server.pages
            self._json(200 if found else 404, self.server.pages.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._has_key():
            return
        self.server.bodies.append(body)
        answer = self.server.answer(body)
        if isinstance(answer, tuple):
            self._json(*answer)
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in answer:
            if piece is None:
                return
            for part in (piece[:9], piece[9:]):  # so that no event is whole in a chunk
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def _has_key(self):
        if self.server.key is None or self.headers["Authorization"] == f"Bearer {self.server.key}":
            return True
        self._json(401, {"error": "no key"})
        return False

    def _json(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class MockCompletions(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = None
        cards = [{"id": name, "parent": "base"} for name in "abc"]
        self.pages = {"/v1/models": {"data": [{"id": "base", "parent": None}, *cards]}}
        self.answer = full_answer  # the pieces of a stream, with None to hang up; or a status and a body
        self.bodies = []
