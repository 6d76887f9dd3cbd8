import os

import pytest

from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.shard_settings import shard_settings
from lorikeet_router.storage.model_name import HubModel, parse_model_name


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    "typed",
    ["org/phi-1.5", "org//phi-1.5/", "/org/phi-1.5", " org/phi-1.5\n", "https://huggingface.co/org/phi-1.5"],
)
def test_a_hub_id_as_people_type_it(typed):
    assert parse_model_name(typed, None) == HubModel("org/phi-1.5", "main")
    assert parse_model_name(typed, "v1") == HubModel("org/phi-1.5", "v1")
    assert parse_model_name(typed.rstrip() + "@refs/pr/1", None) == HubModel("org/phi-1.5", "refs/pr/1")


@pytest.mark.parametrize("name", ["phi-1.5", "my models/phi 1.5 ", "org/m@v1"])
def test_a_folder_as_people_type_it(tmp_path, name):
    (folder := tmp_path / name).mkdir(parents=True)
    for typed in (name, f"./{name}/", f"~/{name}", f"{tmp_path}//{name}//"):
        assert parse_model_name(typed, None) == folder


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "./missing",
        "../missing",
        "~/missing",
        "~no-such-user/m",
        "/missing",
        "/usr/missing",
        "/no/such/folder",
        "m" * 5000,
    ],
    ids=lambda typed: typed[:20],
)
def test_a_missing_path_is_not_taken_for_a_hub_id(typed):
    with pytest.raises(LaunchError, match="neither a folder nor a hub id"):
        parse_model_name(typed, None)


@pytest.mark.parametrize(
    ("typed", "revision", "reason"),
    [
        ("org/m@v1", "v2", "names a revision, and so does --revision v2"),
        (".", "v1", "leave out --revision"),
        ("~/@v1", None, "leave out @v1"),
        (__file__, None, "is a file"),
        ("org/m-GGUF/m.Q4_K_M.gguf", None, "holds GGUF weights"),
        ("s3://bucket/m.gguf", None, "holds GGUF weights"),
        ("gs://bucket/m", None, "copy it to a folder"),
        ("s3://bucket/m", "v1", "leave out --revision"),
        ("s3://", None, "not of the form s3://bucket/prefix"),
    ],
)
def test_other_mistakes(typed, revision, reason):
    with pytest.raises(LaunchError, match=reason):
        parse_model_name(typed, revision)


def test_a_folder_whose_parent_has_a_name_that_is_not_utf8(tmp_path):
    with pytest.raises(LaunchError, match="isn't valid UTF-8; rename it"):
        shard_settings(RuntimeConfig(), tmp_path / os.fsdecode(b"caf\xe9") / "model")
