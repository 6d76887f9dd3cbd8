"""Adapters that come, go, change and break while the server runs."""

import json
import shutil
from itertools import islice

import pytest
from safetensors.torch import load_file, save_file

from tests.support.mock_hub import run_mock_hub

from ..support.models import STORY, write_toy_adapter
from ..support.server import Completion, at_once, completion, serve, wait_until

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(scope="module")
def hub():
    with run_mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(toy, toy_adapters, hub, tmp_path_factory):
    env = hub.environment(tmp_path_factory.mktemp("hub"))
    with serve("--model-id", toy, "--adapter-root", toy_adapters, env=env) as server:
        yield server


def take(events, count):
    return Completion.of([event["choices"][0] for event in islice(events, count)])


def version_of(server, adapter):
    response = server.post("/v1/completions", completion("Hi", adapter, max_tokens=1))
    return response.headers["x-adapter-version"]


def test_adapters_take_turns_in_a_pool_that_holds_one(server, toy, toy_adapters):
    bodies = [completion(STORY, name) for name in ("a", "b", "c", None)]
    expected = [server.complete(body) for body in bodies]
    assert len({tuple(answer.logprobs) for answer in expected}) == 4

    pool = (toy_adapters / "a" / WEIGHTS).stat().st_size * 7 // 4
    with serve("--model-id", toy, "--adapter-root", toy_adapters, "--adapter-memory", pool) as small:
        assert [small.complete(body) for body in bodies * 2] == expected * 2
        assert at_once(small.complete, bodies * 5) == expected * 5


def test_a_replaced_adapter_serves_new_requests_while_old_ones_finish(server, toy_adapters):
    old, new = server.complete(completion(STORY, "a", max_tokens=1000)), toy_adapters / "new"
    write_toy_adapter(new, seed=10)
    shutil.copytree(toy_adapters / "a", toy_adapters / "live")
    assert server.complete(completion(STORY, "live")).cached_tokens > 0  # the content counts, not the name
    version = version_of(server, "live")

    with server.stream(completion(STORY, "live", max_tokens=None)) as running:
        shutil.copyfile(new / WEIGHTS, toy_adapters / "live" / WEIGHTS)
        wait_until(lambda: version_of(server, "live") != version)
        replaced = server.complete(completion(STORY, "live"))
        assert take(running, 1000).logprobs == old.logprobs
    assert replaced.cached_tokens == 0
    assert replaced.logprobs != old.logprobs[:16]
    assert replaced == server.complete(completion(STORY, "new"))


def test_a_slow_download_holds_up_nobody_and_happens_once(server, hub, toy_adapters):
    hub.publish("org/slow", {path.name: path.read_bytes() for path in (toy_adapters / "b").iterdir()})
    hub.flowing.clear()

    def ask(adapter):
        if adapter == "org/slow":
            return server.complete(completion(STORY, adapter))
        wait_until(lambda: hub.downloads)
        answer = server.complete(completion(STORY, adapter))
        hub.flowing.set()
        return answer

    local, *fetched = at_once(ask, ["b", *["org/slow"] * 4])
    assert fetched == [local] * 4
    assert sorted(hub.downloads) == [CONFIG, WEIGHTS]


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def edit_tensors(folder, edit):
    save_file({name: edit(t) for name, t in load_file(folder / WEIGHTS).items()}, folder / "edited")
    (folder / "edited").replace(folder / WEIGHTS)


# They fail at different stages: the look-up, the check, the load and the step.
FAULTS = {
    "missing": (shutil.rmtree, 404, "no adapter root"),
    "org/missing": (shutil.rmtree, 404, "no public repository"),
    "cut-short": (lambda folder: (folder / WEIGHTS).write_bytes(b"\x10"), 424, WEIGHTS),
    "other-base": (lambda folder: edit_tensors(folder, lambda t: t.repeat(2, 2)), 424, "shape"),
    "dora": (lambda folder: edit_config(folder, use_dora=True), 424, "use_dora"),
    "nan": (lambda folder: edit_tensors(folder, lambda t: t * float("nan")), 424, "holds NaN"),
    "overflow": (lambda folder: edit_tensors(folder, lambda t: t * 1e30), 424, "output is NaN"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_adapter_fails_alone_until_it_is_repaired(server, toy_adapters, name):
    damage, status, reason = FAULTS[name]
    damage(shutil.copytree(toy_adapters / "a", toy_adapters / name))
    expected = server.complete(completion(STORY, "a", max_tokens=300))

    with server.stream(completion(STORY, "a", max_tokens=None)) as neighbour:
        response = server.post("/v1/completions", completion(STORY, name))
        assert take(neighbour, 300).logprobs == expected.logprobs
    assert response.status_code == status
    assert reason in response.json()["error"]["message"]
    assert str(toy_adapters) not in response.text

    shutil.copytree(toy_adapters / "a", toy_adapters / name, dirs_exist_ok=True)
    assert server.complete(completion(STORY, name)).logprobs == expected.logprobs[:16]
    assert "Traceback" not in server.log
