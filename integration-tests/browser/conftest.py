from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.http_app import source_config
from tests.support.live_app import live_app

from .chromium import chromium

PATIENCE_MS = 30_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """A fresh profile. The test fails if a script throws, breaks the page's policy or asks another host."""
    faults, context = [], browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line))
    context.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    yield context
    context.close()
    assert faults == []


@pytest.fixture
def page(context):
    return context.new_page()


@pytest.fixture
def start(tmp_path):
    """Starts a router over a scripted engine, with local adapters only."""
    sources = source_config(tmp_path, allowed_adapter_sources=("local",))
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            live_app(tmp_path, *args, sources=sources, **options)
        )
