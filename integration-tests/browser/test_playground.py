"""The playground in headless Chromium, used by its labels as a person would."""

import asyncio
import json
import re
import subprocess
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from lorikeet_router.engine.interface import AdapterLocation
from lorikeet_router.errors import GenerationError
from tests.support.fake_engine import STALL, write_adapter
from tests.support.live_app import live_app, under_prefix, wait_until

from ..support.server import serve
from .controls import ADAPTERS, add, ask, button, card, copy_curl, expect_answers, last, message_box, run_curl


def test_the_menu_chooses_among_base_models(page, toy, toy_adapters, tmp_path):
    models = [{"model-id": str(toy), "served-model-name": name} for name in ("one", "two")]
    (config := tmp_path / "server.yaml").write_text(json.dumps({"models": models}))
    with serve("--config", config, "--adapter-root", toy_adapters) as server:
        page.goto(f"{server.url}/ui")
        page.get_by_label("Base model", exact=True).select_option("two")
        page.wait_for_url("**/ui?model=two")
        expect(page.locator("#adapters li")).to_have_count(3)
        add(page, "a")
        page.get_by_label("New tokens").fill("4")
        ask(page, "Once upon a time")
        expect(last(page, "[data-state=done]")).to_have_count(2)
        wait_until(lambda: server.log.count("model=two") == 2)
        assert server.get("/adapters?model=one").json()["adapters"] == []


def test_a_real_server_gives_the_page_the_answers_of_its_api(page, toy, toy_adapters):
    with serve("--model-id", toy, "--adapter-root", toy_adapters) as server:
        page.goto(f"{server.url}/ui")
        add(page, "a", "b")
        page.get_by_label("Blend the picked adapters").check()
        page.get_by_label("Prompt").check()
        page.get_by_label("New tokens").fill("12")
        ask(page, "Once upon a time")
        expect(last(page, "[data-state=done]")).to_have_count(4)
        expect(page.locator("#adapters .tier")).to_have_text(["resident", "resident", "not loaded"])

        blend = {"ids": ["a", "b"], "weights": [0.5, 0.5], "merge_strategy": "cat"}
        choices = [{}, {"adapter_id": "a"}, {"adapter_id": "b"}, {"merged_adapters": blend}]
        bodies = [
            {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 12} | one} for one in choices
        ]
        texts = [server.post("/generate", body).json()["generated_text"] for body in bodies]
        assert last(page, ".text").all_text_contents() == texts
        assert len(set(texts)) == 4

        page.get_by_label("Temperature").fill("1.5")
        button(page, "Ask again").click()
        expect(last(page, "[data-state=done]")).to_have_count(4)
        sampled = card(page, "Blend").locator(".text").text_content()
        assert run_curl(copy_curl(page, "Blend")) == sampled != texts[-1]


def test_each_lane_carries_on_its_own_chat(page, start):
    app = start(ADAPTERS)
    page.goto(f"{app.url}/ui")
    expect(page.locator("#model")).to_have_text("org/base")
    add(page, "pirate")
    page.get_by_label("System message").fill("Be brief")
    ask(page, "One")
    expect_answers(page, ["hello world", ADAPTERS["pirate"]])
    expect(card(page, "pirate").locator(".first-token")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    tokens = len(app.engine.tokens_of(ADAPTERS["pirate"])) + 1
    expect(card(page, "pirate").locator(".tokens")).to_have_text(str(tokens))

    add(page, "sql")  # it answers the question that is on show, and the others aren't asked again
    expect_answers(page, ["hello world", *ADAPTERS.values()])
    assert len(app.engine.jobs) == 3
    ask(page, "Two")
    expect_answers(page, ["hello world", *ADAPTERS.values()])
    assert sorted(app.engine.prompts[3:]) == sorted(
        f"[system] Be brief\n[user] One\n[assistant] {said}\n[user] Two\n"
        for said in ("hello world", *ADAPTERS.values())
    )

    page.get_by_role("checkbox", name="pirate").uncheck()
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_label("Seed").fill("7")
    page.get_by_label("New tokens").fill("1")
    button(page, "Ask again").click()
    expect(last(page, ".state")).to_have_text(
        ["Cut at the limit of new tokens", "", "Cut at the limit of new tokens"]
    )
    expect(page.locator(".question")).to_have_text(["One", "Two"])
    assert {(job.sampling.temperature, job.sampling.seed) for job in app.engine.jobs[6:]} == {(0.5, 7)}


def test_the_timings_are_those_of_the_tokens(page, start):
    page.goto(f"{start({}).url}/ui")
    # A clock that moves 250 ms whenever it is read: at sending, and at each token.
    page.evaluate("() => { let now = 0; performance.now = () => (now += 250); }")
    ask(page, "Hi")
    expect_answers(page, ["hello world"])
    expect(last(page, ".first-token")).to_have_text("250 ms")
    expect(last(page, ".speed")).to_have_text("4.0")


def test_a_slider_asks_the_blend_again(page, start):
    app = start(ADAPTERS)
    page.goto(f"{app.url}/ui")
    add(page, *ADAPTERS)
    page.get_by_label("Blend the picked adapters").check()
    ask(page, "Hi")
    blend = card(page, "Blend").locator(".text")
    expect(blend).to_have_text("cat: 0.5 Arr, héllo 🦜, 0.5 SELECT 1;")
    page.get_by_role("slider", name="sql").press("ArrowRight")
    expect(blend).to_have_text("cat: 0.5 Arr, héllo 🦜, 0.55 SELECT 1;")
    page.get_by_label("Strategy").select_option("ties")
    expect(blend).to_have_text("ties: 0.5 Arr, héllo 🦜, 0.55 SELECT 1;")
    assert app.engine.jobs[-1].adapter.blend.density == 0.5
    page.get_by_role("slider", name="pirate").press("Home")
    expect(blend).to_have_text("cat: 0.55 SELECT 1;")
    assert len(app.engine.jobs) == 7


def test_the_list_shows_where_adapters_are_and_picks_the_first(page, start):
    app = start(ADAPTERS | {"tone": "a head"})
    app.engine.labels = {b"a head": ("glad", "sad")}
    for name, route in [("pirate", "generate"), ("sql", "generate"), ("tone", "classify")]:
        body = {"inputs": "a", "parameters": {"adapter_id": name}}
        httpx.post(f"{app.url}/{route}", json=body, trust_env=False).raise_for_status()

    async def locate(refs):
        return [AdapterLocation("device", 2), AdapterLocation("disk", 0), AdapterLocation("host", 0)]

    app.engine.locate_adapters = locate
    page.goto(f"{app.url}/ui")
    expect(page.locator("#adapters .tier")).to_have_text(["resident", "on disk", "in host memory"])
    expect(page.locator(".facts")).to_have_text(
        ["rank 8 · 1.2 KiB · 2 running", "rank 8 · 1.2 KiB · 1 request", "classifier · 1.2 KiB · 1 request"]
    )
    expect(page.locator("#pool-text")).to_have_text("1.2 KiB of 1 MiB: 1 adapter")
    expect(page.locator("#adapters :checked")).to_have_count(2)
    page.get_by_label("Adapter name").fill("SQ")
    expect(page.locator("#adapters .name")).to_have_text(["sql", "SQ"])


def test_streams_leave_a_connection_free_and_stop_frees_them_all(page, start):
    adapters = {f"a{number}": f"I am {number}" for number in range(7)}
    app = start(adapters)
    app.engine.ending = STALL
    page.goto(f"{app.url}/ui")
    add(page, *adapters)
    ask(page, "Hi")
    expect(last(page, "[data-state=streaming] .text")).to_have_text(["hello world", *adapters.values()][:5])
    expect(last(page, "[data-state=queued]")).to_have_count(3)
    expect(page.locator("[data-tier=device]")).to_have_count(4)  # so the listing gets through

    page.get_by_role("checkbox", name="a0").uncheck()
    expect(card(page, "a4").locator(".text")).to_have_text("I am 4")
    button(page, "Stop").click()
    expect(last(page, ".state")).to_have_text(["Stopped"] * 8)
    expect(card(page, "a1").locator(".text")).to_have_text("I am 1")
    wait_until(lambda: app.engine.open_streams == 0)
    assert len(app.engine.jobs) == 6

    app.engine.ending = None
    button(page, "Ask again").click()
    expect(last(page, "[data-state=done]")).to_have_count(7)


def test_errors_are_shown_in_their_own_cards(page, start):
    app = start(ADAPTERS)
    page.goto(f"{app.url}/ui")
    add(page, "missing")
    ask(page, "Hi")
    expect(card(page, "missing").get_by_role("alert")).to_contain_text(re.compile("not found.*missing"))
    expect_answers(page, ["hello world"])

    app.engine.ending = GenerationError("the shard fell over")
    ask(page, "Again")
    base = card(page, "Base model")
    expect(base.get_by_role("alert")).to_contain_text("the shard fell over")
    expect(base.locator(".text")).to_have_text("hello world")

    cut = 'data: {"choices": [{"delta": {"content": "half"}}]}\n\n'
    for answer, message in [
        (lambda route: route.fulfill(body=cut), "The connection broke"),
        (lambda route: route.fulfill(status=502, body="<h1>Oh</h1>"), "The server answered 502"),
        (lambda route: route.abort(), "can't be reached"),
    ]:
        page.route("**/completions", answer)
        button(page, "Ask again").click()
        expect(base.get_by_role("alert")).to_contain_text(message)


def test_markup_in_answers_names_and_errors_stays_text(page, start):
    name, speech = "<b>é & co", "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
    page.goto(f"{start({name: speech}).url}/ui")
    add(page, name, "<i>missing")
    page.get_by_label("Blend the picked adapters").check()
    with page.expect_request(lambda sent: sent.headers.get("x-adapter-id") == "<b>%C3%A9%20&%20co"):
        ask(page, "<u>Hi</u>")
    expect_answers(page, ["hello world", speech])
    expect(last(page, ".name")).to_have_text(["Base model", name, "<i>missing", "Blend"])
    expect(card(page, "<i>missing").get_by_role("alert")).to_contain_text("<i>missing")
    expect(page.locator("b, i, u, .turn img, body script")).to_have_count(0)


def test_the_key_and_the_curl_command_behind_a_prefix(page, start):
    name, key = "it's $HOME", "s3cret-key"
    app = start({name: "Quoted"}, under_prefix("/team/llm"), api_key=key)
    page.goto(f"{app.url}/team/llm/ui/")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_have_text("The server refused that key.")
    dialog.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(dialog).to_be_hidden()

    page.reload()
    add(page, name)
    question = 'It\'s "$(echo no)" `echo no` \\n !! $HOME\n\x9b世界'
    ask(page, question)
    expect_answers(page, ["hello world", "Quoted"])
    command = copy_curl(page, name)
    expect(card(page, name).get_by_text("Copied")).to_contain_text("Set API_KEY")
    assert key not in command
    assert "\x9b" not in command
    assert run_curl(command, API_KEY=key) == "Quoted"
    assert app.engine.prompts == [f"[user] {question}\n"] * 3
    keyless = subprocess.run(["sh", "-c", f"unset API_KEY; {command}"], capture_output=True, text=True)
    assert "API_KEY: set it to your API key" in keyless.stderr

    page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    button(card(page, name), "Copy as curl").click()
    expect(page.get_by_label("curl command")).to_have_value(command)
    expect(page.get_by_role("dialog")).to_contain_text("Set API_KEY")


def test_the_keyboard_alone_is_enough(page, start):
    app = start(ADAPTERS)
    app.engine.ending = STALL
    page.goto(f"{app.url}/ui")

    def tab_to(target, key):
        for _ in range(25):
            page.keyboard.press(key)
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"{key} doesn't reach {target}")

    message = message_box(page)
    expect(message).to_be_focused()
    tab_to(page.get_by_label("Adapter name"), "Shift+Tab")
    page.keyboard.type("sql\n")
    tab_to(message, "Tab")
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(last(page, ".text")).to_have_text(["hello world", "SELECT 1;"])
    assert app.engine.prompts == ["[user] a\nb\n"] * 2
    page.keyboard.press("Escape")
    expect(last(page, ".state")).to_have_text(["Stopped"] * 2)

    tab_to(button(page, "Clear"), "Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".turn")).to_have_count(0)
    expect(message).to_be_focused()


def test_it_fits_wide_and_narrow_screens_in_light_and_dark(page, start):
    name = "org-" + "long" * 30
    page.goto(f"{start({name: 'x' * 100}).url}/ui")
    add(page, name)
    page.get_by_label("Blend the picked adapters").check()
    ask(page, "y" * 100)
    expect(last(page, "[data-state=done]")).to_have_count(3)
    for width, shared, different in [(1280, "y", "x"), (320, "x", "y")]:
        page.set_viewport_size({"width": width, "height": 700})
        boxes = [answer.bounding_box() for answer in page.locator(".answer").all()]
        assert len({box[shared] for box in boxes}) == 1
        assert len({box[different] for box in boxes}) == 3
        scrollers = page.locator("html, aside, #transcript, #adapters")
        assert scrollers.evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).length") == 0

    for scheme, is_bright in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert {int(part) > 128 for part in re.findall(r"\d+", colour)} == {is_bright}


def test_a_double_click_counts_once(page, start):
    app = start(ADAPTERS)
    app.engine.ending = STALL
    page.goto(f"{app.url}/ui")
    message_box(page).fill("One")
    button(page, "Send").dblclick()
    expect(last(page, "[data-state=streaming] .text")).to_have_text("hello world")
    button(page, "Send").click(force=True)  # a double click too slow to count as one
    message_box(page).fill("A draft")
    expect(last(page, "[data-state=streaming]")).to_have_count(1)
    button(page, "Stop").dblclick()
    button(page, "Stop").click(force=True)
    page.keyboard.press("Enter")
    expect(last(page, ".state")).to_have_text("Stopped")
    expect(message_box(page)).to_have_value("A draft")

    app.engine.ending = None
    button(page, "Ask again").dblclick(delay=100)
    expect_answers(page, ["hello world"])
    page.get_by_label("Prompt").check()
    button(page, "Send").dblclick(delay=100)  # here the text stays in the box, and could be sent twice
    expect_answers(page, ["hello world"])
    assert app.engine.prompts == ["[user] One\n", "[user] One\n", "A draft"]


def test_enter_picks_the_best_match_and_any_other_id_can_be_added_and_removed(page, start):
    page.goto(f"{start(dict.fromkeys(['a-json', 'json', 'json-2', 'sql'], 'Hi')).url}/ui")
    names, picked = page.locator("#adapters .name"), page.locator("#adapters li:has(:checked) .name")
    expect(names).to_have_text(["a-json", "json", "json-2", "sql"])
    expect(picked).to_have_count(0)
    add(page, "jso", " SQL ")
    expect(picked).to_have_text(["json", "sql"])

    page.get_by_label("Adapter name").fill("jso")
    expect(names).to_have_text(["json", "json-2", "a-json", "jso"])
    for key in [*["ArrowDown"] * 5, "Enter"]:
        page.keyboard.press(key)
    expect(picked).to_have_text(["jso", "json", "sql"])
    ask(page, "Hi")
    expect(card(page, "jso").get_by_role("alert")).to_contain_text("not found")
    button(page, "Remove jso").click()
    expect(names).to_have_text(["a-json", "json", "json-2", "sql"])
    expect(last(page, ".name")).to_have_text(["Base model", "json", "sql"])


def test_a_search_finds_adapters_beyond_the_end_of_a_truncated_listing(page, start, tmp_path):
    for number in range(300):
        write_adapter(tmp_path / "adapters" / "team" / f"run-{number}", b"Run %d" % number)
    app = start({"zebra": "Stripes"})
    page.route("**/v1/models", lambda route: route.continue_(url=f"{route.request.url}?limit=250"))
    page.goto(f"{app.url}/ui")
    expect(page.locator("#adapters li")).to_have_count(40)
    expect(page.locator("#adapters-note")).to_contain_text("may have more")
    add(page, "zeb")
    expect(page.locator("#picked-count")).to_have_text("1 picked")
    add(page, "run-12")
    expect(page.locator("#picked-count")).to_have_text("2 picked")
    ask(page, "Hi")
    expect_answers(page, ["hello world", "Stripes", "Run 12"])


def test_curl_repeats_the_request_of_the_answer_on_show(page, start):
    app = start({}, max_input_tokens=200_000, max_total_tokens=201_000, payload_limit=1 << 20)
    page.goto(f"{app.url}/ui")
    page.get_by_label("Temperature").fill("0.9")
    ask(page, "One")
    expect_answers(page, ["hello world"])
    ask(page, "世" * 45_000)  # more than a shell passes in one argument
    expect_answers(page, ["hello world"])
    button(page, "Ask again").click()
    expect_answers(page, ["hello world"])
    page.reload()
    for original in (app.engine.jobs[2], app.engine.jobs[1]):
        expect(last(page, ".recipe")).to_have_text(f"seed {original.sampling.seed}")
        assert run_curl(copy_curl(page, "Base model")) == "hello world"
        repeated = app.engine.jobs[-1]
        assert (repeated.prompt, repeated.sampling) == (original.prompt, original.sampling)
        button(card(page, "Base model"), "Earlier answer").click(force=True)
    assert len({job.sampling.seed for job in app.engine.jobs}) == 3


def test_only_an_accepted_key_replaces_the_working_one(page, start):
    page.goto(f"{start({}, api_key='s3cret').url}/ui")
    dialog = page.get_by_role("dialog")
    button(dialog, "Cancel").click()
    expect(page.locator("#trouble")).to_have_text("This server needs its API key.")
    ask(page, "Hi")
    dialog.get_by_label("API key").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.locator("#trouble")).to_be_hidden()

    button(page, "API key").click()
    dialog.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_have_text("The server refused that key.")
    button(dialog, "Cancel").click()
    button(page, "Send").click()
    expect_answers(page, ["hello world"])
    page.reload()
    expect(page.locator("#model")).to_have_text("org/base")
    expect(dialog).to_be_hidden()


@pytest.mark.parametrize("adapters", [1, 3, 6])
def test_long_answers_leave_every_card_and_its_speeds_on_the_screen(page, start, adapters):
    speeches = {f"a{number}": "word " * (170 if number == 0 else 1) for number in range(adapters)}
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{start(speeches).url}/ui")
    add(page, *speeches)
    page.get_by_label("Blend the picked adapters").check()
    page.get_by_label("New tokens").fill("")
    ask(page, "A long\nquestion\n" * 4)
    expect(last(page, "[data-state=done]")).to_have_count(adapters + 2)
    for answer in page.locator(".answer").all():
        expect(answer.locator(".name")).to_be_in_viewport(ratio=0.99)
        expect(answer.locator("dl")).to_be_in_viewport(ratio=0.99)
    page.get_by_label("Show in full").check()
    assert card(page, "a0").locator(".body").evaluate("body => body.scrollHeight === body.clientHeight")


def test_a_lost_frozen_or_stalled_server_gets_a_banner_that_a_phone_shows(page, start):
    frozen = False

    def freezable(app):
        async def proxy(scope, receive, send):
            while frozen:
                await asyncio.sleep(0.05)
            await app(scope, receive, send)

        return proxy

    app = start(ADAPTERS, freezable)
    page.set_viewport_size({"width": 375, "height": 667})
    page.clock.install()
    page.goto(f"{app.url}/ui")
    add(page, *ADAPTERS)
    ask(page, "Hi")
    expect(last(page, "[data-state=done]")).to_have_count(3)
    last(page, "dl").last.scroll_into_view_if_needed()
    expect(page.locator("h1")).not_to_be_in_viewport()
    banner = page.locator("#trouble")

    def expect_banner(words):
        def is_shown():
            page.clock.run_for(1000)
            return words in banner.text_content() if words else banner.is_hidden()

        wait_until(is_shown)
        if words:
            expect(banner).to_be_in_viewport(ratio=0.99)

    frozen = True
    expect_banner("isn't responding")
    frozen = False
    expect_banner("")
    app.engine.progressing = False
    expect_banner("stalled or restarting")
    app.engine.progressing = True
    page.route("**/*", lambda route: route.abort())
    expect_banner("can't be reached")
    page.unroute("**/*")
    expect_banner("")


def test_a_model_with_no_chat_template_opens_in_prompt_mode(page, start, monkeypatch):
    monkeypatch.setattr("tests.support.live_app.TEMPLATE", None)
    page.goto(f"{start({}).url}/ui")
    expect(page.get_by_label("Prompt")).to_be_checked()
    button(page, "Once upon a time").click()
    expect_answers(page, ["hello world"])
    page.get_by_label("Chat").check()
    ask(page, "Hi")
    expect(last(page, ".error")).to_contain_text("no chat template. Choose Prompt")
    page.reload()
    expect(page.locator("#no-template")).to_be_visible()
    expect(page.get_by_label("Chat")).to_be_checked()


def test_only_the_strategies_that_the_ranks_allow_are_offered(page, start):
    app = start(ADAPTERS | {"wide": "Wide"})
    check = app.engine.check_adapter

    async def check_with_ranks(folder, blend=None):
        is_wide = blend is None and (folder / "adapter_model.safetensors").read_text() == "Wide"
        return replace(await check(folder, blend), rank=16 if is_wide else 8)

    app.engine.check_adapter = check_with_ranks
    page.goto(f"{app.url}/ui")
    offered = page.locator("#strategy option:enabled")
    page.get_by_label("Blend the picked adapters").check()
    add(page, "pirate")
    expect(offered).to_have_count(1)
    add(page, "sql", "wide")
    page.get_by_label("Strategy").select_option("linear")  # no rank is known yet
    ask(page, "Hi")
    expect(page.locator("#blend-note")).to_contain_text("need equal ranks, and these have 8, 16")
    expect(offered).to_have_count(1)
    expect(card(page, "Blend").locator(".text")).to_contain_text("cat: ")
    page.get_by_role("slider", name="wide").press("Home")
    expect(offered).to_have_count(5)


def test_an_overflow_names_the_remedy_that_the_page_offers(page, start):
    page.goto(f"{start({}, max_input_tokens=100, max_total_tokens=128).url}/ui")
    error = last(page, ".error")
    ask(page, "x" * 50)
    expect(error).to_contain_text("New tokens must be below the context length of 128 tokens")
    page.get_by_label("New tokens").fill("20")
    ask(page, "x" * 5000)
    expect(error).to_have_text("The message doesn't fit the limit of 100 tokens. Shorten it.")
    ask(page, "x" * 50)
    expect_answers(page, ["hello world"])
    ask(page, "x" * 50)
    expect(error).to_have_text(
        "This chat has outgrown the limit of 100 tokens. Press Clear to start a new chat."
    )
    page.get_by_label("New tokens").fill("100")
    ask(page, "x")
    expect(error).to_contain_text("128 tokens. Press Clear to start a new chat, or lower New tokens.")


def test_a_dropped_or_chosen_folder_is_uploaded_and_picked(page, context, tmp_path):
    run, root = write_adapter(tmp_path / "my run", b"Arr"), tmp_path / "adapters"
    (run / "optimizer.pt").write_bytes(bytes(2 << 20))  # the server would refuse so much
    write_adapter(run / "checkpoint-1", b"early")
    flags = {"allowed_adapter_sources": ("local",), "admin_key": "boss", "max_adapter_size": 1000}
    with live_app(tmp_path, {}, adapter_upload_root=root, **flags) as app:
        page.goto(f"{app.url}/ui")
        dialog = page.get_by_role("dialog")

        def drop(folder):
            data, mouse = (
                {"items": [], "files": [str(folder)], "dragOperationsMask": 1},
                context.new_cdp_session(page),
            )
            for kind in ("dragEnter", "dragOver", "drop"):
                mouse.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 300, "data": data})

        drop(tmp_path / "model")
        expect(dialog.get_by_role("alert")).to_contain_text("no adapter_config.json")
        drop(run)
        expect(dialog.get_by_label("Id")).to_have_value("my run")
        button(dialog, "Upload").click()
        expect(dialog.get_by_role("alert")).to_contain_text("admin key")
        dialog.get_by_label("Admin key").fill("boss")
        button(dialog, "Upload").click()
        expect(dialog).to_be_hidden()

        with page.expect_file_chooser() as chooser:
            button(page, "Upload").click()
        chooser.value.set_files(run / "checkpoint-1")
        expect(dialog.get_by_label("Id")).to_have_value("checkpoint-1")
        dialog.get_by_label("Id").fill("team/#1")
        button(dialog, "Upload").click()
        expect(dialog).to_be_hidden()
        ask(page, "Hello")
        expect_answers(page, ["hello world", "Arr", "early"])
