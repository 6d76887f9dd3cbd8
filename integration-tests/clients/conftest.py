import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from lorikeet import Client
from tests.support.live_app import listening, live_app
from tests.support.thinking import thinking_server
from tests.support.tiny_models import write_classifier

from ..support.judge import Judge, write_adapters
from ..support.server import PATIENCE, serve, wait_until
from .common import CHAT_PROMPT, COUNT, KEY, PROMPT, TEMPLATE

# These packages would otherwise download tables when they are imported, or send traces.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="package")
def model(toy, tmp_path_factory):
    folder = shutil.copytree(toy, tmp_path_factory.mktemp("clients") / "model")
    config = {"chat_template": TEMPLATE, "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="package")
def root(model, tmp_path_factory):
    """Two adapters that generate, one that classifies, and one that is refused."""
    root = tmp_path_factory.mktemp("adapters")
    config = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    write_adapters(model, {"writer": config, "poet": config}, root)
    write_classifier(root / "critic", model)
    refused = shutil.copytree(root / "writer", root / "refused") / "adapter_config.json"
    refused.write_text(json.dumps(json.loads(refused.read_text()) | {"peft_type": "IA3"}))
    return root


@pytest.fixture(scope="package")
def flags(model, root):
    """With the local source alone, no id that a test or a fuzzer makes up can leave the machine."""
    sources = ["--adapter-root", root, "--allowed-adapter-sources", "local"]
    return [
        "--model-id",
        model,
        "--served-model-name",
        "toy",
        "--dtype",
        "float32",
        "--grpc-port",
        0,
        *sources,
    ]


@pytest.fixture(scope="package")
def server(flags):
    with serve(*flags, "--max-total-tokens", 2048) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def strict(flags):
    """It has a key, and room for one request."""
    with serve(*flags, "--api-key", KEY, "--max-concurrent-requests", 1) as server:
        yield server


@pytest.fixture
def occupied(strict):
    """Within its block, the strict server's one place is taken."""

    @contextmanager
    def occupied():
        with Client(strict.url, api_key=KEY) as client:
            with client.generate_stream(PROMPT, adapter="writer", ignore_eos=True) as stream:
                next(stream)
                yield
            wait_until(lambda: not any(adapter.running for adapter in client.adapters()))

    return occupied


@pytest.fixture
def scripted(tmp_path):
    """For what a real shard can't be asked to do: fail with `engine.ending` after its first tokens."""
    with live_app(tmp_path, {}) as app:
        yield app


@pytest.fixture
def thinker(tmp_path):
    """For what a random model doesn't do: think, and then choose a tool. It has Qwen3's chat template."""
    with (
        thinking_server(tmp_path, reasoning_parser="qwen3", max_concurrent_requests=16) as server,
        listening(server.client.app) as server.url,
    ):
        yield server


@pytest.fixture(scope="package")
def judge(model, root):
    return Judge(model, [root / "writer"])


@pytest.fixture(scope="package")
def story(judge):
    """What PEFT continues PROMPT with."""
    return _greedy(judge, PROMPT)


@pytest.fixture(scope="package")
def reply(judge):
    """What PEFT answers to MESSAGES."""
    return _greedy(judge, CHAT_PROMPT)


def _greedy(judge, prompt):
    text = judge.greedy_text(prompt, "writer", COUNT)
    assert text != judge.greedy_text(prompt, "__base__", COUNT)
    return text


@pytest.fixture
def run(tmp_path):
    """Runs a Python program, offline."""

    def run(module, *arguments):
        offline = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        result = subprocess.run(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | offline,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
