"""moto's S3 on loopback, with faults on demand."""

import logging
import os
import threading
from contextlib import contextmanager
from urllib.parse import quote

from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import Client

BUCKETS = ("adapters", "secrets")
_UPLOADER = {"Authorization": "AWS4-HMAC-SHA256 Credential=uploader/20260101/us-east-1/s3/aws4_request"}


class MockS3:
    def __init__(self):
        self.moto = create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"
        self.requests = []  # (method, path, Authorization header)
        self.status = None  # of every answer, as in "503 Slow Down"
        self.slow_downs = []  # the Retry-After of a 503 for each of the next requests
        self.faults = []  # for the next downloads of weights: "cut", or a function to call first

    def put(self, address, files):
        for name, content in files.items():
            path = quote(f"/{address}/{name}")
            reply = Client(self.moto).put(path, base_url=self.url, data=content, headers=_UPLOADER)
            assert reply.status_code == 200

    @property
    def downloads(self):
        return [
            path.rpartition("/")[2] for method, path, _ in self.requests if method == "GET" and "." in path
        ]

    def _answer(self, environ, start):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path, environ.get("HTTP_AUTHORIZATION")))
        if self.slow_downs:
            start("503 Slow Down", [("Content-Length", "0"), ("Retry-After", self.slow_downs.pop(0))])
            return []
        if self.status:
            start(self.status, [("Content-Length", "0")])
            return []
        if method == "POST" and path == "/":  # a workload trades its identity for keys
            return create_backend_app("sts")(environ, start)
        if method == "GET" and path.endswith(".safetensors") and self.faults:
            if (fault := self.faults.pop(0)) == "cut":
                return [b"".join(self.moto(environ, start))[:-1]]
            fault()
        return self.moto(environ, start)


@contextmanager
def serve_mock_s3(monkeypatch):
    """Point the environment at a new mock, so that nothing is asked beyond loopback."""
    s3 = MockS3()
    for name in [name for name in os.environ if name.startswith(("AWS_", "R2_", "S3_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": s3.url,
        "AWS_METADATA_ENDPOINT": s3.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "server",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    threading.Thread(target=s3.server.serve_forever, args=(0.005,), daemon=True).start()
    for bucket in BUCKETS:
        assert Client(s3.moto).put(f"/{bucket}", base_url=s3.url).status_code == 200
    try:
        yield s3
    finally:
        s3.server.shutdown()
        s3_backends.reset()
