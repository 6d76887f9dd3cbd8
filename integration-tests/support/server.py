"""Starts `lorikeet serve` as a user would, and talks to it over HTTP."""

import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

PATIENCE = 600  # seconds; it only turns a hang into a failure
SERVE = (sys.executable, "-m", "lorikeet", "serve")


@dataclass(frozen=True)
class Completion:
    text: str
    ids: list
    logprobs: list
    top_logprobs: list
    cached_tokens: int = field(default=0, compare=False)

    @classmethod
    def of(cls, parts, cached_tokens=0):
        """Join the parts of a streamed choice, or read a whole choice as its only part."""
        return cls(
            "".join(part["text"] for part in parts),
            [token for part in parts for token in part["token_ids"]],
            [logprob for part in parts for logprob in part["logprobs"]["token_logprobs"]],
            [top for part in parts for top in part["logprobs"]["top_logprobs"]],
            cached_tokens,
        )


def completion(prompt, model=None, **fields):
    """A body for /v1/completions: greedy and of a fixed length, unless `fields` say otherwise."""
    usual = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "logprobs": 3, "return_token_ids": True}
    return usual | {"prompt": prompt, "model": model} | fields


class Server:
    def __init__(self, process, folder):
        self.process = process
        self.url = None
        self._folder = folder
        self._children = set()
        self._http = httpx.Client(timeout=PATIENCE, trust_env=False, headers={"Connection": "close"})

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    @property
    def socket_folders(self):
        return list(self._folder.glob("lorikeet-*"))

    def children(self):
        """Those that still run, even if the launcher has gone since they were first seen."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._children.update(psutil.Process(self.process.pid).children(recursive=True))
        return [child for child in self._children if _runs(child)]

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, f"the server exited without saying {pattern!r}:\n{self.log}"
        return found

    def wait_until_ready(self):
        self.url = self.wait_for(r"Ready on (https?://\S+)\n")[1]

    def wait_for_exit(self):
        """Return the exit status, once no process and no socket folder is left."""
        wait_until(lambda: not self.children() and self.process.poll() is not None)
        assert self.socket_folders == []
        return self.process.returncode

    def with_key(self, key):
        """The same server, as the caller with that key sees it."""
        caller = copy.copy(self)
        headers = {"Connection": "close", "Authorization": f"Bearer {key}"}
        caller._http = httpx.Client(timeout=PATIENCE, trust_env=False, headers=headers)
        return caller

    def get(self, path):
        return self._http.get(self.url + path)

    def post(self, path, body):
        return self._http.post(self.url + path, json=body)

    def delete(self, path):
        return self._http.delete(self.url + path)

    def impatient(self, body, seconds):
        return self._http.stream("POST", self.url + "/v1/completions", json=body, timeout=seconds)

    def complete(self, body):
        response = self.post("/v1/completions", body)
        assert response.status_code == 200, response.text
        reply = response.json()
        return Completion.of(reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    @contextmanager
    def stream(self, body, path="/v1/completions"):
        """Yields the events once the first token is out. Leaving the block hangs up."""
        with self._http.stream("POST", self.url + path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    @contextmanager
    def crowd(self, adapters):
        """Keeps a request for each adapter running, so that every step in the block has them all."""
        with ExitStack() as stack:
            for adapter in adapters:
                stack.enter_context(self.stream(completion("Once", adapter, max_tokens=None)))
            yield

    def close(self):
        self._http.close()
        children = self.children()
        self.process.kill()
        self.process.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


@contextmanager
def launch(*flags, env=None, command=SERVE):
    """Start a server on a free port, and don't wait for it. It is offline unless `env` has HF_ENDPOINT."""
    env = {name: str(value) for name, value in (env or {}).items()}
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Path(folder, "log").open("wb") as log:
        ours = {"TMPDIR": folder, "HF_HUB_OFFLINE": "0" if "HF_ENDPOINT" in env else "1"}
        arguments = [*command, "--port", "0", *map(str, flags)]
        process = subprocess.Popen(arguments, env=os.environ | ours | env, stdout=log, stderr=log)
        server = Server(process, Path(folder))
        try:
            yield server
        finally:
            server.close()
            print(server.log)  # pytest shows it if the test has failed


@contextmanager
def serve(*flags, **options):
    with launch(*flags, **options) as server:
        server.wait_until_ready()
        yield server


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
