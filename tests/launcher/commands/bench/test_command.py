import json
import socket
import subprocess
import sys
import threading
from collections import Counter
from socketserver import BaseRequestHandler

import pytest

from lorikeet.commands.bench import command, load
from tests.support.mock_completions import event, full_answer

BASE = ("--mix", "base", "--no-warm-up")


def test_a_url_is_enough(bench, server, tmp_path):
    status, table, _ = bench("--json", tmp_path / "out.json", url=server.url + "/v1/")

    assert status == 0
    timed = [body for body in server.bodies if body["max_tokens"] == 4]
    assert [Counter(body["model"] for body in timed[start : start + 6]) for start in (0, 6, 12)] == [
        {"base": 6},
        {"a": 6},
        {"a": 2, "b": 2, "c": 2},
    ]
    assert len({tuple(body["prompt"]) for body in server.bodies}) == len(server.bodies)
    assert all(body["ignore_eos"] and body["stream"] and body["temperature"] == 0 for body in timed)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["version"], report["model"], report["work"]["concurrency"]) == (1, "base", 6)
    for mix, adapters in {"base": 0, "identical": 1, "distinct": 3}.items():
        result = report["mixes"][mix]
        assert (result["adapters"], result["prompt_tokens"], result["output_tokens"]) == (adapters, 30, 24)
        assert result["output_tokens_per_second"] == pytest.approx(24 / result["seconds"])
        assert f"| {mix} " in table


def test_prompts_repeat_only_under_a_seed(bench, server):
    def prompts(*flags):
        server.bodies.clear()
        bench(*BASE, *flags)
        return sorted(body["prompt"] for body in server.bodies)

    assert prompts("--seed", 0) == prompts("--seed", 0)
    assert prompts() != prompts()
    assert all(len(prompt.split()) == 5 for prompt in prompts("--text"))


def test_llama_server_gets_adapters_by_number(bench, server):
    server.pages = {"/v1/models": {"data": [{"id": "m.gguf"}]}, "/lora-adapters": [{"id": 0}, {"id": 1}]}
    assert bench("--mix", "base", "distinct", "--no-warm-up")[0] == 0
    chosen = Counter((body["model"], *lora.values()) for body in server.bodies for lora in body["lora"])
    assert chosen == {("m.gguf", 0, 0.0): 6, ("m.gguf", 0, 1.0): 3, ("m.gguf", 1, 1.0): 3}

    status, _, said = bench("--adapters", "pirate")  # It would answer that name from the base model.
    assert status == 1
    assert "by number" in said

    server.pages["/lora-adapters"], server.bodies = [], []
    assert bench(*BASE)[0] == 0
    assert not any("lora" in body for body in server.bodies)


def test_served_adapters_join_in_a_fixed_order_without_blends_and_classifiers(bench, server):
    others = [{"id": "b", "labels": ["yes", "no"]}, {"id": "a+c", "blend": "linear"}]
    server.pages["/adapters"] = {"adapters": [{"id": "e", "labels": []}, {"id": "d", "labels": []}, *others]}
    assert bench("--mix", "distinct", "--no-warm-up", "--concurrency", 1)[0] == 0
    assert [body["model"] for body in server.bodies] == [*"acdeac"]


def test_a_roots_unread_adapters_are_tried_only_until_there_are_enough(bench, server):
    names = ["classifier", *(f"good-{number}" for number in range(9))]
    server.pages["/v1/models"]["data"][1:] = [{"id": name, "parent": "base"} for name in names]
    server.pages["/adapters"] = {"adapters": [], "available": [{"id": name} for name in names]}
    answer = server.answer
    server.answer = lambda body: (422, {"error": "no"}) if body["model"] == "classifier" else answer(body)
    status, _, said = bench("--mix", "zipf", "--adapter-count", 2)
    assert (status, "classifier is left out" in said) == (0, True)
    assert {body["model"] for body in server.bodies[1:]} == {"good-0", "good-1"}


def test_without_adapters_it_says_how_to_name_them(bench, server):
    server.pages["/v1/models"]["data"][1:] = []
    status, table, said = bench()
    assert (status, "| base " in table, "identical" in table, "--adapters" in said) == (0, True, False, True)

    status, table, said = bench("--mix", "zipf")
    assert (status, table, "--adapters" in said) == (1, "", True)


def test_the_key_is_asked_for_and_never_shown(bench, server, monkeypatch):
    server.key = "s3cret"
    status, _, said = bench()
    assert (status, "--api-key" in said) == (1, True)

    assert bench(*BASE, "--api-key", "s3cret")[0] == 0
    monkeypatch.setenv("API_KEY", "s3cret")
    status, output, said = bench(*BASE, "--json", "-")
    assert status == 0
    assert json.loads(output)["mixes"]["base"]["failed"] == 0
    assert "s3cret" not in output + said


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda pieces: (429, {"error": {"message": "too\nmany\x1b[2J"}}), "HTTP 429: too many?[2J"),
        (lambda pieces: [*pieces[:3], event({"error": {"message": "NaN"}})], "in the stream: NaN"),
        (lambda pieces: [*pieces[:3], None], "the connection was closed before the answer's end"),
        (lambda pieces: pieces[:3], "the stream ended without a finish_reason"),
        (lambda pieces: [event([1, 2, 3])], "the stream has an event that isn't OpenAI's"),
    ],
)
def test_failures_are_shown_and_earn_no_tokens(bench, server, tmp_path, spoil, error):
    server.answer = lambda body: spoil(full_answer(body)) if body["model"] == "b" else full_answer(body)
    status, table, _ = bench("--mix", "distinct", "--json", tmp_path / "out.json")

    assert status == 1
    assert f"distinct: 2 of 6 failed: {error}" in table
    result = json.loads((tmp_path / "out.json").read_text())["mixes"]["distinct"]
    assert (result["failed"], result["errors"], result["output_tokens"]) == (2, {error: 2}, 16)


def test_less_work_than_was_asked_for_is_no_success(bench, server):
    server.answer = lambda body: full_answer(body | {"max_tokens": 3})
    status, table, _ = bench(*BASE)
    assert (status, "ignore_eos" in table) == (1, True)

    server.answer = lambda body: full_answer(body | {"prompt": body["prompt"][:4]})
    status, table, _ = bench(*BASE)
    assert (status, "6 of 6 prompts had fewer tokens" in table) == (1, True)

    usage = {"prompt_tokens": 5, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 4}}
    server.answer = lambda body: [*full_answer(body), event({"usage": usage})]
    status, table, _ = bench(*BASE)
    assert (status, "24 of 30 prompt tokens came from the prefix cache" in table) == (1, True)


def test_a_mix_that_cannot_run_keeps_the_earlier_ones(bench, server):
    server.answer = lambda body: full_answer(body) if body["model"] == "base" else (404, {"error": "unknown"})
    status, table, said = bench()
    assert (status, "| base " in table, "HTTP 404: unknown" in said) == (1, True, True)


@pytest.mark.parametrize(("pace", "at_once"), [(("--concurrency", 3), 3), (("--rate", 1000), 6)])
def test_only_a_closed_loop_waits_for_answers(bench, server, pace, at_once):
    together, seen = threading.Barrier(at_once, timeout=60), []

    def answer(body):
        together.wait()
        seen.append(len(server.bodies))
        together.wait()
        return full_answer(body)

    server.answer = answer
    assert bench(*BASE, *pace)[0] == 0
    assert seen[0] == at_once


def test_every_mix_has_the_same_arrivals(bench, monkeypatch):
    paces = []

    def run_load(target, requests, pace, *others):
        paces.append(pace)
        return load.run_load(target, requests, pace, *others)

    monkeypatch.setattr(command, "run_load", run_load)
    assert bench("--rate", 1000, "--no-warm-up")[0] == 0
    assert paces == [paces[0]] * 3 and len(set(paces[0])) == 6


def test_the_warm_up_reaches_every_adapter_of_a_zipf_mix(bench, server):
    names = [f"a{number}" for number in range(40)]  # more than the workload has
    assert bench("--mix", "zipf", "--concurrency", 1, "--adapters", *names)[0] == 0
    assert [body["model"] for body in server.bodies[:-6]] == names[::-1]


def test_a_server_that_has_gone_is_not_taken_for_a_bad_prompt(bench, server):
    def die(body):
        server.RequestHandlerClass = BaseRequestHandler  # which hangs up
        return [None]

    server.answer = die
    status, _, said = bench()
    assert (status, "check that it is serving" in said, "--vocab" in said) == (1, True, False)


def test_a_silent_server_times_out(bench, server):
    over = threading.Event()
    server.answer = lambda body: over.wait() and [None]
    server.handle_error = lambda *_: None  # the client has gone by then
    status, table, _ = bench(*BASE, "--timeout", 0.05)
    over.set()
    assert (status, "6 of 6 failed: no full answer within 0.05 s" in table) == (1, True)


def test_bad_input_is_explained(bench, server, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "check that it is serving" in bench(url=f"127.0.0.1:{closed.getsockname()[1]}")[2]
    assert "must look like" in bench(url=server.url.replace("http", "ftp"))[2]
    assert "--model" in bench(url=server.url + "/elsewhere")[2]
    assert "no header can carry" in bench("--api-key", "a\r\nb")[2]
    assert "can't be written" in bench("--json", tmp_path / "missing" / "out.json")[2]
    assert "needs 4 adapters, and 3 are known" in bench("--adapter-count", 4)[2]
    assert "too few to keep 7 in flight; add --requests 14" in bench("--concurrency", 7)[2]
    assert "above 0" in bench("--rate", "nan")[2]
    server.pages["/v1/models"]["data"].append({"id": "other"})
    assert "several models (base, other)" in bench()[2]
    assert server.bodies == []


def test_the_client_imports_nothing_heavy():
    code = "import sys, lorikeet.cli, lorikeet.commands.bench.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "numpy", "starlette", "grpc"}.isdisjoint(modules)
