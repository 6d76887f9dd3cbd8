"""The router on a real port, over an engine whose answers say which adapter gave them."""

import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from lorikeet_router.api.http.app import create_app
from lorikeet_router.api.http.connection import Connection
from lorikeet_router.api.state import AppState
from lorikeet_router.models import Models
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, FakeStream, write_adapter
from tests.support.http_app import make_configs
from tests.support.tiny_tokenizers import END, write_tokenizer

TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"


class ParrotEngine(FakeEngine):
    """An adapter says what its weights file holds, and a blend what its members do, with their weights."""

    def __init__(self, backend):
        super().__init__()
        self.ending = None  # STALL or an exception, to come in place of the end token
        self._backend = backend

    @property
    def prompts(self):
        return [self._backend.decode(list(job.prompt)) for job in self.jobs]

    @property
    def open_streams(self):
        return sum(not stream.closed for stream in self.streams)

    def tokens_of(self, text):
        return self._backend.encode(text).ids

    def submit(self, job):
        script = [*self.tokens_of(_speech(job.adapter)), self.ending or self._backend.token_to_id(END)]
        self.streams.append(FakeStream(job, script, self.logprob))
        return self.streams[-1]


def _speech(adapter):
    def words(folder):
        return (folder / "adapter_model.safetensors").read_text()

    if adapter is None:
        return "hello world"
    if (blend := adapter.blend) is None:
        return words(adapter.folder)
    parts = zip(blend.weights, blend.folders, strict=True)
    return f"{blend.strategy}: " + ", ".join(f"{weight:g} {words(folder)}" for weight, folder in parts)


def make_app(folder, engine, tokenizer, **flags):
    config, server = make_configs(folder, **flags)
    return create_app(AppState(server, Models([ModelRuntime(config, engine, tokenizer)])))


@dataclass
class LiveApp:
    url: str
    engine: ParrotEngine


@contextmanager
def live_app(folder, adapters, wrap=lambda app: app, **config):
    """`adapters` maps ids to what each says. `wrap` may put another ASGI app in front."""
    backend = write_tokenizer(folder / "model")
    for name, speech in adapters.items():
        write_adapter(folder / "adapters" / name, speech.encode())
    engine, tokenizer = ParrotEngine(backend), Tokenizer.load(folder / "model", chat_template=TEMPLATE)
    roomy = {"max_input_tokens": 500, "max_total_tokens": 1000, "max_concurrent_requests": 16}
    with listening(wrap(make_app(folder, engine, tokenizer, **roomy | config))) as url:
        yield LiveApp(url, engine)


@contextmanager
def listening(app):
    server = uvicorn.Server(
        uvicorn.Config(app, http=Connection, lifespan="off", log_config=None, interface="asgi3")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def under_prefix(prefix):
    """A `wrap` that acts as a proxy which strips a prefix, and doesn't tell the app."""

    def wrap(app):
        async def proxy(scope, receive, send):
            path = scope["path"]
            inner = path.removeprefix(prefix) if path.startswith(f"{prefix}/") else "/outside-the-prefix"
            await app(scope | {"path": inner, "raw_path": inner.encode()}, receive, send)

        return proxy

    return wrap


def wait_until(condition):
    deadline = time.monotonic() + 60  # it only turns a hang into a failure
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
