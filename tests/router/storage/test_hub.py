import asyncio
import logging
from contextvars import copy_context

import pytest
from huggingface_hub import constants

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage.files import ADAPTER_FILES
from lorikeet_router.storage.transfer import waiting_out_rate_limits
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.fake_engine import write_adapter
from tests.support.mock_hub import ADAPTER
from tests.support.mock_socks import serve_mock_socks

CONFIG_ONLY = {"adapter_config.json": b"{}"}
RETRAINED = ADAPTER | {"adapter_model.safetensors": b"newer"}
DOWN = (503, "Unavailable")


def test_fifty_requests_download_once_and_without_the_servers_token(server, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-operators-own")
    commit = hub.publish("org/a", ADAPTER | {"optimizer.pt": b"large", "README.md": b"words"})
    (files,) = server.find_at_once("org/a", 50)
    assert (files.source, files.version, files.private) == ("hub", commit, False)
    assert {path.name: path.read_bytes() for path in files.folder.iterdir()} == ADAPTER
    assert sorted(hub.downloads) == sorted(ADAPTER)
    assert {authorization for *_, authorization in hub.requests} == {None}

    hub.requests.clear()
    assert server.find("org/a") == files
    assert hub.requests == []


def test_only_the_first_weights_come_with_the_text_files(server, hub):
    names = set(ADAPTER_FILES)
    for weights in ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"):
        commit = hub.publish("org/a", dict.fromkeys(names, b"x"))
        found = {path.name for path in server.find(f"org/a@{commit}").folder.iterdir()}
        assert {name for name in found if name.startswith("adapter")} == {"adapter_config.json", weights}
        assert (
            len(found) == len(ADAPTER_FILES) - 2 and "config.json" in found
        )  # which has a classifier's labels
        names.remove(weights)


def test_revisions_and_subfolders(server, hub):
    hub.publish("org/a")
    nested = {f"runs/step-9/{name}": content + b" inside" for name, content in ADAPTER.items()}
    other = hub.publish("org/a", RETRAINED | nested, "refs/pr/1")
    names = ["org/a", "org/a@refs/pr/1", f"org/a@{other}", "org/a/runs/step-9@refs/pr/1"]
    assert list(map(server.weights, names)) == [b"weights", b"newer", b"newer", b"weights inside"]


def test_the_request_and_the_operator_restrict_the_search(start, hub, roots):
    hub.publish("org/a")
    with pytest.raises(AdapterNotFoundError, match="no adapter root"):
        start().find("org/a", "local")
    with pytest.raises(AdapterNotFoundError, match="no adapter root"):
        start(allowed_adapter_sources=("local",)).find("org/a")
    with pytest.raises(AdapterNotFoundError, match="'hub' is turned off"):
        start(allowed_adapter_sources=("local",)).find("org/a", "hub")
    assert hub.requests == []
    write_adapter(roots[0] / "org/a")
    assert (
        start().find("org/a", "hub").source
        == start(allowed_adapter_sources=("hub",)).find("org/a").source
        == "hub"
    )


def test_a_malformed_id_never_reaches_the_hub(server, hub):
    for name in ["bare", "org/a/../b", "org/a//b", "org/a@", "org/a@../x", "org/a?x=1", "org/..", "org/a--b"]:
        with pytest.raises(AdapterNotFoundError):
            server.find(name)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "files", "is_missing", "message"),
    [
        ("org/other", ADAPTER, True, "no public repository"),
        ("org/a@v9", ADAPTER, True, "no such branch"),
        ("org/a", {"config.json": b"{}"}, True, "not a PEFT adapter"),
        ("org/a", CONFIG_ONLY, False, "has no adapter_model.safetensors"),
    ],
)
def test_refusals_are_explained_and_a_repair_takes_effect(server, hub, name, files, is_missing, message):
    hub.publish("org/a", files)
    with pytest.raises(AdapterError, match=message) as raised:
        server.find(name)
    assert isinstance(raised.value, AdapterNotFoundError) == is_missing
    repo, _, revision = name.partition("@")
    commit = hub.publish(repo, ADAPTER, revision or "main")
    assert server.find(name).version == commit


def test_a_moved_branch_takes_effect_after_the_interval_or_a_doubt(server, hub, clock):
    hub.publish("org/a")
    server.find("org/a")
    hub.publish("org/a", RETRAINED)
    assert server.weights("org/a") == b"weights"
    clock.ahead = 600
    assert server.weights("org/a") == b"newer"
    hub.publish("org/a")
    server.sources.invalidate("org/a")
    assert server.weights("org/a") == b"weights"


@pytest.mark.parametrize("is_gated", [False, True])
def test_every_caller_of_a_private_adapter_is_authorised(start, hub, clock, caplog, is_gated):
    caplog.set_level(logging.DEBUG)
    name = f"org/a@{hub.publish('org/a')}"
    hub.tokens["org/a"], hub.gated = ["secret-1", "secret-2"], {"org/a"} if is_gated else set()
    server = start()
    assert server.find(name, token="secret-1").private
    assert server.find(name, token="secret-2").private
    assert sorted(hub.downloads) == sorted(ADAPTER)

    for token in (None, "secret-3", "secret\n4", "secret-é"):
        for asked in (server, start()):
            with pytest.raises(AdapterNotFoundError, match="token") as raised:
                asked.find(name, token=token)
            assert "secret" not in repr(raised.value)

    server.find(name, token="secret-1")
    hub.tokens["org/a"].remove("secret-1")
    hub.requests.clear()
    server.find(name, token="secret-1")
    assert hub.requests == []
    clock.ahead = 30
    with pytest.raises(AdapterNotFoundError):
        server.find(name, token="secret-1")
    assert "secret" not in caplog.text


def test_a_public_adapter_ignores_the_token(server, hub):
    hub.publish("org/a")
    assert not server.find("org/a", token="junk").private
    assert {authorization for *_, authorization in hub.requests} == {None}


def test_the_operator_can_lend_the_servers_token(start, hub):
    hub.publish("org/a")
    hub.tokens["org/a"] = ["ours"]
    assert start(hub_token="ours").weights("org/a", token="junk") == b"weights"


def test_in_an_outage_only_cached_public_adapters_are_served(start, hub, clock, monkeypatch, caplog):
    for repo in ("org/public", "org/private", "org/closed", "org/unseen"):
        hub.publish(repo)
    hub.tokens["org/private"] = ["key"]
    server = start()
    files, *_ = (server.find(repo, token="key") for repo in ("org/public", "org/private", "org/closed"))
    hub.tokens["org/closed"], clock.ahead = [], 600
    with pytest.raises(AdapterNotFoundError):
        server.find("org/closed")

    hub.refusals = dict.fromkeys(hub.repos, DOWN)
    for offline, reason in ((False, "the hub answered 503"), (True, "HF_HUB_OFFLINE")):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.requests.clear()
        assert server.find("org/public") == start().find("org/public") == files
        assert reason in caplog.text
        for repo in ("org/private", "org/closed", "org/unseen"):
            with pytest.raises(AdapterError, match=reason):
                server.find(repo, token="key")
    assert hub.requests == []


def test_the_cached_version_goes_on_if_the_next_cannot_be_downloaded(server, hub, clock):
    hub.publish("org/a")
    server.find("org/a")
    hub.publish("org/a", RETRAINED)
    hub.file_refusals["adapter_model.safetensors"], clock.ahead = DOWN, 600
    assert server.weights("org/a") == b"weights"
    hub.file_refusals, clock.ahead = {}, 1200
    assert server.weights("org/a") == b"newer"


@pytest.mark.parametrize("refusal", [None, (451, ""), (410, ""), (403, "RepoBlocked")])
def test_a_repository_that_the_hub_has_closed_is_not_served_from_the_cache(start, hub, clock, refusal):
    hub.publish("org/a")
    (server := start()).find("org/a")
    hub.disabled, hub.refusals, clock.ahead = set() if refusal else {"org/a"}, {"org/a": refusal}, 600
    with pytest.raises(AdapterNotFoundError, match=r"disabled|no public repository"):
        server.find("org/a")
    hub.disabled, hub.refusals = set(), {"org/a": DOWN}
    for asked in (server, start()):
        with pytest.raises(AdapterError, match="answered 503") as raised:
            asked.find("org/a")
        assert raised.value.retry_after


def test_the_token_is_tried_after_an_anonymous_429(server, hub):
    for repo in ("org/private", "org/public"):
        hub.publish(repo)
    hub.tokens["org/private"], hub.limits[""] = ["key"], [200] * 9
    assert server.find("org/private", token="key").private
    assert not server.find("org/public", token="key").private
    for token in (None, "junk"):
        with pytest.raises(AdapterError, match="429; try again in 200 seconds") as raised:
            server.find("org/private", token=token)
        assert raised.value.retry_after == 200


def test_a_longer_429_is_waited_out_at_the_start(server, hub, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    hub.publish("org/a")
    hub.limits[""] = [200]
    with waiting_out_rate_limits():
        assert server.weights("org/a") == b"weights"
    assert [pause for pause in pauses if pause] == [200]


def test_a_private_adapter_takes_one_anonymous_call(server, hub, clock):
    hub.publish("org/a")
    hub.tokens["org/a"] = ["key"]
    for clock.ahead in range(0, 300, 31):
        server.find("org/a", token="key")
    listings = [authorization for _, name, authorization in hub.requests if not name]
    assert listings == [None] + ["Bearer key"] * 10


@pytest.mark.parametrize("by_a_load", [False, True])
def test_a_missing_adapter_is_remembered_briefly_but_not_by_a_load(server, hub, clock, by_a_load):
    for _ in range(10):
        with pytest.raises(AdapterNotFoundError, match="no public repository"):
            server.find("org/a")
    assert len(hub.requests) == 2
    hub.publish("org/a")
    clock.ahead = 0 if by_a_load else 31
    assert server.weights("org/a", fresh=by_a_load) == server.weights("org/a") == b"weights"


def test_a_load_sees_a_new_commit_for_every_spelling(server, hub):
    hub.publish("org/a")
    server.find("org/a")
    hub.publish("org/a", RETRAINED)
    assert server.weights("org/a@main", fresh=True) == server.weights("org/a") == b"newer"


def test_a_runs_checkpoints(server, hub):
    steps = {9: ADAPTER, 10: RETRAINED, 11: CONFIG_ONLY}
    hub.publish("org/a", {f"checkpoint-{n}/{name}": data for n in steps for name, data in steps[n].items()})
    with pytest.raises(AdapterNotFoundError, match="checkpoint-11, checkpoint-10, checkpoint-9"):
        server.find("org/a")
    assert server.weights("org/a/latest") == b"newer"
    hub.publish("org/b", {"lora-f16.gguf": b"GGUF"})
    for name in ("org/b", "org/b/lora-f16.gguf"):
        with pytest.raises(AdapterNotFoundError, match="GGUF format"):
            server.find(name)


def test_a_socks_proxy(server, hub, monkeypatch):
    hub.publish("org/a")
    with serve_mock_socks(monkeypatch, hub.server_port) as proxy:
        assert server.weights("org/a") == b"weights"
        assert proxy.connections == len(hub.requests)
        proxy.broken = True
        with pytest.raises(AdapterError, match="check the proxy"):
            server.find("org/b")
        monkeypatch.setenv("ALL_PROXY", "socks4://user:secret@127.0.0.1:1")
        with pytest.raises(AdapterError, match="ALL_PROXY") as raised:
            server.find("org/b")
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize("spelling", ["org/typo-{}", "org/cached/typo-{}"])
def test_one_tenants_lookups_leave_the_rate_limit_to_others(server, hub, clock, monkeypatch, spelling):
    def find(tenant, *name, **options):
        (context := copy_context()).run(current_tenant.set, tenant)
        return context.run(server.find, *name, **options)

    monkeypatch.setattr("lorikeet_router.storage.hub.MAX_POINTS", 16)
    for repo in ("org/cached", "org/private", "org/new", "org/later"):
        hub.publish(repo)
    hub.tokens["org/private"] = ["key"]
    find("careless", "org/cached")
    hub.requests.clear()
    for number in range(20):
        with pytest.raises(AdapterError, match="kept for other tenants" if number >= 4 else "has no"):
            find("careless", spelling.format(number))
    assert len(hub.requests) == 4
    assert find("other", "org/new").source == "hub"
    assert find("careless", "org/private", token="key").private
    commit = hub.publish("org/cached", RETRAINED)
    assert find("careless", "org/cached", fresh=True).version == commit
    clock.ahead = 301
    assert find("careless", "org/later").source == "hub"
    for number in range(7):  # adapters that exist count half as much
        hub.publish(f"org/real-{number}")
        find("careless", f"org/real-{number}")
    with pytest.raises(AdapterError, match="kept for other tenants"):
        find("careless", "org/new/latest")
