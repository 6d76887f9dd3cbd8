import logging
import socket
import sys

import pytest
from huggingface_hub import constants, hf_hub_download

from lorikeet import download_log, model_source
from lorikeet.errors import LaunchError
from lorikeet.model_source import ModelSource, find_model
from lorikeet.settings import DEFAULT_MODEL
from tests.router.mock_hub import ADAPTER, serve_mock_hub

LAST_SHARD = "model-00002-of-00002.safetensors"
MODEL = {
    "config.json": b"config",
    "generation_config.json": b"end ids",
    "tokenizer.json": b"tokenizer",
    "model.safetensors.index.json": b"index",
    "model-00001-of-00002.safetensors": b"first half",
    LAST_SHARD: b"second half",
}
UPDATED = MODEL | {LAST_SHARD: b"a better second half"}
CLUTTER = dict.fromkeys(["modeling_phi3.py", "pytorch_model.bin", "onnx/model.safetensors"], b"unwanted")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as mock:
        yield mock


def content(source):
    return {path.name: path.read_bytes() for path in source.folder.iterdir()}


def refusal(model_id, revision=None):
    with pytest.raises(LaunchError) as caught:
        find_model(model_id, revision)
    assert ". " not in str(caught.value) and "\n" not in str(caught.value), "it is not one sentence"
    return str(caught.value)


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    commit = hub.publish(DEFAULT_MODEL, MODEL | CLUTTER)
    source = find_model(DEFAULT_MODEL, None)
    assert (source.commit, content(source)) == (commit, MODEL)
    assert find_model(DEFAULT_MODEL, None) == source
    assert sorted(hub.downloads) == sorted(MODEL)


def test_a_revision_is_a_branch_or_a_commit(hub):
    main, other = hub.publish("org/m", MODEL), hub.publish("org/m", UPDATED, "refs/pr/1")
    assert content(find_model("org/m", "refs/pr/1")) == content(find_model("org/m", other)) == UPDATED
    assert find_model("org/m", None).commit == main


def test_a_branch_that_moves_during_the_download_is_followed(hub, monkeypatch):
    def download_and_move(*args, **kwargs):
        hub.publish("org/m", UPDATED)
        return hf_hub_download(*args, **kwargs)

    hub.publish("org/m", MODEL)
    monkeypatch.setattr(model_source, "hf_hub_download", download_and_move)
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
        monkeypatch.setattr(model_source, "_LOOKUP_SECONDS", 1)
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
        (ADAPTER, "is an adapter; give its base model"),
        ({"model.gguf": b"weights"}, "has no config.json"),
        ({"config.json": b"config"} | CLUTTER, "has no model.safetensors"),
    ],
)
def test_a_repository_of_another_kind_is_refused_before_any_download(hub, files, reason):
    hub.publish("org/m", files)
    assert reason in refusal("org/m")
    assert hub.downloads == []


def test_a_folder_needs_no_hub(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "org" / "m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find_model("org/m", None) == ModelSource(folder, None)
    assert "leave out --revision" in refusal("org/m", "main")
    assert "is a file" in refusal(__file__)
    for name in ("", "./missing", "/no/such/folder", "~no-such-user/m", "m" * 5000):
        assert "neither a folder nor a hub id" in refusal(name)
    assert hub.requests == []


@pytest.mark.parametrize("terminal", [False, True])
def test_downloads_show_progress(hub, monkeypatch, caplog, capsys, terminal):
    hub.publish("org/m", MODEL | {LAST_SHARD: bytes(400)})
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    monkeypatch.setattr(download_log, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    caplog.set_level(logging.INFO, "lorikeet")
    find_model("org/m", None)
    assert f"Downloading {LAST_SHARD}" in caplog.messages
    assert (f"{LAST_SHARD}: 50%" in caplog.messages) != terminal
    assert (f"{LAST_SHARD}: 100%|" in capsys.readouterr().err) == terminal
