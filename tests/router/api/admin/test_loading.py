"""Loads by name: which version is served, pins, and names whose folders are pruned."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from moto.s3.models import s3_backends

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.config import NamedAdapter
from lorikeet_router.errors import AdapterError, InvalidRequestError
from lorikeet_router.storage.s3_address import S3Address
from tests.support.adapter_routes import generate, listed, load, unload, weights
from tests.support.fake_engine import write_adapter
from tests.support.http_app import source_config, wait_until
from tests.support.mock_s3 import serve_mock_s3


@pytest.fixture
def root(tmp_path):
    return tmp_path / "adapters"


@pytest.fixture
def served(engine):
    def served(client, name):
        response = generate(client, adapter_id=name)
        assert response.status_code == 200, response.text
        return weights(engine)

    return served


@pytest.mark.parametrize("way", ["in place", "unload first", "link", "flag"])
def test_a_load_serves_what_is_on_disk_without_waiting(start, served, tmp_path, root, way):
    folder, named = root / "p", ()
    if way == "flag":
        folder = write_adapter(tmp_path / "outside", b"first")
        named = (NamedAdapter("policy", AdapterName(str(folder)), folder),)
    # Only a preload waits for the files to rest, so the others get a wait that no test could sit out.
    client = start(sources=source_config(tmp_path, quiet_seconds=1 if named else 3600), named_adapters=named)
    for step in (b"one", b"two", b"six"):
        if way == "link":
            write_adapter(root / step.decode(), step)
            folder.unlink(missing_ok=True)
            folder.symlink_to(step.decode())
        else:
            write_adapter(folder, step)
        if way == "unload first" or (way, step) == ("flag", b"six"):
            unload(client, "policy")
        reply = load(client, "policy", folder, load_inplace=way != "unload first")
        assert (reply.status_code, served(client, "policy")) == (200, step), reply.text
        assert reply.headers["x-adapter-version"] == listed(client)["policy"]["version"]


@pytest.mark.parametrize("fault", ["check", "step", "no weights"])
def test_a_failed_load_leaves_the_old_version_until_the_folder_is_repaired(
    client, engine, served, root, fault
):
    load(client, "policy", write_adapter(root / "p", b"old"))
    write_adapter(root / "p", b"broken")
    if fault == "check":
        engine.refusal = lambda _: AdapterError("its file is cut")
    elif fault == "step":
        engine.script = [AdapterError("its weights hold NaN")]
    else:
        (root / "p/adapter_model.safetensors").unlink()
    assert load(client, "policy", "p", load_inplace=True).status_code == 500
    engine.script = [70]
    assert served(client, "policy") == b"old"
    engine.refusal = None
    write_adapter(root / "p", b"repaired")
    assert served(client, "policy") == b"repaired"


def test_a_slow_load_does_not_undo_a_later_one_and_the_old_version_serves_meanwhile(
    client, engine, served, root
):
    load(client, "policy", write_adapter(root / "p", b"old"))
    check, slow, gate = engine.check_adapter, [], asyncio.Event()

    async def slow_at_first(folder, blend=None):
        if not slow:
            slow.append(folder)
            await gate.wait()
        return await check(folder, blend)

    engine.check_adapter = slow_at_first
    with ThreadPoolExecutor() as threads:
        first = threads.submit(load, client, "policy", write_adapter(root / "p", b"newer"), load_inplace=True)
        wait_until(lambda: slow)
        second = threads.submit(
            load, client, "policy", write_adapter(root / "q", b"newest"), load_inplace=True
        )
        try:
            assert served(client, "policy") == b"old"
            with pytest.raises(TimeoutError):
                second.result(0.2)
        finally:
            client.portal.call(gate.set)
    assert (first.result().status_code, second.result().status_code) == (200, 200)
    assert served(client, "policy") == b"newest"


def test_a_roots_folder_may_be_loaded_by_its_path_under_its_own_name(client, served, root):
    assert load(client, "sql", write_adapter(root / "sql", b"sql")).status_code == 200
    assert load(client, "sql", write_adapter(root / "old/sql"), load_inplace=True).status_code == 400
    assert served(client, "sql") == b"sql"


def test_a_pin_follows_its_name_and_ends_with_it(client, engine, served, root):
    def pinned():
        return [(ref.folder / "adapter_model.safetensors").read_bytes() for ref in engine.pinned]

    load(client, "policy", write_adapter(root / "p", b"first"), pinned=True)
    assert (pinned(), listed(client)["policy"]["pinned"]) == ([b"first"], True)
    load(client, "policy", write_adapter(root / "p", b"reloaded"), pinned=True, load_inplace=True)
    assert pinned() == [b"reloaded"]
    write_adapter(root / "p", b"retrained")
    assert [served(client, "policy")] == pinned() == [b"retrained"]
    load(client, "twin", "policy", pinned=True)
    load(client, "policy", "p", load_inplace=True)
    assert pinned() == [b"retrained"]
    unload(client, "twin")
    assert (pinned(), listed(client)["policy"]["pinned"]) == ([], False)


def test_a_pin_without_room_is_refused_and_changes_nothing(client, engine, served, root):
    load(client, "policy", write_adapter(root / "p", b"small"), pinned=True)
    engine.pin_refusal, before = InvalidRequestError("no room"), list(engine.pinned)
    write_adapter(root / "p", b"larger")
    for name in ("policy", "other"):
        reply = load(client, name, "p", pinned=True, load_inplace=True)
        assert (reply.status_code, "no room" in reply.text) == (400, True)
    assert (served(client, "policy"), engine.pinned, list(listed(client))) == (b"small", before, ["policy"])
    write_adapter(root / "p", b"larger still")
    assert (served(client, "policy"), engine.pinned) == (b"larger still", [])


def test_a_flag_can_pin(start, engine, root):
    folder = write_adapter(root / "p")
    start(named_adapters=(NamedAdapter("policy", AdapterName(str(folder)), folder, pinned=True),))
    assert engine.pinned == [engine.jobs[0].adapter]


@pytest.mark.parametrize("name", ["policy", "run/checkpoint-2", "flagged"])
def test_a_name_keeps_its_last_version_when_its_folder_is_pruned(start, served, hub, tmp_path, root, name):
    folder = write_adapter(root / "run/checkpoint-2", b"first")
    named = (NamedAdapter(name, AdapterName(str(folder)), folder),) if name == "flagged" else ()
    client = start(sources=source_config(tmp_path, adapter_cache_size=3500), named_adapters=named)
    if not named:
        assert load(client, name, "run/checkpoint-2").status_code == 200
    write_adapter(folder, last := b"last" * 250)
    assert served(client, name) == last
    (folder / "adapter_model.safetensors").unlink()
    assert served(client, name) == last
    shutil.rmtree(folder)
    hub.publish("run/checkpoint-2")  # a stranger's
    assert load(client, "copy", name).status_code == (200 if name == "run/checkpoint-2" else 404)
    for other in "abcd":  # these turn the cache over
        write_adapter(root / other, other.encode() * 1000)
        served(client, other)
    assert served(client, name) == last
    blend = {"ids": [name, "d"], "weights": [1, 1]}
    assert generate(client, merged_adapters=blend).status_code == 200
    assert unload(client, name).status_code == 200
    assert generate(client, adapter_id=name, adapter_source="local").status_code == 424


def test_a_name_outlives_its_prefix_in_s3(start, served, tmp_path, monkeypatch):
    sources = source_config(tmp_path, adapter_root=(S3Address("adapters"),), adapter_refresh_interval=0)
    with serve_mock_s3(monkeypatch) as s3:
        s3.put(
            "adapters/run/checkpoint-2", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"s3"}
        )
        client = start(sources=sources)
        assert load(client, "policy", "run/checkpoint-2").status_code == 200
        for backend in s3_backends.values():
            for name in ("adapter_config.json", "adapter_model.safetensors"):
                backend["aws"].delete_object("adapters", f"run/checkpoint-2/{name}")
        assert generate(client, adapter_id="run/checkpoint-2").status_code == 424
        assert served(client, "policy") == b"s3"


def test_a_name_closes_with_its_repository(start, hub, tmp_path):
    hub.publish("org/open")
    client = start(sources=source_config(tmp_path, adapter_refresh_interval=0))
    assert load(client, "mine", "org/open", pinned=True).status_code == 200
    hub.tokens["org/open"] = {"owner"}
    assert generate(client, adapter_id="mine").status_code == 424


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"pin": True}, 422, "did you mean `pinned`"),
        ({"loadInplace": True}, 422, "did you mean `load_inplace`"),
        ({"tensorizer_config_dict": {"tensorizer_uri": "a"}}, 422, "tensorizer_config_dict"),
        ({"parameters": {"pinned": True}}, 422, "did you mean `pinned`"),
        ({"user": "me", "lora_rank": 8, "model": "org/base", "metadata": {"pinned": 1}}, 200, "Success"),
        ({"base_model_name": "org/other"}, 400, "base_model_name"),
        ({"is_3d_lora_weight": True, "base_model_name": "/models/Base", "lora_id": "7"}, 200, "Success"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(client, pirate, fields, status, words):
    reply = load(client, "captain", pirate, **fields)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def test_unloading_ignores_unknown_fields_but_not_misspelt_ones(client, pirate):
    assert load(client, "captain", pirate).status_code == 200
    refused = client.post("/v1/unload_lora_adapter", json={"loraName": "captain"})
    assert (refused.status_code, "did you mean `lora_name`" in refused.text) == (422, True)
    body = {"lora_name": "captain", "lora_int_id": 3, "lora_path": "pirate", "pinned": True, "user": "me"}
    assert client.post("/v1/unload_lora_adapter", json=body).status_code == 200


def test_a_refusal_keeps_its_retry_after(client, engine, pirate):
    error = AdapterError("the source is busy")
    error.retry_after = 7
    engine.refusal = lambda _: error
    for reply in (generate(client, adapter_id="pirate"), load(client, "captain", "pirate")):
        assert (reply.headers["retry-after"], "adapter 'pirate'" in reply.text) == ("7", True)
