"""The preloading flags, and an adapter as --model-id."""

import asyncio
import json

import pytest

from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.errors import LaunchError
from lorikeet_router.startup import named_adapters as module
from lorikeet_router.startup.adapter_base import on_its_base
from lorikeet_router.storage.model_name import HubModel
from tests.support.fake_engine import write_adapter
from tests.support.http_app import source_config


def named_adapters(settings):
    return module.with_adapters_resolved(settings.runtime).named_adapters


def test_each_servers_spelling(parse, tmp_path, monkeypatch):
    monkeypatch.setattr(module.huggingface_hub, "get_token", lambda: "operator")
    as_json = json.dumps({"name": "j", "path": "org/j", "base_model_name": "org/base"})
    flags = [
        "--adapter-id=org/d",
        "--preloaded-adapter-ids=org/d,org/p",
        f"--lora-adapters=org/t@v2,f={tmp_path}",
    ]
    found = named_adapters(parse(*flags, "--lora-modules", "m=org/m", as_json))
    assert [(one.name, one.folder or one.target.id, one.published) for one in found] == [
        ("org/d", "org/d", True),
        ("org/p", "org/p", False),
        ("org/t", "org/t@v2", False),
        ("f", tmp_path, False),
        ("m", "org/m", True),
        ("j", "org/j", True),
    ]
    assert found[0].target.token == "operator" and "operator" not in repr(found)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--lora-modules sql", "name=path"),
        ('--lora-modules {"name":"sql"}', "not JSON of the form"),
        ("--lora-adapters a=org/a,a=org/b", "given to both org/a and org/b"),
        ("--lora-adapters a=/no/such/folder", "no folder /no/such/folder"),
        ("--lora-adapters a=org/a --served-model-name a", "is the model's"),
    ],
)
def test_mistakes_are_refused(parse, flags, reason):
    with pytest.raises(LaunchError, match=reason):
        named_adapters(parse(*flags.split()))


@pytest.mark.parametrize("path", ["latest/sql", "v1/../latest/sql"])
def test_a_named_folder_follows_a_link_that_is_moved(parse, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for run in ("v1", "v2"):
        write_adapter(tmp_path / run / "sql", run.encode())
    (tmp_path / "latest").symlink_to("v1")
    (named,) = named_adapters(parse("--lora-modules", f"sql={path}"))
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("v2")
    files = asyncio.run(Resolver(source_config(tmp_path)).resolve_named(named))
    assert (files.folder / "adapter_model.safetensors").read_bytes() == b"v2"


@pytest.fixture
def rebase(parse, tmp_path):
    def rebase(base, adapter=HubModel("org/a", "v2"), **fields):  # noqa: B008
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base} | fields))
        return on_its_base(parse("--model-id", "typed").runtime, adapter, tmp_path)

    return rebase


def test_an_adapter_is_served_on_the_base_that_it_names(rebase, tmp_path):
    config = rebase("org/base", revision="v1")
    assert (config.model.model_id, config.model.revision, config.adapters.adapter_id) == (
        "org/base",
        "v1",
        "org/a@v2",
    )
    assert rebase("org/Llama-2-7B-GPTQ").model.model_id == "org/Llama-2-7B-GPTQ"
    assert rebase("unsloth/gemma-3-1b-it-unsloth-bnb-4bit").model.model_id == "unsloth/gemma-3-1b-it"
    assert (
        rebase("unsloth/Phi-3-mini-4k-instruct-bnb-4bit").model.model_id == "unsloth/Phi-3-mini-4k-instruct"
    )
    assert rebase(str(tmp_path), tmp_path).model.model_id == str(tmp_path)


@pytest.mark.parametrize(
    "base", [None, "C:\\Users\\me\\phi", "/tmp", "a/b/c/d", "org/Llama-2-7B-GGUF", "mlx-community/phi-4bit"]
)
def test_a_base_that_cannot_be_told_gets_the_remedy(rebase, base):
    with pytest.raises(LaunchError, match="as --model-id, and add --adapter-id org/a@v2"):
        rebase(base)
