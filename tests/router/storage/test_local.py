import asyncio
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import constants

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage.disk_cache import DiskCache
from tests.support.fake_engine import write_adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def test_the_first_root_that_has_it_wins_over_later_ones_and_the_hub(server, roots, hub):
    hub.publish("org/both")
    for root in roots:
        write_adapter(root / "org/both", root.name.encode())
    write_adapter(roots[1] / "only")
    assert server.weights("org/both") == b"first"
    assert server.find("only").source == "local"
    assert hub.requests == []


def test_spellings_of_one_folder_share_one_copy(server, roots):
    folder = write_adapter(roots[1] / "v2")
    (roots[1] / "latest").symlink_to("v2")
    assert len({server.find(name) for name in ["v2", "./v2/", "latest", str(folder)]}) == 1


def test_nothing_outside_the_roots_is_reachable(server, roots, tmp_path):
    for folder in (roots[0] / "a", tmp_path / "outside", tmp_path / "first-too"):
        write_adapter(folder)
    for name in ["../outside", "a/../../outside", "{}/outside", "{}/first/../outside", "{}/first-too"]:
        with pytest.raises(AdapterNotFoundError):
            server.find(name.format(tmp_path))


def test_what_is_no_folder_is_not_found(server, roots):
    write_adapter(roots[0] / "a")
    for name in ["missing", "x" * 500, f"a/{CONFIG}"]:
        with pytest.raises(AdapterNotFoundError, match="no adapter root"):
            server.find(name, "local")


def test_a_folder_without_a_config_does_not_fall_through_to_the_hub(server, roots, hub):
    hub.publish("org/a")
    (roots[0] / "org/a").mkdir(parents=True)
    with pytest.raises(AdapterNotFoundError, match=r"has no adapter_config\.json"):
        server.find("org/a")


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, "chat_template.jinja"])
def test_a_replaced_file_is_a_new_version_even_with_the_old_size_and_time(server, roots, name):
    path = write_adapter(roots[0] / "a") / name
    path.write_bytes(b"old")
    with ExitStack() as leases:
        before, stat = server.find("a", leases=leases), path.stat()
        draft = path.with_suffix(".new")
        draft.write_bytes(b"new")
        os.utime(draft, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        draft.replace(path)
        after = server.find("a")
        assert after.version != before.version
        assert [(files.folder / name).read_bytes() for files in (before, after)] == [b"old", b"new"]


def test_the_old_version_answers_until_the_files_are_at_rest(start, roots, clock):
    folder, server = write_adapter(roots[0] / "a"), start(quiet_seconds=600)
    clock.ahead = 600
    old = server.find("a")
    clock.ahead = 0
    for step in (
        lambda: (folder / WEIGHTS).write_bytes(b"new, beside the old config"),
        lambda: (folder / CONFIG).unlink(),
        lambda: write_adapter(folder, b"new"),
    ):
        step()
        assert server.find("a") == old
    assert (old.folder / WEIGHTS).read_bytes() == b"weights"
    clock.ahead = 600
    assert server.weights("a") == b"new"
    shutil.rmtree(folder)
    with pytest.raises(AdapterNotFoundError):
        server.find("a")


def test_without_an_old_version_a_request_waits_for_the_rest(start, roots, monkeypatch):
    folder, sleep, writes = write_adapter(roots[0] / "a"), asyncio.sleep, [b"1", b"22"]

    def write_meanwhile(seconds):
        if writes:
            (folder / CONFIG).write_bytes(writes.pop(0))
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", write_meanwhile)
    assert (start(quiet_seconds=600).find("a").folder / CONFIG).read_bytes() == b"22"
    writes += [bytes(size) for size in range(20)]
    with pytest.raises(AdapterError, match="being rewritten"):
        start(quiet_seconds=600).find("a")


def test_files_rewritten_during_the_copy_never_get_the_old_version(server, start, roots, monkeypatch):
    folder, begin, writes = write_adapter(roots[0] / "a"), DiskCache.begin, [b"WEIGHTS"]

    def write_meanwhile(cache, listing):
        if writes:
            (folder / "draft").write_bytes(writes.pop())
            (folder / "draft").replace(folder / WEIGHTS)
        return begin(cache, listing)

    monkeypatch.setattr(DiskCache, "begin", write_meanwhile)
    assert server.find("a") == start().find("a")
    assert server.weights("a") == b"WEIGHTS"


def safetensors(data):
    header = json.dumps({"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


def test_a_load_takes_no_wait_and_no_id_goes_back_to_the_older_version(start, roots, clock):
    folder, server, names = write_adapter(roots[0] / "p"), start(quiet_seconds=600), ("p", "./p/", "link")
    (roots[0] / "link").symlink_to("p")
    clock.ahead = 600
    assert {server.weights(name) for name in names} == {b"weights"}
    clock.ahead = 0
    write_adapter(folder, b"second")
    assert server.weights("p", fresh=True) == server.weights(str(folder)) == b"second"
    (folder / WEIGHTS).write_bytes(safetensors(b"third")[:-1])
    with pytest.raises(AdapterError, match="partly written"):
        server.find("p", fresh=True)
    assert {server.weights(name) for name in names} == {b"second"}


def test_a_load_fails_if_the_folder_changes_meanwhile(server, roots, monkeypatch):
    folder, finish = write_adapter(roots[0] / "p"), DiskCache.finish
    monkeypatch.setattr(
        DiskCache, "finish", lambda *args: (finish(*args), (folder / CONFIG).write_text("{ }"))
    )
    with pytest.raises(AdapterError, match="being rewritten"):
        server.find("p", fresh=True)


@pytest.mark.parametrize("link", ["first/team/a", "first/team", "first"])
def test_a_moved_link_takes_effect_at_once(start, tmp_path, link):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    server, below = start(quiet_seconds=600), Path("first/team/a").relative_to(link)
    for folder, weights in (("blue", b"1"), ("green", b"2"), ("blue", b"3")):
        write_adapter(tmp_path / folder / below, weights)
        (tmp_path / "draft").symlink_to(tmp_path / folder)
        (tmp_path / "draft").replace(tmp_path / link)
        assert server.weights("team/a") == weights


def test_latest_follows_the_highest_complete_checkpoint(server, roots):
    run = roots[0] / "run"
    for step in (9, 10):
        write_adapter(run / f"checkpoint-{step}", b"%d" % step)
    with pytest.raises(AdapterNotFoundError, match="checkpoint-10, checkpoint-9; add /checkpoint-10"):
        server.find("run")
    (run / "checkpoint-12").mkdir()
    (run / "latest").write_text("global_step10")
    write_adapter(run / "checkpoint-11", safetensors(b"eleven")[:-1])
    assert server.weights("run/latest") == b"10"
    write_adapter(run / "checkpoint-11", safetensors(b"eleven"))
    assert server.weights("run/latest").endswith(b"eleven")
    (run / "latest").unlink()
    write_adapter(run / "latest", b"real")
    assert server.weights("run/latest") == b"real"


def test_a_pruned_checkpoint_is_not_blamed_on_the_network(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AdapterNotFoundError, match=r"^no adapter root .* pruned that checkpoint") as raised:
        server.find("run/checkpoint-2")
    assert "offline" not in str(raised.value)


def test_gguf_is_named(server, roots):
    (roots[0] / "a").mkdir(parents=True)
    (roots[0] / "a/lora.gguf").write_bytes(b"GGUF")
    for name in ("a", "a/lora.gguf"):
        with pytest.raises(AdapterNotFoundError, match="GGUF format"):
            server.find(name)
