from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.router.http_app import source_config
from tests.router.live_app import live_app

from .chromium import chromium

PATIENCE_MS = 30_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def context():
    with chromium() as browser:
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        yield context


@pytest.fixture
def page(context):
    """Fails the test if a script throws, breaks the page's policy, or asks any other host."""
    faults, page = [], context.new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def start(tmp_path):
    """Starts a router over a scripted engine, with local adapters only."""
    sources = source_config(tmp_path, allowed=("local",))
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            live_app(tmp_path, *args, sources=sources, **options)
        )
