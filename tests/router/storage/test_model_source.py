import fcntl
import json
import logging
import socket
import sys
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, hf_hub_download

from lorikeet_router.config.model import DEFAULT_MODEL
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import model_download, model_source
from lorikeet_router.storage.model_name import parse_model_name
from lorikeet_router.storage.model_source import ModelSource
from tests.support.mock_hub import ADAPTER, serve_mock_hub
from tests.support.mock_socks import serve_mock_socks


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{n}": shard for n, shard in enumerate(shards * 2)}}).encode()


FIRST_SHARD, LAST_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
MODEL = {
    "config.json": b"config",
    "generation_config.json": b"end ids",
    "tokenizer.json": b"tokenizer",
    "model.safetensors.index.json": index(FIRST_SHARD, LAST_SHARD),
    "chat_template.jinja": b"template",
    FIRST_SHARD: b"first half",
    LAST_SHARD: b"second half",
}
UPDATED = MODEL | {LAST_SHARD: b"a better second half"}
CLUTTER = dict.fromkeys(
    ["modeling_phi3.py", "consolidated.safetensors", "onnx/model.safetensors"], b"unwanted"
)
SECOND_BEST = dict.fromkeys(
    ["pytorch_model.bin", "model-00001-of-00009.safetensors", "tokenizer.model", "vocab.json", "merges.txt"],
    b"spare",
)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as mock:
        yield mock


def find_model(model_id, revision, approve=lambda folder: None):
    return model_source.find_model(parse_model_name(model_id, revision), approve)


def content(source):
    return {path.name: path.read_bytes() for path in source.folder.iterdir()}


def refusal(model_id, revision=None):
    with pytest.raises(LaunchError) as caught:
        find_model(model_id, revision)
    assert ". " not in str(caught.value) and "\n" not in str(caught.value), "it is not one sentence"
    return str(caught.value)


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    commit = hub.publish(DEFAULT_MODEL, MODEL | CLUTTER | SECOND_BEST)
    source = find_model(DEFAULT_MODEL, None)
    assert (source.commit, content(source)) == (commit, MODEL)
    assert find_model(DEFAULT_MODEL, None) == source
    assert sorted(hub.downloads) == sorted(MODEL)


def test_a_download_does_not_wait_for_good_on_another_process(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(model_download, "LOCK_SECONDS", 0.05)
    hub.publish("org/base", MODEL)
    source = find_model("org/base", None)
    blob = (weights := source.folder / LAST_SHARD).readlink().name
    with (source.folder.parents[2] / ".locks/models--org--base" / f"{blob}.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert find_model("org/base", None) == source
        weights.resolve().unlink()
        weights.unlink()
        assert "another process has held" in refusal("org/base")
    assert content(find_model("org/base", None)) == MODEL


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": b"whole", "tokenizer.model": b"pieces", "added_tokens.json": b"added"},
        {"pytorch_model.bin": b"whole", "vocab.json": b"words", "merges.txt": b"merges"},
        {"pytorch_model.bin.index.json": index("a.bin", "b.bin"), "a.bin": b"first", "b.bin": b"second"},
    ],
)
def test_older_formats_are_downloaded_where_there_are_no_others(hub, files):
    files = files | {"config.json": b"config"}
    hub.publish("org/m", files | CLUTTER | {"training_args.bin": b"unwanted"})
    assert content(find_model("org/m", None)) == files


def test_weights_wait_for_approval_which_a_whole_copy_does_not_need(hub):
    def refuse(folder):
        assert (folder / "config.json").exists() and (folder / "tokenizer.json").exists()
        raise LaunchError("it is too large")

    hub.publish("org/m", MODEL)
    with pytest.raises(LaunchError, match="too large"):
        find_model("org/m", None, refuse)
    assert FIRST_SHARD not in hub.downloads
    assert find_model("org/m", None) == find_model("org/m", None, refuse)


def test_a_look_at_a_newer_commit_fetches_no_weights_and_keeps_the_old_copy(hub, monkeypatch):
    hub.publish("org/m", MODEL)
    old = find_model("org/m", None)
    newer = hub.publish("org/m", UPDATED)
    seen = find_model("org/m", None, None)
    assert (seen.commit, set(content(seen))) == (newer, set(MODEL) - {FIRST_SHARD, LAST_SHARD})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/m", None) == old
    assert find_model("org/m", newer, None) == seen
    assert "unset HF_HUB_OFFLINE" in refusal("org/m", newer)


def test_a_shard_that_the_hub_lacks_is_refused_before_the_others_are_downloaded(hub):
    hub.publish("org/m", {name: data for name, data in MODEL.items() if name != LAST_SHARD})
    assert f"lacks {LAST_SHARD}, which its index names" in refusal("org/m")
    assert FIRST_SHARD not in hub.downloads
    hub.publish("org/m", MODEL | {"model.safetensors.index.json": b"[]"})
    assert "has no `weight_map`" in refusal("org/m")


def test_a_revision_is_a_branch_or_a_commit(hub):
    main, other = hub.publish("org/m", MODEL), hub.publish("org/m", UPDATED, "refs/pr/1")
    assert content(find_model("org/m", "refs/pr/1")) == content(find_model("org/m", other)) == UPDATED
    assert find_model("org/m", None).commit == main


def test_a_branch_that_moves_during_the_download_is_followed(hub, monkeypatch):
    def download_and_move(*args, **kwargs):
        hub.publish("org/m", UPDATED)
        return hf_hub_download(*args, **kwargs)

    hub.publish("org/m", MODEL)
    monkeypatch.setattr(model_download, "hf_hub_download", download_and_move)
    assert content(find_model("org/m", None)) == UPDATED


def test_offline_the_cached_copy_is_used_without_a_word(hub, monkeypatch, caplog):
    commit = hub.publish("org/m", MODEL)
    source = find_model("org/m", None)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/m", None) == find_model("org/m", commit) == source
    assert hub.requests == []
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []
    assert "unset HF_HUB_OFFLINE" in refusal("org/other")


def test_when_the_hub_is_down_the_cached_copy_is_used_with_a_warning(hub, caplog):
    hub.publish("org/m", MODEL)
    source = find_model("org/m", None)
    hub.refusals["org/m"] = hub.refusals["org/other"] = (503, "")
    assert find_model("org/m", None) == source
    assert "(the hub answered 503), so the cached copy is used" in caplog.text
    assert "could not be downloaded (the hub answered 503)" in refusal("org/other")


def test_a_hub_that_cannot_be_reached(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        monkeypatch.setattr(model_download, "_LOOKUP_SECONDS", 1)
        assert "could not be downloaded" in refusal("org/m")


def test_an_interrupted_update_leaves_the_old_copy_for_offline_use(hub, monkeypatch):
    hub.publish("org/m", MODEL)
    old = find_model("org/m", None)
    hub.publish("org/m", UPDATED)
    hub.file_refusals[LAST_SHARD] = (400, "")
    assert "could not be downloaded" in refusal("org/m")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/m", None) == old


def test_a_config_alone_is_no_cached_copy(hub, monkeypatch):
    hub.publish("org/m", MODEL)
    hf_hub_download("org/m", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal("org/m")


def test_a_gated_model(hub):
    hub.publish("org/m", MODEL)
    hub.file_refusals = dict.fromkeys(MODEL, (403, "GatedRepo"))  # the hub lists its files to anyone
    assert "is gated; accept its terms on the hub and set HF_TOKEN" in refusal("org/m")


def test_a_missing_model_or_revision(hub):
    hub.publish("org/m", MODEL)
    assert "neither a folder nor a model on the hub" in refusal("org/missing")
    assert "no branch, tag or commit 'v9'; check --revision" in refusal("org/m", "v9")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"README.md": b"words"}, "has no config.json"),
        ({"model.Q4_K_M.gguf": b"weights"}, "holds GGUF weights"),
        ({"config.json": b"config", "Q8/model.gguf": b"weights"}, "holds GGUF weights"),
        (
            {"checkpoint-2/config.json": b"", "checkpoint-10/config.json": b""},
            "checkpoint-10, checkpoint-2; add",
        ),
        ({"config.json": b"config"} | CLUTTER, "has no model.safetensors"),
    ],
)
def test_a_repository_of_another_kind_is_refused_before_any_download(hub, files, reason):
    hub.publish("org/m", files)
    assert reason in refusal("org/m")
    assert hub.downloads == []


def test_of_an_adapter_only_the_config_is_fetched_which_also_serves_offline(hub, monkeypatch):
    hub.publish("org/a", ADAPTER | {"config.json": b"the base's"})
    source = find_model("org/a", None, pytest.fail)
    assert hub.downloads == ["adapter_config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/a", None, pytest.fail) == source


def test_a_folder_needs_no_hub(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "org" / "m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find_model("org/m", None) == ModelSource(folder, None)
    assert hub.requests == []


@pytest.mark.parametrize("terminal", [False, True])
def test_downloads_show_progress(hub, monkeypatch, caplog, capsys, terminal):
    hub.publish("org/m", MODEL | {LAST_SHARD: bytes(400)})
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    monkeypatch.setattr(model_download, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    caplog.set_level(logging.INFO, "lorikeet_router")
    find_model("org/m", None)
    assert f"Downloading {LAST_SHARD}" in caplog.messages
    assert (f"{LAST_SHARD}: 50%" in caplog.messages) != terminal
    assert (f"{LAST_SHARD}: 100%|" in capsys.readouterr().err) == terminal


def test_a_short_rate_limit_is_waited_out_unless_there_is_a_copy(hub, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        model_download, "time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append)
    )
    hub.publish("org/m", MODEL)
    hub.limits[""] = [301]
    assert "the hub answered 429" in refusal("org/m")
    hub.limits[""] = [200]
    assert content(find_model("org/m", None)) == MODEL
    hub.limits[""] = [100]
    assert content(find_model("org/m", None)) == MODEL
    assert pauses == [200]


def test_a_disabled_model_is_not_served_from_the_cache(hub):
    hub.publish("org/m", MODEL)
    find_model("org/m", None)
    hub.disabled.add("org/m")
    assert "the hub has disabled org/m" in refusal("org/m")


RUN = {
    f"checkpoint-{step}/{name}": data
    for step, files in {9: MODEL, 10: UPDATED, 11: {"config.json": b"config"}}.items()
    for name, data in files.items()
}


def test_a_runs_checkpoints_on_the_hub(hub, monkeypatch):
    commit = hub.publish("org/run", RUN)
    assert content(find_model("org/run/checkpoint-9", None)) == MODEL
    latest = find_model("org/run/latest", None)
    assert (latest.commit, content(latest)) == (commit, UPDATED)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/run/latest", None) == latest


def test_a_runs_checkpoints_in_a_folder(tmp_path):
    for name, data in (RUN | {"checkpoint-11/model.safetensors.index.json": index("absent")}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert "with checkpoint-11, checkpoint-10, checkpoint-9; add /checkpoint-11" in refusal(str(tmp_path))
    assert find_model(f"{tmp_path}/latest", None).folder == tmp_path / "checkpoint-10"
    (tmp_path / "m.gguf").touch()
    assert "holds GGUF weights" in refusal(f"{tmp_path}/m.gguf")


def test_a_socks_proxy(hub, monkeypatch, request):
    hub.publish("org/m", MODEL)
    request.addfinalizer(close_session)
    with serve_mock_socks(monkeypatch, hub.server_port) as proxy:
        close_session()  # the client reads the environment when it is made
        assert content(find_model("org/m", None)) == MODEL
        assert proxy.connections == len(hub.requests)
        close_session()
        monkeypatch.setenv("ALL_PROXY", "socks4://user:secret@127.0.0.1:1")
        assert "ALL_PROXY" in (message := refusal("org/other")) and "secret" not in message
