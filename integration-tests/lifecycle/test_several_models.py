"""Real shards of several models in one server: listed in a file, launched, cancelled, lost and terminated."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from ..support.server import completion, serve, wait_until

CYCLES = int(os.environ.get("LAUNCH_CYCLES", "3"))  # `make soak` runs 50
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
MIB = 1 << 20


@pytest.fixture
def chatty(toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "chatty")
    config = {"chat_template": "{{ messages[0].content }}", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(toy, toy_adapters):
    sources = "--adapter-root", toy_adapters, "--allowed-adapter-sources", "local"
    flags = "--allow-model-launch", "--admin-key", "admin", "--max-total-tokens", 4096
    with serve(toy, "--served-model-name", "steady", *sources, *flags) as server:
        yield server.with_key("admin")
        assert "Traceback" not in server.log


def launch(server, folder, uid, query="", **fields):
    body = {"model_name": "toy", "model_path": str(folder), "model_uid": uid}
    return server.post(f"/v1/models{query}", body | fields)


def shards_of(server, folder):
    return [child for child in server.children() if str(folder) in " ".join(child.cmdline())]


@contextmanager
def traffic(server):
    """Requests to the steady model for the length of the block, which must all get the same answer."""
    body, done = completion("Once", "a"), threading.Event()
    expected = server.complete(body)

    def send():
        while not done.wait(0.02):
            assert server.complete(body) == expected

    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(send) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
        for run in runs:
            run.result()


def test_launches_and_terminations_lose_no_request_and_leave_nothing(server, chatty, capsys):
    router = psutil.Process(server.process.pid)

    def cycles(count):
        with traffic(server):
            for _ in range(count):
                assert launch(server, chatty, "guest").json() == {"model_uid": "guest"}
                # A chat with a format starts every kind of helper process.
                chat = CHAT | {"model": "guest:b", "response_format": {"type": "json_object"}}
                assert server.post("/v1/chat/completions", chat).status_code == 200
                assert server.delete("/v1/models/guest").status_code == 200
                assert shards_of(server, chatty) == []
        wait_until(lambda: len(server.children()) == len(server.socket_folders) == 1)
        return router.memory_info().rss // MIB, router.num_fds()

    early = cycles(1 + CYCLES // 10)
    late = cycles(CYCLES - 1 - CYCLES // 10)
    with capsys.disabled():
        print(f"\nThe router's MiB and files: {early} early, and {late} after {CYCLES} launches")
    assert late[0] <= early[0] + 16
    wait_until(lambda: router.num_fds() <= early[1])
    assert server.post("/v1/completions", completion("Once", "guest")).status_code == 404


def test_refused_failed_and_cancelled_launches_disturb_nobody(server, chatty, tmp_path):
    with traffic(server):
        assert launch(server.with_key("other"), chatty, "x").status_code == 403
        assert server.with_key("other").delete("/v1/models/steady").status_code == 403
        for uid, fields, words in [
            ("steady", {}, "is taken"),
            ("a", {}, "name of an adapter"),
            ("x", {"adapter_root": "/"}, "may not set adapter_root"),
            ("x", {"chat_template": str(chatty / "config.json")}, "may not set chat_template"),
            ("x", {"max_modle_len": 5}, "did you mean max_model_len?"),
            ("x", {"replica": 2}, "`replica` is not supported"),
            ("x", {"model_path": str(tmp_path / "absent")}, "absent"),
        ]:
            assert words in launch(server, chatty, uid, **fields).json()["detail"]
        assert server.get("/v1/models/x/progress").json()["status"] == "ERROR"

        assert launch(server, chatty, "x", "?wait_ready=False").status_code == 200
        assert server.get("/v1/models/x").status_code == 503
        assert server.post("/v1/completions", completion("Once", "x:a")).status_code == 503
        wait_until(lambda: server.get("/v1/models/x/progress").json()["stage"] == "loading the weights")
        assert server.post("/v1/models/x/cancel", None).status_code == 200
        assert shards_of(server, chatty) == []
        assert server.get("/v1/models/x").status_code == 404


def test_promised_memory_counts_until_its_model_has_gone(server, chatty):
    """The pool is never touched, so the machine still reports it as free."""
    pool = f"{int(0.55 * psutil.virtual_memory().available)}B"
    assert launch(server, chatty, "large", adapter_memory=pool).status_code == 200
    refused = launch(server, chatty, "larger", adapter_memory=pool)
    assert refused.status_code == 503
    assert "running models are promised" in refused.json()["detail"]
    with (
        server.stream(completion("Once", "large", max_tokens=1000)) as events,
        ThreadPoolExecutor() as threads,
    ):
        ending = threads.submit(server.delete, "/v1/models/large")
        assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 1000
        assert ending.result().status_code == 200
    assert launch(server, chatty, "larger", adapter_memory=pool).status_code == 200
    assert server.delete("/v1/models/larger").status_code == 200


def test_a_listed_model_that_fails_for_good_leaves_the_other(toy, chatty, tmp_path):
    models = [{"model-id": str(chatty), "served-model-name": "frail"}, {"model-id": str(toy)}]
    (config := tmp_path / "server.yaml").write_text(json.dumps({"models": models}))
    with serve("--config", config) as server:
        assert server.post("/v1/models", {"model_name": "org/name"}).status_code == 405
        expected = server.complete(completion("Once", str(toy)))
        assert server.complete(completion("Once", "frail")).ids == expected.ids
        os.utime(chatty / "config.json", (0, 0))  # the supervisor restarts no shard from files that changed
        shards_of(server, chatty)[0].kill()
        server.wait_for("The model 'frail' has failed")
        assert server.post("/v1/completions", completion("Once")).status_code == 503
        assert server.complete(completion("Once", str(toy))) == expected
        assert server.get("/ready").status_code == 200
        server.process.terminate()
        assert server.wait_for_exit() == 0
