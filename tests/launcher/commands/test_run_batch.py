"""`run-batch` over an engine whose answers say which adapter gave them."""

import itertools
import json
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from lorikeet.commands.run_batch.batch import Batch
from lorikeet.commands.run_batch.command import run_batch
from lorikeet.commands.run_batch.input_file import URLS
from lorikeet.config.settings import Settings
from lorikeet_router.errors import LaunchError
from tests.support.fake_engine import write_adapter
from tests.support.live_app import wait_until
from tests.support.offline import use_parrot

ROOT = Path(__file__).parents[3]
SPEECH = {"a": "I am a", "b": "I am b", "": "hello world"}


def line(custom_id, model="", url="/v1/completions", **body):
    body = (body or {"prompt": f"café {custom_id}"}) | ({"model": model} if model else {})
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


CLEAN = [line(f"r{at}", model) for at, model in enumerate(["b", "", "a", "b", "a", ""])]


class Rig:
    def __init__(self, folder, engine):
        self.input, self.output, self.engine = folder / "in.jsonl", folder / "out.jsonl", engine
        self.flags = {"model_id": str(folder / "model"), "adapter_root": (folder / "adapters",)}

    def run(self, content=None, **flags):
        if content is not None:
            self.input.write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
        self.engine.streams.clear()
        run_batch(Settings(**self.flags | {"quiet_seconds": 0} | flags), self.input, self.output)
        return [json.loads(text) for text in self.output.read_text().splitlines()]


def answers(results):
    return [
        (
            one["custom_id"],
            one["error"]["message"] if one["error"] else one["response"]["body"]["choices"][0]["text"],
        )
        for one in results
    ]


EXPECTED = [(f"r{at}", SPEECH[model]) for at, model in enumerate(["b", "", "a", "b", "a", ""])]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, use_parrot(monkeypatch, tmp_path))


def test_lines_run_by_adapter_and_are_written_in_the_inputs_order(rig):
    models = ["a", "b"] * 20
    results = rig.run([line(at, model) for at, model in enumerate(models)], max_batch_size=1)
    assert answers(results) == [(at, SPEECH[model]) for at, model in enumerate(models)]
    assert len(list(itertools.groupby(job.adapter for job in rig.engine.jobs))) <= 4  # two run at once
    assert {tuple(one) for one in results} == {("id", "custom_id", "response", "error")}
    assert {one["response"]["status_code"] for one in results} == {200}


def test_every_route_that_runs_prompts_is_answered(rig):
    results = rig.run(
        [
            line("chat", url="/v1/chat/completions", model="a", messages=[{"role": "user", "content": "hi"}]),
            line("embed", url="/v1/embeddings", input=["hi", "ho"]),
            line("native", url="/generate", inputs="hi", parameters={"adapter_id": "b"}),
        ],
        api_key=("a key in the shell",),
    )
    chat, embed, native = (one["response"]["body"] for one in results)
    assert chat["choices"][0]["message"]["content"] == "I am a"
    assert (len(embed["data"]), native["generated_text"]) == (2, "I am b")


def test_every_dialects_refusal_is_read(rig):
    """This also fails for a control route that a batch could reach, since it takes an empty body."""
    results = rig.run([json.dumps({"custom_id": url, "url": url, "body": {}}) + "\n" for url in URLS])
    assert len(results) == len(URLS)
    assert [one for one in results if not (one["error"] and one["error"]["code"])] == []


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \r\n\r\n")).encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        lambda text: text.strip().encode(),
    ],
)
def test_a_file_as_people_save_it_is_the_clean_file(rig, save):
    assert answers(rig.run(save("".join(CLEAN)))) == EXPECTED
    assert answers(rig.run(CLEAN)) == EXPECTED and not rig.engine.jobs


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b'{"custom_id": "x", \n', "not valid JSON"),
        (b"[1]\n", "no JSON object"),
        (b"[" * 5000 + b"\n", "nested too deeply"),
        (line("x").encode("latin-1"), "not UTF-8"),
        (line("x", prompt="y" * 30000), "--payload-limit"),
        (line(None), "needs a `custom_id`"),
        (line("r0"), "line 1 has the same `custom_id`"),
        (line("x").replace("POST", "GET"), "must be POST"),
        (line("x").replace('"method"', '"model"'), "body.model"),
        (line("x", url="/v1/load_lora_adapter"), "`url` must be"),
        (line("x", prompt="hi", stream=True), "no streams"),
        (line("x", prompt="hi", temperature=-1), "`temperature`"),
        (line("x", prompt="hi").replace("hi", "\\ud800"), "surrogate"),
        (line("x", url="/generate", inputs=""), "`inputs`"),
        (line("x", "gone"), "'gone'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_fails_alone_with_its_number(rig, bad, complaint, caplog):
    bad = bad if isinstance(bad, bytes) else bad.encode()
    results = rig.run(f"{CLEAN[0]}\n".encode() + bad + "".join(CLEAN[1:]).encode(), payload_limit=10000)
    error = results.pop(1)["error"]
    assert error["line"] == 3 and error["message"].startswith("line 3: ") and complaint in error["message"]
    assert answers(results) == EXPECTED
    assert "1 of 7 lines failed. The first is line 3" in caplog.text


def test_a_run_goes_on_from_any_cut_of_its_output(rig):
    rig.run(CLEAN)
    whole = b"".join(reversed(rig.output.read_bytes().splitlines(keepends=True)))
    end = whole.index(b"\n")
    for cut in (
        whole[:0],
        whole[:3],
        whole[:end],
        whole[: end + 1],
        whole[:-40],
        whole[: end + 1] + bytes(99),
    ):
        rig.output.write_bytes(cut)
        assert answers(rig.run()) == EXPECTED
        assert len(rig.engine.jobs) == 6 - cut.count(b"\n")


def test_only_failed_corrected_and_new_lines_run_again(rig, tmp_path):
    rig.run([*CLEAN, line("late", "c"), "oops\n"])
    write_adapter(tmp_path / "adapters/c", b"I am c")
    results = rig.run([line("new"), *CLEAN, line("late", "c"), line("mended", "a")])
    assert answers(results) == [("new", "hello world"), *EXPECTED, ("late", "I am c"), ("mended", "I am a")]
    assert len(rig.engine.jobs) == 3


@pytest.mark.parametrize(
    ("content", "flags"),
    [([line("r0", "a"), *CLEAN[1:]], {}), (CLEAN[1:], {}), (CLEAN, {"model_id": "other"})],
)
def test_answers_to_other_requests_are_neither_kept_nor_lost(rig, content, flags):
    rig.run(CLEAN)
    before = rig.output.read_bytes()
    with pytest.raises(
        LaunchError, match=r"line 1 of .* answers 'r0', but that request or the model has changed"
    ):
        rig.run(content, **flags)
    assert rig.output.read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", CLEAN[0], '{"id": 1}\n'])
def test_another_file_is_never_overwritten(rig, content):
    rig.output.write_text(content)
    with pytest.raises(LaunchError, match="no result of run-batch"):
        rig.run(CLEAN)
    assert rig.output.read_text() == content


def test_a_second_run_is_refused_while_the_first_lasts(rig):
    with closing(Batch(rig.output)) as first:
        for _ in ("before", "after a rewrite"):
            with pytest.raises(LaunchError, match="another run is writing"):
                rig.run(CLEAN)
            first.rewrite()
    assert answers(rig.run()) == EXPECTED


def test_a_file_of_another_kind_is_refused_before_the_model_loads(rig):
    with pytest.raises(LaunchError, match=r"no line of the input is a request .*line 1"):
        rig.run(json.dumps([json.loads(one) for one in CLEAN], indent=2))
    with pytest.raises(LaunchError, match="the input is empty"):
        rig.run("\n")


def test_memory_does_not_grow_with_the_lines(rig):
    """Python's own allocations. SQLite's cache has a fixed size."""
    submit = rig.engine.submit
    rig.engine.submit = lambda job: (submit(job), rig.engine.streams.clear())[0]

    def peak(count):
        rig.input.write_text("".join(line(f"{at:040000}", prompt="hi", max_tokens=1) for at in range(count)))
        rig.output.unlink(missing_ok=True)
        tracemalloc.start()
        try:
            run_batch(Settings(**rig.flags, max_batch_size=2), rig.input, rig.output)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(80) - peak(20) < 60 * 40_000 / 4


COMMAND = """
import sys, pathlib, pytest
from lorikeet.cli import main
from tests.support.fake_engine import STALL
from tests.support.offline import use_parrot

engine = use_parrot(pytest.MonkeyPatch(), pathlib.Path(sys.argv.pop(1)))
submit = engine.submit

def stall_after_ten(job):
    engine.ending = STALL if len(engine.streams) >= 10 else None
    return submit(job)

engine.submit = stall_after_ten
main()
"""


def test_killed_and_stopped_runs_lose_and_double_nothing(rig, tmp_path):
    rig.input.write_text("".join(line(at) for at in range(30)))
    command = [sys.executable, "-c", COMMAND, tmp_path, "run-batch", "--model-id", tmp_path / "model"]
    for stop, status, count in (("kill", -9, 10), ("terminate", 130, 20)):
        with subprocess.Popen([*command, "-i", rig.input, "-o", rig.output], cwd=ROOT) as process:
            try:
                wait_until(lambda: rig.output.exists() and rig.output.read_text().count("\n") == count)  # noqa: B023
            finally:
                getattr(process, stop)()
        assert process.returncode == status
    assert answers(rig.run()) == [(at, "hello world") for at in range(30)]
    assert len(rig.engine.jobs) == 10
