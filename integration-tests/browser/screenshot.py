"""Starts the demo, and photographs its playground for the README: `make screenshot`."""

import sys

from playwright.sync_api import expect

from ..support.server import PATIENCE, serve
from .chromium import chromium

QUESTION = "What is the capital of Australia?"
WEIGHTS = {"json": "0.8", "pirate": "0.8", "sql": "0"}


def photograph(browser, url, path):
    page = browser.new_page(viewport={"width": 1200, "height": 650}, color_scheme="light")
    page.goto(f"{url}/ui")
    page.get_by_role("heading", name="Settings").click()
    page.get_by_label("Blend the picked adapters").check()
    for adapter, weight in WEIGHTS.items():
        page.get_by_role("slider", name=adapter).fill(weight)
    page.get_by_label("Message", exact=True).fill(QUESTION)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer[data-state=done]")).to_have_count(5, timeout=1000 * PATIENCE)
    expect(page.locator("#pool-text")).to_contain_text("blend", timeout=1000 * PATIENCE)
    expect(page.locator("#adapters")).not_to_contain_text("running", timeout=1000 * PATIENCE)
    page.evaluate("document.activeElement.blur()")
    page.mouse.move(0, 0)
    page.screenshot(path=path)


if __name__ == "__main__":
    with serve(command=(sys.executable, "examples/demo.py"), env={"HF_HUB_OFFLINE": "0"}) as demo:
        demo.wait_for("Serving until Ctrl-C")
        with chromium() as browser:
            photograph(browser, demo.url, sys.argv[1])
