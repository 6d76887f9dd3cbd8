import asyncio
import json
import os

import pytest

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.request import AdapterName
from tests.router.fake_engine import write_adapter
from tests.router.tiny_tokenizers import END


def fetch(store, adapter_id, source=None):
    return asyncio.run(store.fetch(AdapterName(adapter_id, source)))


def test_the_first_root_that_has_it_wins_over_later_ones_and_the_hub(store, roots, hub):
    hub.publish("org/both")
    first, _ = (write_adapter(root / "org/both") for root in roots)
    second = write_adapter(roots[1] / "only")
    assert fetch(store, "org/both").ref.folder == first
    found = fetch(store, "only")
    assert (found.source, found.ref.folder, found.ref.size_bytes) == ("local", second, 1234)
    assert hub.requests == []


def test_spellings_of_one_folder_share_one_check(store, roots, engine):
    folder = write_adapter(roots[1] / "v2")
    (roots[1] / "latest").symlink_to("v2")
    assert len({fetch(store, name).ref for name in ["v2", "./v2/", "latest", str(folder)]}) == 1
    assert engine.checked == [folder]


@pytest.mark.parametrize(
    "name", ["../outside", "a/../../outside", "{tmp}/outside", "{tmp}/first/../outside", "{tmp}/first-too"]
)
def test_nothing_outside_the_roots_is_reachable(store, roots, tmp_path, engine, name):
    for folder in (roots[0] / "a", tmp_path / "outside", tmp_path / "first-too"):
        write_adapter(folder)
    with pytest.raises(AdapterNotFoundError):
        fetch(store, name.format(tmp=tmp_path))
    assert engine.checked == []


@pytest.mark.parametrize("name", ["missing", "x" * 500, "a/adapter_config.json"])
def test_a_missing_adapter_is_named(store, roots, name):
    write_adapter(roots[0] / "a")
    with pytest.raises(AdapterNotFoundError, match=f"^adapter '{name}': no adapter root"):
        fetch(store, name, "local")


def test_a_folder_without_a_config_does_not_fall_through_to_the_hub(store, roots, hub):
    hub.publish("org/a")
    (roots[0] / "org/a").mkdir(parents=True)
    with pytest.raises(AdapterNotFoundError, match=r"has no adapter_config\.json"):
        fetch(store, "org/a")


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_replaced_file_is_a_new_version_even_with_the_old_size_and_time(store, roots, engine, name):
    path = write_adapter(roots[0] / "a") / name
    before, stat = fetch(store, "a").ref, path.stat()
    draft = path.with_suffix(".new")
    draft.write_bytes(b"x" * stat.st_size)
    os.utime(draft, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    draft.replace(path)
    assert fetch(store, "a").ref.version != before.version
    assert len(engine.checked) == 2


def test_added_tokens_that_arrive_after_the_first_use_are_checked(store, roots):
    folder = write_adapter(roots[0] / "a")
    fetch(store, "a")
    (folder / "added_tokens.json").write_text('{"<tool>": 500}')
    with pytest.raises(AdapterError, match="its own added tokens"):
        fetch(store, "a")


def test_a_refusal_names_the_id_hides_the_path_and_is_not_remembered(store, roots, engine):
    write_adapter(roots[0] / "a")
    engine.refusal = lambda folder: AdapterError(f"{folder}/adapter_config.json in {folder} sets use_dora")
    with pytest.raises(AdapterError) as raised:
        fetch(store, "a")
    assert str(raised.value) == "adapter 'a': adapter_config.json in its folder sets use_dora"
    engine.refusal = None
    assert fetch(store, "a").id == "a"


def test_added_tokens_are_refused_unless_they_are_the_bases_own(store, roots, tokenizer):
    for name, added in [("same", {END: tokenizer.id_of(END)}), ("new", {"<tool>": 500}), ("broken", [1])]:
        (write_adapter(roots[0] / name) / "added_tokens.json").write_text(json.dumps(added))
    assert fetch(store, "same").id == "same"
    with pytest.raises(AdapterError, match="its own added tokens, such as '<tool>'"):
        fetch(store, "new")
    with pytest.raises(AdapterError, match="can't be read"):
        fetch(store, "broken")
