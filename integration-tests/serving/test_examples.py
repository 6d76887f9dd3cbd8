"""The demo, and the trained adapters that it serves."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from ..support.judge import Judge
from ..support.models import EXAMPLES, SMOLLM2, chat
from ..support.server import PATIENCE, at_once, completion, serve

ADAPTERS = ["json", "sql", "pirate"]


@pytest.fixture(scope="module")
def demo(smollm2):
    with serve(command=(sys.executable, EXAMPLES / "demo.py")) as server:
        server.wait_for("Serving until Ctrl-C")
        yield server
        server.children()
        server.process.send_signal(signal.SIGINT)
        assert server.wait_for_exit() == 0


def test_the_demo_prints_four_different_answers(demo):
    answers = dict(re.findall(r"^  (base model|json|sql|pirate) +(.+)", demo.log, re.MULTILINE))
    assert len(set(answers.values())) == 4
    assert "Canberra" in answers["base model"]
    assert answers["json"].startswith("{")
    assert answers["sql"].startswith("SELECT")
    assert "FAILED" not in demo.log


def test_the_log_and_the_demo_point_to_the_playground(demo):
    assert re.findall(r"http://\S+/ui$", demo.log, re.MULTILINE) == [f"{demo.url}/ui"] * 2
    assert "<title>Lorikeet playground</title>" in demo.get("/ui").text


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_demo_prints_a_curl_line_that_works(demo):
    (line,) = re.findall(r"^  (curl .*)", demo.log, re.MULTILINE)
    words = shlex.split(line)
    assert words[1] == f"{demo.url}/generate"
    output = subprocess.check_output(["sh", "-c", f"{line} --noproxy '*'"], timeout=PATIENCE)
    assert (
        json.loads(output)["generated_text"]
        == demo.post("/generate", json.loads(words[-1])).json()["generated_text"]
    )


def test_streamed_pieces_join_to_the_unstreamed_text(demo):
    # A hot sample, for characters that are split over tokens and bytes that are no character at all.
    sampling = {"temperature": 1.5, "seed": 3, "ignore_eos": True}
    prompt, texts = "日本語の文章と絵文字 🦜🌈🦜🌈 ", []
    for adapter in (None, "pirate"):
        body = completion(prompt, adapter, max_tokens=32, **sampling)
        with demo.stream(body) as events:
            texts.append([event["choices"][0]["text"] for event in events])
        assert "".join(texts[-1]) == demo.complete(body).text

        body = {"inputs": prompt, "parameters": {"adapter_id": adapter, "max_new_tokens": 32, **sampling}}
        with demo.stream(body, "/generate_stream") as events:
            pieces = [event["token"]["text"] for event in events if not event["token"]["special"]]
        assert "".join(pieces) == demo.post("/generate", body).json()["generated_text"]
    assert any("" in pieces and not "".join(pieces).isascii() for pieces in texts), "no character was split"


def test_the_adapters_give_the_greedy_answers_of_peft(smollm2):
    root, prompt = EXAMPLES / "adapters", chat("How many legs does a spider have?")
    with serve("--model-id", SMOLLM2, "--adapter-root", root, "--dtype", "float32") as server:
        bodies = [completion(prompt, name, max_tokens=32, ignore_eos=False) for name in ADAPTERS]
        ours = [answer.text for answer in at_once(server.complete, bodies)]
    judge = Judge(smollm2, [root / name for name in ADAPTERS])
    assert ours == [judge.greedy_text(prompt, name, 32) for name in ADAPTERS]
    assert len(set(ours)) == 3
