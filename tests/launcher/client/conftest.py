import asyncio
import inspect
from contextlib import ExitStack

import pytest

from lorikeet import AsyncClient, Client
from lorikeet.client import AsyncStream


class Awaiting:
    """Makes an `AsyncClient` or its stream look like the blocking one, so that each test serves both."""

    def __init__(self, inner, runner):
        self._inner = inner
        self._runner = runner

    def __getattr__(self, name):
        def method(*args, **kwargs):
            value = getattr(self._inner, name)(*args, **kwargs)
            return Awaiting(value, self._runner) if isinstance(value, AsyncStream) else self._wait(value)

        return method

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._wait(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        assert self._wait(self._inner.__aenter__()) is self._inner
        return self

    def __exit__(self, *details):
        self._wait(self._inner.__aexit__(*details))

    def _wait(self, coroutine):
        assert inspect.iscoroutine(coroutine)
        return self._runner.run(coroutine)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(*args, **kwargs):
            if request.param == "blocking":
                return stack.enter_context(Client(*args, **kwargs))
            return stack.enter_context(Awaiting(AsyncClient(*args, **kwargs), runner))

        yield connect
