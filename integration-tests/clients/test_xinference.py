"""Xinference's client launches Phi-1.5 beside a small model, uses it with an adapter, and terminates it."""

import pytest
from huggingface_hub import snapshot_download
from xinference_client import RESTfulClient

from ..support.judge import Judge, write_adapters
from ..support.server import serve, wait_until
from .common import COUNT, KEY, MESSAGES, PROMPT

PHI = "microsoft/phi-1_5"
FUNCTION = 'def is_even(n):\n    """Return whether n is even."""\n'
GREEDY = {"max_tokens": COUNT, "temperature": 0}


@pytest.fixture(scope="module")
def launching(flags):
    with serve(*flags, "--allow-model-launch", "--admin-key", KEY, "--max-total-tokens", 512) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(launching):
    return RESTfulClient(launching.url, api_key=KEY)


def text_of(completion):
    return completion["choices"][0]["text"]


def test_phi_1_5_beside_another_model(client, launching, story, tmp_path):
    wanted = ["*.json", "*.txt", "model*.safetensors"]
    folder = snapshot_download(PHI, allow_patterns=wanted, ignore_patterns="*/*")
    write_adapters(folder, {"tuned": {"r": 8, "lora_alpha": 96, "target_modules": "all-linear"}}, tmp_path)
    loras = {"lora_list": [{"lora_name": "tuned", "local_path": str(tmp_path / "tuned")}]}

    uid = client.launch_model("phi-1.5", model_engine="transformers", peft_model_config=loras)
    assert client.describe_model(uid)["model_name"] == PHI
    assert {"toy", uid} <= client.list_models().keys()
    phi, toy = client.get_model(uid), client.get_model("toy")
    base = text_of(phi.generate(FUNCTION, GREEDY))
    tuned = "".join(map(text_of, phi.generate(FUNCTION, GREEDY | {"lora_name": "tuned", "stream": True})))
    assert text_of(toy.generate(PROMPT, GREEDY | {"lora_name": "writer"})) == story

    client.terminate_model(uid)
    assert uid not in client.list_models()
    assert not [child for child in launching.children() if "phi-1_5" in " ".join(child.cmdline())]
    with pytest.raises(RuntimeError, match="Model not found"):
        phi.generate(FUNCTION, GREEDY)

    judge = Judge(folder, [tmp_path / "tuned"])  # only now, to spare memory
    assert base != tuned
    assert [base, tuned] == [judge.greedy_text(FUNCTION, name, COUNT) for name in ("__base__", "tuned")]


def test_a_launch_in_the_background_and_a_chat(client, model, reply):
    uid = client.launch_model("own", model_engine="vllm", model_path=str(model), wait_ready=False)
    wait_until(lambda: client.get_launch_model_progress(uid)["progress"] == 1)
    assert [one["status"] for one in client.get_instance_info("own", uid)] == ["READY"]
    config = GREEDY | {"lora_name": "writer"}
    answer = client.get_model(uid).chat(MESSAGES, enable_thinking=False, generate_config=config)
    assert answer["choices"][0]["message"]["content"] == reply
    client.terminate_model(uid)

    client.cancel_launch_model(client.launch_model("own", model_path=str(model), wait_ready=False))
    assert client.get_instance_info("own", "own") == []


def test_refusals_reach_the_caller(client, launching):
    with pytest.raises(RuntimeError, match="admin key"):
        RESTfulClient(launching.url).launch_model("phi-2")
    with pytest.raises(RuntimeError, match=r"must be 0\.6 or 1\.7"):
        client.launch_model("qwen3", model_size_in_billions=0.5)
    with pytest.raises(RuntimeError, match="Qwen/Qwen3-1.7B is neither"):  # noqa: RUF043 (the server is offline)
        client.launch_model("qwen3", model_size_in_billions=1.7)
