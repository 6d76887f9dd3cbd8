from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, model_info

from .support.models import SMOLLM2, write_toy, write_toy_adapter

pytest.register_assert_rewrite(f"{__package__}.support.server")


@pytest.fixture(scope="session")
def smollm2():
    """Its folder in the hub's cache, where a server that is offline finds it by name too."""
    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    # A mirror's API and its files may give `main` different commits, and transformers moves the cache's
    # `main` to the API's. So both are fetched.
    for revision in (model_info(SMOLLM2).sha, "main"):
        paths = [hf_hub_download(SMOLLM2, name, revision=revision) for name in (*names, "model.safetensors")]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_toy(folder)
    return folder


@pytest.fixture(scope="module")
def toy_adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        write_toy_adapter(root / name, seed)
    return root


@pytest.fixture(scope="session", autouse=True)
def adapter_cache(tmp_path_factory):
    """Servers copy every adapter that they serve, and by default into the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAPTER_CACHE", str(tmp_path_factory.mktemp("adapter-cache")))
        yield
