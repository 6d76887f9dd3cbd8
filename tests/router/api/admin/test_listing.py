"""What the listings show of the roots, to whom, and that the names they show work."""

import re
import shutil
import threading

import pytest

from lorikeet_router.adapters import listing, roots, usage
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import NamedAdapter
from lorikeet_router.monitoring import metrics
from lorikeet_router.storage.s3_address import S3Address
from tests.support.adapter_routes import OWNER, generate, listed, load, unload, weights
from tests.support.fake_engine import write_adapter
from tests.support.http_app import source_config, wait_until
from tests.support.mock_s3 import serve_mock_s3

TENANTS = (Tenant("acme", ("a",), ("acme",)), Tenant("zed", ("z",), ("zed", "zed/", "z-*")))
ACME, ZED, OWN = ({"authorization": f"Bearer {key}"} for key in ("a", "z", "own"))
KEYED = {"tenant_keys": TENANTS, "api_key": "own"}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not cut a listing short."""
    monkeypatch.setattr(listing, "_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(listing, "_SUGGESTION_TIMEOUT_SECONDS", 60)


@pytest.fixture
def save(tmp_path):
    return lambda *names: [write_adapter(tmp_path / "adapters" / name, name.encode()) for name in names]


def available(client, headers=None, **query):
    reply = client.get("/adapters", headers=headers, params=query).json()
    return [card["id"] for card in reply["available"]], reply["truncated"]


def model_ids(client, headers=None, **query):
    return [card["id"] for card in client.get("/v1/models", headers=headers, params=query).json()["data"]]


def test_the_roots_are_listed_nested_after_the_base_and_without_being_read(start, engine, save, tmp_path):
    root = tmp_path / "adapters"
    save("run", "run/checkpoint-2", "a b/é", ".hidden/x", "half", "tgi", "org/base", "line\nbreak")
    (root / "half/adapter_model.safetensors").unlink()
    for link, target in {
        "run/best": "checkpoint-2",
        "run/up": "..",
        "self": "self",
        "lost": "nowhere",
    }.items():
        (root / link).symlink_to(target)
    for name in ("run", "second"):
        write_adapter(tmp_path / "more" / name)
    client = start(sources=source_config(tmp_path, adapter_root=(root, tmp_path / "more", tmp_path / "none")))
    ids = ["a b/é", "run", "run/best", "run/checkpoint-2", "second"]
    assert (available(client), model_ids(client), listed(client)) == ((ids, False), ["org/base", *ids], {})
    assert engine.checked == []
    assert available(client, prefix="run/", limit=1) == (["run/best"], True)
    assert model_ids(client, limit=2) == ["org/base", "a b/é"]
    for query in ({"limit": "few"}, {"after": "run"}):
        assert client.get("/v1/models", params=query).status_code == 422


def test_the_list_follows_the_disk(client, save):
    (old,) = save("old")
    assert available(client)[0] == ["old"] and generate(client, adapter_id="old").status_code == 200
    shutil.rmtree(old)
    save("new")
    wait_until(lambda: available(client)[0] == ["new"])
    assert (generate(client, adapter_id="old").status_code, listed(client)) == (424, {})


def test_a_stalled_root_costs_one_thread_and_hides_no_other(start, save, tmp_path, monkeypatch):
    save("sql")
    read, stalls, release = roots._read_folder, [], threading.Event()

    def stalling(path):
        if path.endswith("stalled"):
            stalls.append(path)
            release.wait()
        return read(path)

    monkeypatch.setattr(roots, "_read_folder", stalling)
    monkeypatch.setattr(listing, "_TIMEOUT_SECONDS", 0)
    client = start(
        sources=source_config(tmp_path, adapter_root=(tmp_path / "stalled", tmp_path / "adapters"))
    )
    wait_until(lambda: stalls and available(client) == (["sql"], True))
    assert (model_ids(client), len(stalls)) == (["org/base", "sql"], 1)
    release.set()
    wait_until(lambda: available(client) == (["sql"], False))


def test_a_tenant_sees_its_own_however_many_the_others_have(start, save, monkeypatch):
    monkeypatch.setattr(roots, "MAX_FOLDERS", 20)
    save(*(f"acme/{number}" for number in range(40)), "acme-labs/x", "zed", "zed/sql", "z-1", "zed-2")
    client = start(**KEYED)
    assert available(client, ZED, limit=3) == (["z-1", "zed", "zed/sql"], True)
    assert model_ids(client, ZED, prefix="zed") == ["zed", "zed/sql"]
    assert {one.partition("/")[0] for one in available(client, ACME)[0]} == {"acme"}


def test_an_s3_root_is_listed_and_a_tenants_part_even_if_the_scan_is_cut(start, tmp_path, monkeypatch):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    sources = source_config(tmp_path, adapter_root=(S3Address("adapters", ("team",)),))
    with serve_mock_s3(monkeypatch) as s3:
        for name in ("team/acme/1", "team/acme/2", "team/acme/3", "team/z-1", "team/zed/run/sql", "teams/x"):
            s3.put(f"adapters/{name}", files)
        client = start(sources=sources)
        assert available(client) == (["acme/1", "acme/2", "acme/3", "z-1", "zed/run/sql"], False)
        assert generate(client, adapter_id="zed/run/sql").headers["x-adapter-source"] == "s3"
        monkeypatch.setattr(roots, "MAX_FOLDERS", 4)
        assert available(start(sources=sources, **KEYED), ZED) == (["z-1", "zed/run/sql"], True)


def test_not_found_suggests_only_names_that_the_caller_may_see(start, save, hub):
    save("json", "acme/summary", "zed/summary")
    hub.publish("org/secret")
    hub.tokens["org/secret"] = {"owner"}
    client = start()
    load(client, "jsonl", "org/secret", OWNER)
    for typo in ("jso", "JSON", "jsno"):
        assert generate(client, adapter_id=typo).json()["error"].endswith("; did you mean 'json'?")
    assert "did you mean 'json'?" in client.get("/v1/models/jso").text
    assert "'acme/summary'" in generate(client, merged_adapters={"ids": ["summary"], "weights": [1]}).text
    assert "did you mean" not in generate(client, adapter_id="unrelated").text
    refusal = generate(start(**KEYED), ZED, adapter_id="zed/sumary").text
    assert "'zed/summary'" in refusal and "acme" not in refusal


def test_every_listed_name_works_wherever_a_name_is_taken(start, engine, save, tmp_path):
    save("run/checkpoint-2", "a,b")
    folder = write_adapter(tmp_path / "outside", b"flagged")
    named = (NamedAdapter("flagged", AdapterName(str(folder)), folder),)
    client = start(served_model_name=("gpt",), named_adapters=named)
    base, *names = model_ids(client)
    assert (base, names) == ("gpt", ["flagged", "a,b", "run/checkpoint-2"])
    for name in ("gpt", "org/base"):
        assert (generate(client, adapter_id=name).status_code, weights(engine)) == (200, None)
        assert generate(client, merged_adapters={"ids": [name], "weights": [1]}).status_code == 422
    assert unload(client, "a,b").status_code == 200  # it has not been used
    for name in names:
        for model in (name, f"gpt:{name}"):
            assert client.get(f"/v1/models/{model}").status_code == 200
            client.post("/v1/completions", json={"model": model, "prompt": "hi", "max_tokens": 1})
            assert weights(engine) == name.encode()
        assert generate(client, merged_adapters={"ids": [name, name], "weights": [1, 1]}).status_code == 200
        assert load(client, "alias", name, load_inplace=True).status_code == 200
        assert (generate(client, adapter_id="alias").status_code, weights(engine)) == (200, name.encode())
        assert unload(client, name).status_code == 200


def test_a_served_name_means_the_default_adapter_unless_a_root_has_it(start, engine, save):
    save("sql", "default")
    named = (NamedAdapter("default", AdapterName("default")),)
    client = start(served_model_name=("gpt", "sql"), named_adapters=named, default_adapter="default")
    for name, expected in {"gpt": b"default", "org/base": None, "sql": b"sql"}.items():
        assert (generate(client, adapter_id=name).status_code, weights(engine)) == (200, expected)


@pytest.mark.parametrize("strategy", ["cat", "ties"])
def test_a_blends_card_says_how_to_ask_for_it(client, save, strategy):
    save("a", "b")
    blend = {"ids": ["a", "b"], "weights": [1, 0.5], "merge_strategy": strategy, "density": 0.5}
    generate(client, merged_adapters=blend)
    card = listed(client)["a,b"]
    again = generate(client, merged_adapters=card["merged_adapters"])
    assert again.headers["x-adapter-version"] == card["version"]
    assert generate(client, adapter_id="a,b").headers["x-adapter-version"] == card["version"]
    assert listed(client)["a,b"]["requests"] == 3
    generate(client, merged_adapters=blend | {"weights": [1, 1]})
    assert "send the `merged_adapters`" in generate(client, adapter_id="a,b").text


def test_a_blends_id_is_confined_by_tenant_and_hides_no_folder(start, engine, save):
    save("acme/a", "zed/b")
    client = start(**KEYED)
    for ids in (["acme/a", "zed/b"], ["acme/a", "acme/a"]):
        generate(client, OWN, merged_adapters={"ids": ids, "weights": [1, 1]})
    assert generate(client, ACME, adapter_id="acme/a,zed/b").status_code == 424
    assert generate(client, ZED, adapter_id="acme/a,zed/b").status_code == 403
    assert generate(client, ACME, adapter_id="acme/a,acme/a").status_code == 200
    assert engine.jobs[-1].adapter.blend
    save("acme/a,acme/a")
    assert generate(client, ACME, adapter_id="acme/a,acme/a").status_code == 200
    assert engine.jobs[-1].adapter.blend is None


def test_no_tenant_pushes_another_out_of_the_table_or_the_gateways_label(start, engine, save, monkeypatch):
    monkeypatch.setattr(usage, "MAX_ENTRIES", 8)
    monkeypatch.setattr(metrics, "_MOST_LISTED", 6)
    save("acme/sql", "zed/sql")
    client = start(**KEYED)
    for name in ("one", "two"):
        load(client, name, "zed/sql", OWN)
    generate(client, ZED, adapter_id="zed/sql")
    for count in range(12):
        generate(client, ACME, adapter_id=f"acme/{'./' * count}sql")
    assert {"one", "two", "zed/sql"} < set(cards := listed(client, OWN)) and len(cards) == 10
    engine.held = engine.held._replace(resident_adapters=frozenset(job.adapter for job in engine.jobs))
    (label,) = re.findall('running_lora_adapters="(.*?)"', client.get("/metrics", headers=OWN).text)
    assert {"one", "two", "zed/sql"} < set(label.split(",")) and label.count(",") == 5
