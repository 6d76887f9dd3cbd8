import asyncio
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

from lorikeet_router.adapters.hub import Hub
from lorikeet_router.adapters.store import AdapterStore
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.request import AdapterName
from tests.router.fake_engine import write_adapter
from tests.router.mock_hub import ADAPTER

CONFIG_ONLY = {"adapter_config.json": b"{}"}


def fetch(store, adapter_id, source=None):
    return asyncio.run(store.fetch(AdapterName(adapter_id, source)))


def test_fifty_requests_download_and_check_once(store, hub, engine, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-operators-own")
    commit = hub.publish("org/a", ADAPTER | {"optimizer.pt": b"large", "README.md": b"words"})

    async def scenario():
        return await asyncio.gather(*(store.fetch(AdapterName("org/a")) for _ in range(50)))

    (adapter,) = set(asyncio.run(scenario()))
    assert (adapter.source, adapter.ref.version) == ("hub", commit)
    assert {path.name: path.read_bytes() for path in adapter.ref.folder.iterdir()} == ADAPTER
    assert sorted(hub.downloads) == sorted(ADAPTER)
    assert len(engine.checked) == 1
    assert {authorization for *_, authorization in hub.requests} == {None}

    hub.requests.clear()
    assert fetch(store, "org/a") == adapter
    assert hub.requests == []


def test_revisions(store, hub):
    main = hub.publish("org/a")
    other = hub.publish("org/a", ADAPTER | {"adapter_model.safetensors": b"newer"}, "refs/pr/1")
    names = ["org/a", "org/a@refs/pr/1", f"org/a@{other}"]
    assert [fetch(store, name).ref.version for name in names] == [main, other, other]


def test_the_source_restricts_the_search(store, hub, roots):
    hub.publish("org/a")
    with pytest.raises(AdapterNotFoundError):
        fetch(store, "org/a", "local")
    write_adapter(roots[0] / "org/a")
    assert fetch(store, "org/a", "hub").source == "hub"


@pytest.mark.parametrize("name", ["bare", "a/b/c", "org/a@", "org/a@../x", "org/a?x=1", "org/..", "org/a--b"])
def test_a_malformed_id_never_reaches_the_hub(store, hub, name):
    with pytest.raises(AdapterNotFoundError):
        fetch(store, name)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "files", "kind", "message"),
    [
        ("org/other", ADAPTER, AdapterNotFoundError, "no public repository"),
        ("org/a@v9", ADAPTER, AdapterNotFoundError, "no such branch"),
        ("org/a", {"config.json": b"{}"}, AdapterNotFoundError, "not a PEFT adapter"),
        ("org/a", CONFIG_ONLY, AdapterError, "has no adapter_model.safetensors"),
        ("org/a", CONFIG_ONLY | {"adapter_model.bin": b"x"}, AdapterError, "only adapter_model.bin"),
        ("org/a", ADAPTER | {"added_tokens.json": b'{"<a>": 500}'}, AdapterError, "its own added tokens"),
    ],
)
def test_refusals_are_explained_and_a_repair_takes_effect(store, hub, name, files, kind, message):
    hub.publish("org/a", files)
    with pytest.raises(AdapterError, match=f"^adapter '{name}': .*{message}") as raised:
        fetch(store, name)
    assert raised.type is kind
    repo, _, revision = name.partition("@")
    commit = hub.publish(repo, ADAPTER, revision or "main")
    assert fetch(store, name).ref.version == commit


def test_a_cached_copy_does_not_open_a_gated_repository(store, hub, engine, tokenizer):
    name = f"org/a@{hub.publish('org/a')}"
    fetch(store, name)
    hub.refusals["org/a"] = (403, "GatedRepo")
    with pytest.raises(AdapterError, match="gated"):
        fetch(AdapterStore((), Hub(engine.info.adapter_memory), engine, tokenizer), name)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("adapter_model.safetensors", (256 << 20) + 1, "256.0 MiB, and the pool .* 1.0 MiB; .*-memory"),
        ("adapter_config.json", 1 << 30, "1.0 GiB, and may have at most 32.0 MiB"),
        ("added_tokens.json", 1 << 30, "1.0 GiB, and may have at most 32.0 MiB"),
    ],
)
def test_a_file_too_large_to_use_is_refused_before_any_download(store, hub, name, size, message):
    hub.publish("org/a", ADAPTER | {"added_tokens.json": b"{}"})
    hub.sizes[name] = size
    with pytest.raises(AdapterError, match=f"its {name} has {message}"):
        fetch(store, "org/a")
    assert hub.downloads == []


def test_weights_that_could_fit_as_16_bits_on_64_shards_are_downloaded(hub):
    hub.publish("org/a", ADAPTER | {"adapter_model.safetensors": bytes(2560)})
    assert asyncio.run(Hub(adapter_memory=10).download("org/a")).source == "hub"


def test_a_failure_shows_neither_the_servers_paths_nor_the_hubs_address(store, hub, tmp_path):
    hub.publish("org/a")
    hub.refusals["org/b"] = (503, "Unavailable")
    (tmp_path / "cache").write_text("a file where the cache should be")
    for name in ("org/a", "org/b"):
        with pytest.raises(AdapterError, match="downloading it from the hub failed") as raised:
            fetch(store, name)
        assert str(tmp_path) not in str(raised.value)
        assert hub.url not in str(raised.value)


def test_an_offline_server_says_so(store, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AdapterNotFoundError, match="offline"):
        fetch(store, "org/a")


def test_a_cleaned_cache_is_filled_again(store, hub, tmp_path):
    hub.publish("org/a")
    fetch(store, "org/a")
    shutil.rmtree(tmp_path / "cache")
    assert (fetch(store, "org/a").ref.folder / "adapter_model.safetensors").read_bytes() == b"weights"


def test_stalled_downloads_do_not_delay_local_adapters(store, hub, roots):
    write_adapter(roots[0] / "near")
    names = [f"org/a{number}" for number in range(20)]
    for name in names:
        hub.publish(name)
    hub.flowing.clear()

    async def scenario():
        stalled = [asyncio.create_task(store.fetch(AdapterName(name))) for name in names]
        while len(hub.downloads) < 16:
            await asyncio.sleep(0.005)
        await store.fetch(AdapterName("near"))
        assert not any(task.done() for task in stalled)
        hub.flowing.set()
        return [adapter.id for adapter in await asyncio.gather(*stalled)]

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == names


STALLED_PROCESS = """
import asyncio
from lorikeet_router.adapters.hub import Hub
asyncio.run(Hub(1 << 20, timeout_seconds=0.2).download("org/a"))
"""


def test_a_stalled_download_times_out_and_lets_the_process_exit(hub, tmp_path):
    hub.publish("org/a")
    hub.flowing.clear()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DOWNLOAD_TIMEOUT": "600",
    }
    command = [sys.executable, "-c", STALLED_PROCESS]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert "AdapterError: the hub didn't deliver it within 0.2 seconds" in ended.stderr
