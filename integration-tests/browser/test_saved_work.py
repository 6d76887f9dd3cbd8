"""Nothing that was typed or answered in the playground is lost, unless the user clears it."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.fake_engine import STALL
from tests.support.live_app import wait_until

from .controls import ADAPTERS, add, ask, button, card, expect_answers, last, message_box

ITEM = "lorikeet-work-v1 /"


def questions(page):
    return page.locator(".question")


def stored(page, storage):
    return page.evaluate(f"JSON.stringify({storage})")


def new_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def test_each_mode_keeps_its_questions_until_it_is_cleared(page, start):
    app = start({})
    page.goto(f"{app.url}/ui")
    ask(page, "One")
    expect_answers(page, ["hello world"])
    page.get_by_label("Prompt").check()
    for prompt in ("First", "Second"):
        ask(page, prompt)
        expect_answers(page, ["hello world"])
    expect(questions(page)).to_have_text(["First", "Second"])
    button(page, "Clear").click()
    page.reload()
    expect(page.get_by_text("One model, many adapters")).to_be_visible()
    expect(message_box(page)).to_have_value("Second")

    page.get_by_label("Chat").check()
    ask(page, "Two")
    expect_answers(page, ["hello world"])
    expect(questions(page)).to_have_text(["One", "Two"])
    assert app.engine.prompts[1:] == ["First", "Second", "[user] One\n[assistant] hello world\n[user] Two\n"]


def test_a_reload_keeps_everything_and_asks_nothing(page, start):
    app = start(ADAPTERS)
    page.goto(f"{app.url}/ui")
    add(page, *ADAPTERS, "org/unlisted")
    page.get_by_role("checkbox", name="org/unlisted").uncheck()
    page.get_by_label("Blend the picked adapters").check()
    page.get_by_role("slider", name="sql").fill("1.2")
    page.get_by_label("Strategy").select_option("ties")
    settings = {
        "Density": "0.3",
        "New tokens": "",
        "Temperature": "0.7",
        "Seed": "5",
        "System message": "<b>",
    }
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    ask(page, "<i>One</i>")
    expect(last(page, "[data-state=done]")).to_have_count(4)
    first_turn = page.locator(".turn").inner_text()
    app.engine.ending = STALL
    ask(page, "Two")
    texts = ["hello world", *ADAPTERS.values(), "ties: 0.5 Arr, héllo 🦜, 1.2 SELECT 1;"]
    expect(last(page, ".text")).to_have_text(texts)
    message_box(page).fill("A draft\n世界")

    page.reload()
    expect(last(page, ".text")).to_have_text(texts)
    expect(last(page, ".state")).to_have_text(["Stopped when the page was left"] * 4)
    assert page.locator(".turn").first.inner_text() == first_turn
    expect(page.locator("b, i")).to_have_count(0)
    expect(message_box(page)).to_have_value("A draft\n世界")
    for label, value in settings.items():
        expect(page.get_by_label(label)).to_have_value(value)
    expect(page.get_by_role("checkbox", name="org/unlisted")).not_to_be_checked()
    expect(page.locator("#adapters [data-tier=device]")).to_have_count(2)
    assert len(app.engine.jobs) == 8

    button(page, "Ask again").click()
    expect(last(page, "[data-state=streaming] .text")).to_have_text(texts)
    assert sorted(app.engine.prompts[8:]) == sorted(app.engine.prompts[4:8])


def test_unticking_and_asking_again_keep_the_answers(page, start):
    app = start(ADAPTERS)
    page.goto(f"{app.url}/ui")
    add(page, "sql")
    ask(page, "One")
    expect_answers(page, ["hello world", "SELECT 1;"])
    page.get_by_role("checkbox", name="sql").uncheck()
    expect_answers(page, ["hello world", "SELECT 1;"])
    page.get_by_role("checkbox", name="sql").check()

    page.get_by_label("New tokens").fill("1")
    button(page, "Ask again").click()
    expect(last(page, ".state")).to_have_text(["Cut at the limit of new tokens"] * 2)
    assert len(app.engine.jobs) == 4
    button(card(page, "sql"), "Earlier answer").click()
    expect(card(page, "sql").locator(".text")).to_have_text("SELECT 1;")
    expect(card(page, "sql").locator(".position")).to_have_text("1 of 2")


def test_a_refused_message_returns_to_the_box_and_no_draft_is_overwritten(page, start):
    page.goto(f"{start({}).url}/ui")
    message_box(page).fill("A draft")
    button(page, "Why is the sky blue?").dblclick()
    expect_answers(page, ["hello world"])
    expect(message_box(page)).to_have_value("A draft")

    page.get_by_label("New tokens").fill("5000")
    button(page, "Send").click()
    expect(last(page, ".error")).to_be_visible()
    expect(message_box(page)).to_have_value("A draft")
    page.get_by_label("New tokens").fill("50")
    button(page, "Send").click()
    expect_answers(page, ["hello world"])
    expect(questions(page)).to_have_text(["Why is the sky blue?", "A draft"])

    held = []
    page.route("**/completions", lambda route: held.append(route))
    ask(page, "Lost on the way")
    wait_until(lambda: message_box(page).fill("The next draft") or held)
    held[0].abort()
    expect(last(page, ".error")).to_be_visible()
    expect(questions(page).last).to_have_text("Lost on the way")
    expect(message_box(page)).to_have_value("The next draft")


def test_two_tabs_keep_their_own_work_and_a_new_tab_starts_from_the_latest(page, start):
    page.goto(f"{start({}).url}/ui")
    ask(page, "One")
    expect_answers(page, ["hello world"])
    page.reload()
    other = new_tab(page)
    expect(questions(other)).to_have_text(["One"])
    button(other, "Clear").click()
    ask(other, "Two")
    expect_answers(other, ["hello world"])
    other.reload()
    page.reload()
    expect(questions(page)).to_have_text(["One"])
    expect(questions(other)).to_have_text(["Two"])
    other.close()
    expect(questions(new_tab(page))).to_have_text(["Two"])


def test_with_a_key_nothing_outlives_the_tab(page, start):
    page.goto(f"{start({}, api_key='s3cret').url}/ui")
    page.get_by_role("dialog").get_by_label("API key").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    ask(page, "One")
    expect_answers(page, ["hello world"])
    page.reload()
    expect(questions(page)).to_have_text(["One"])
    assert stored(page, "localStorage") == "{}"
    other = new_tab(page)
    expect(other.get_by_role("dialog")).to_be_visible()
    expect(questions(other)).to_have_count(0)


def test_damaged_work_costs_only_the_damaged_part(page, start):
    page.goto(f"{start({}).url}/ui")
    for question in ("One", "Two"):
        ask(page, question)
        expect_answers(page, ["hello world"])
    page.reload()
    work = json.loads(page.evaluate("item => sessionStorage.getItem(item)", ITEM))
    work["chat"][0]["cards"][0][0]["lane"] = None
    work |= {"adapters": 7, "weights": [None], "prompt": {}, "fields": [["mode", "?"], ["__proto__", "x"], 3]}
    url = page.url
    for text, survivors in [(json.dumps(work), ["Two"]), ('{"chat": [', [])]:
        page.goto(f"{url}/icon.svg")
        page.evaluate("([item, text]) => sessionStorage.setItem(item, text)", [ITEM, text])
        page.goto(url)
        expect(page.locator("#notice")).to_contain_text("damaged")
        expect(questions(page)).to_have_text(survivors)
        ask(page, "Three")
        expect_answers(page, ["hello world"])


FILL = """for (const storage of [sessionStorage, localStorage]) {
  for (let size = 1 << 23; size > 0; size >>= 1) try { storage.setItem(size, "x".repeat(size)); } catch {}
}"""
BLOCK = """for (const name of ["sessionStorage", "localStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


@pytest.mark.parametrize("script", [FILL, BLOCK], ids=["full", "blocked"])
def test_the_page_works_without_storage_and_warns_before_it_is_left(page, start, script):
    page.add_init_script(script)
    page.goto(f"{start({}).url}/ui")
    ask(page, "One")
    expect_answers(page, ["hello world"])
    expect(page.locator("#notice")).to_contain_text("full or blocked")
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    expect(questions(page)).to_have_text(["One"])
