"""Flags whose effect shows only in a real process, and `lorikeet inspect`."""

import json
import re
import shutil
from functools import partial

import httpx
import pytest
from safetensors.torch import load_file

from lorikeet_router.utils.sizes import format_size
from tests.support.mock_hub import run_mock_hub

from ..support.models import STORY, TOY
from ..support.server import PATIENCE, SERVE, completion, launch

INSPECT = (*SERVE[:-1], "inspect")


@pytest.fixture
def hub(toy):
    with run_mock_hub() as hub:
        hub.files = {path.name: path.read_bytes() for path in toy.iterdir()}
        hub.commit = hub.publish("org/toy", hub.files)
        yield hub


def downloaded_weights(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def finish(*flags, **options):
    with launch(*flags, **options) as process:
        return process.wait_for_exit(), process.log


def test_a_containers_variables(hub, toy, tmp_path):
    weights = shutil.copytree(toy, tmp_path / "weights", ignore=shutil.ignore_patterns("config.json", "tok*"))
    variables = {
        "MODEL_ID": "org//toy/@main",
        "WEIGHTS_CACHE_OVERRIDE": weights,
        "HF_API_TOKEN": "hf_secret",
        "API_KEY": "sesame",
        "CORS_ALLOW_ORIGIN": "https://app.test",
        "SERVED_MODEL_NAME": "toy",
        "CHAT_TEMPLATE": "{{ raise_exception('from the variable') }}",
        "JSON_OUTPUT": "true",
        "PREFIX_CACHING": "0",
        "ADAPTER_MEMORY_FRACTION": "0",
        "TRUST_REMOTE_CODE": "true",
        "EMBEDDING_DIM": "65",
    }
    headers = {"authorization": "Bearer sesame", "origin": "https://app.test"}
    post = partial(httpx.post, headers=headers, trust_env=False, timeout=PATIENCE)
    with launch("--env", "--dtype", "float16", env=hub.environment(tmp_path) | variables) as server:
        server.url = server.wait_for(r'Ready on (http://[^"]+)"')[1]
        assert (
            httpx.get(f"{server.url}/info", headers=headers, trust_env=False).json()["model_id"] == "org/toy"
        )
        assert server.post("/v1/completions", completion(STORY)).status_code == 401
        for _ in range(2):
            reply = post(f"{server.url}/v1/completions", json=completion(STORY, "toy"))
            assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert reply.headers["access-control-allow-origin"] == headers["origin"]
        chat = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
        assert "from the variable" in post(f"{server.url}/v1/chat/completions", json=chat).text
        server.process.terminate()
        assert server.wait_for_exit() == 0
        messages = "\n".join(json.loads(line)["message"] for line in server.log.splitlines())
    from_the_shard = "Using bfloat16"
    for fact in (
        "TRUST_REMOTE_CODE is ignored",
        "--embedding-dim is 65 and the model has 64",
        "torch 2",
        f"--revision {hub.commit}",
        from_the_shard,
        " 0 bytes of adapters",
    ):
        assert fact in messages
    assert "sesame" not in messages and "hf_secret" not in messages
    assert {token for *_, token in hub.requests} == {"Bearer hf_secret"}
    assert downloaded_weights(hub) == []


def test_a_download_alone_fills_the_named_cache_for_use_offline(hub, tmp_path):
    hub.publish("org/a")
    flags = "--model-id", "org/toy", "--huggingface-hub-cache", tmp_path / "data", "--adapter-id", "org/a"
    status, log = finish(*flags, "--download-only", env=hub.environment(tmp_path) | {"LOG_LEVEL": "warn"})
    assert (status, log) == (0, "")
    assert (tmp_path / "data" / "models--org--toy").is_dir()
    assert "adapter_model.safetensors" in hub.downloads
    offline = hub.environment(tmp_path) | {"HF_HUB_OFFLINE": 1}
    status, log = finish(*flags, "--download-only", "--revision", hub.commit, env=offline)
    assert status == 0 and f"at commit {hub.commit}" in log and "to pin it" not in log


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    config = TOY | {"vocab_size": 2**30, "hidden_size": 2**16}
    hub.publish("org/toy", hub.files | {"config.json": json.dumps(config).encode()})
    status, log = finish("--model-id", "org/toy", env=hub.environment(tmp_path))
    assert status == 1 and re.fullmatch("lorikeet: the model's weights need .*; .*\n", log)
    assert downloaded_weights(hub) == []


def test_inspect_gives_the_memory_of_a_model_on_the_hub_without_its_weights(hub, toy, tmp_path):
    flags = (
        "org/toy",
        "--dtype",
        "float32",
        "--num-shard",
        2,
        "--max-total-tokens",
        4096,
        "--kernels",
        "reference",
    )
    status, log = finish(*flags, command=INSPECT, env=hub.environment(tmp_path))
    parameters = sum(
        tensor.numel() for path in toy.glob("*.safetensors") for tensor in load_file(path).values()
    )
    head_size = TOY["hidden_size"] // TOY["num_attention_heads"]
    cache = 4096 * TOY["num_hidden_layers"] * 2 * TOY["num_key_value_heads"] * head_size
    assert status == 0 and "can be served here, with up to 4096 tokens" in log
    assert f"{parameters:,} parameters" in log
    assert f"{format_size(4 * parameters // 2)} in float32 on each of 2 shards" in log
    assert f"{format_size(4 * cache // 2)} for 4096 tokens" in log
    assert downloaded_weights(hub) == []


def test_inspect_checks_a_folders_weights(toy, tmp_path):
    model = shutil.copytree(toy, tmp_path / "model")
    (model / "model-00002-of-00004.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    status, log = finish(model, command=INSPECT)
    assert status == 1 and "git lfs pull" in log
