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
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> revision or commit -> (commit, files)
        self.refusals = {}  # repo -> (status, error code)
        self.file_refusals = {}  # file name -> (status, error code)
        self.sizes = {}  # file name -> the size to list
        self.tokens = {}  # private or gated repo -> the tokens that open it
        self.gated = set()  # anyone may list these
        self.disabled = set()
        self.limits = {}  # token, or "" for none -> the wait in a 429 to each of the next listings
        self.faults = []  # for the next downloads of weights: "cut", "damaged", or (status, headers)
        self.stalled = None  # the repos that `flowing` holds up; None for all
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
        path = self.path.removeprefix("/api/models")[1:].partition("?")[0]
        repo, _, rest = path.partition("/revision/" if is_listing else "/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        hub.requests.append((self.command, name, self.headers.get("Authorization")))
        if is_listing and (
            limit := hub.limits.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        ):
            return self._send(429, {"RateLimit": f'"api";r=0;t={limit.pop(0)}'})
        if repo in hub.disabled:
            return self._send(403, {"X-Error-Message": "Access to this resource is disabled."})
        if refusal := hub.refusals.get(repo) or hub.file_refusals.get(name):
            status, code = refusal
            return self._send(status, {"X-Error-Code": code})
        if repo not in hub.repos:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        bearers = [f"Bearer {token}" for token in hub.tokens.get(repo, ())]
        if repo in hub.tokens and self.headers.get("Authorization") not in bearers:
            if repo not in hub.gated:
                return self._send(401, {})
            if not is_listing:
                return self._send(403, {"X-Error-Code": "GatedRepo"})
        if revision not in hub.repos[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision]
        if is_listing:
            siblings = [self._describe(name, content) for name, content in files.items()]
            gated = "auto" if repo in hub.gated else False
            private = repo in hub.tokens and not gated
            listing = {"id": repo, "sha": commit, "private": private, "gated": gated, "siblings": siblings}
            return self._send(200, {}, json.dumps(listing).encode())
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and (hub.stalled is None or repo in hub.stalled):
            hub.flowing.wait()
        if name.endswith(".safetensors") and hub.faults:
            return self._fail(hub.faults.pop(0), files[name])
        etag = hashlib.sha1(files[name]).hexdigest()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    def _describe(self, name, content):
        size = self.server.sizes.get(name, len(content))
        large = {"size": size, "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 134}
        return {"rfilename": name, "size": size} | ({"lfs": large} if name.endswith(".safetensors") else {})

    def _fail(self, fault, content):
        if fault == "cut":
            return self._send(200, {"Content-Length": str(len(content))}, content[:-1])
        return self._send(200, {}, bytes(len(content))) if fault == "damaged" else self._send(*fault)

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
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
        yield hub
