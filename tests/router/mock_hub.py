"""The routes of the Hugging Face hub that list and download files, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

ADAPTER = {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"weights"}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> revision or commit -> (commit, files)
        self.refusals = {}  # repo -> (status, error code)
        self.file_refusals = {}  # file name -> (status, error code)
        self.sizes = {}  # file name -> the size to announce, as for a file in large-file storage
        self.warning = None  # for the client's log, with every answer
        self.requests = []  # (method, file name, Authorization header)
        self.flowing = threading.Event()  # clear it to stall downloads
        self.flowing.set()

    def publish(self, repo, files=ADAPTER, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit

    @property
    def downloads(self):
        return [name for method, name, _ in self.requests if method == "GET" and name]

    def environment(self, home):
        """For another process to use this hub, with its cache and no token."""
        caches = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN": ""}
        return caches | {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self._answer()

    def _answer(self):
        hub = self.server
        is_listing = self.path.startswith("/api/models/")
        path = self.path.removeprefix("/api/models")[1:]
        repo, _, rest = path.partition("/revision/" if is_listing else "/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        hub.requests.append((self.command, name, self.headers.get("Authorization")))
        if refusal := hub.refusals.get(repo) or hub.file_refusals.get(name):
            status, code = refusal
            return self._send(status, {"X-Error-Code": code})
        if repo not in hub.repos:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.repos[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision]
        if is_listing:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, {}, json.dumps(listing).encode())
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.flowing.wait()
        etag = hashlib.sha1(files[name]).hexdigest()
        size = {"X-Linked-Size": str(hub.sizes[name])} if name in hub.sizes else {}
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"', **size}, files[name])

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        if self.server.warning:
            self.send_header("X-HF-Warning", self.server.warning)
        with suppress(ConnectionError):  # the client of a stalled download may have gone
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def run_mock_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()


@contextmanager
def serve_mock_hub(monkeypatch, cache):
    """Point huggingface_hub at a new mock, with an empty cache. It has read the environment already."""
    with run_mock_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.flowing.set()
            for thread in threading.enumerate():
                if thread.name == "adapter-download":
                    thread.join()  # before the real cache and endpoint come back
