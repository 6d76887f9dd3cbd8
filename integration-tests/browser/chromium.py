"""Starts the machine's own Chromium, so that Playwright has no browser to download."""

import os
import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
)


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "found no Chromium; install it, as with 'apt install chromium', or name it in CHROMIUM"
    with (
        sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=path, args=FLAGS)) as browser,
    ):
        yield browser
