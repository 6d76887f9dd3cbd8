"""Finds and uses the playground's controls by their labels, as a person would."""

import json
import os
import subprocess

from playwright.sync_api import expect

from ..support.server import PATIENCE

ADAPTERS = {"pirate": "Arr, héllo 🦜", "sql": "SELECT 1;"}


def add(page, *names):
    for name in names:
        page.get_by_label("Adapter name").fill(name)
        page.keyboard.press("Enter")


def ask(page, text):
    message_box(page).fill(text)
    button(page, "Send").click()


def message_box(page):
    return page.get_by_label("Message", exact=True)


def copy_curl(page, title):
    button(card(page, title), "Copy as curl").click()
    expect(card(page, title).get_by_text("Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def last(page, selector):
    return page.locator(".turn").last.locator(selector)


def card(page, title):
    return page.locator(".turn").last.get_by_role("article", name=title, exact=True)


def expect_answers(page, texts):
    expect(last(page, "[data-state=done] .text")).to_have_text(texts)


def run_curl(command, **variables):
    env = os.environ | {"no_proxy": "*"} | variables
    output = subprocess.check_output(["sh"], input=command, env=env, timeout=PATIENCE, text=True)
    events = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: {")]
    choices = [event["choices"][0] for event in events]
    return "".join(one["delta"]["content"] if "delta" in one else one["text"] for one in choices)
