"""Published weights, from text to text, against transformers with PEFT."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from ..support.judge import Judge, write_adapters
from ..support.server import completion, serve

TOLERANCE = 2e-3
CODE = 'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n'


def check(repo, tmp_path, prompt):
    """Returns the base model's answer. The server has stopped before the judge loads, to spare memory."""
    folder = Path(
        snapshot_download(
            repo, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
        )
    )
    write_adapters(folder, {"tuned": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}}, tmp_path)
    flags = (
        "--model-id",
        repo,
        "--adapter-root",
        tmp_path,
        "--dtype",
        "float32",
        "--max-batch-total-tokens",
        1024,
    )
    with serve(*flags) as server:
        answers = {
            name: server.complete(completion(prompt, name, max_tokens=24, ignore_eos=False))
            for name in (None, "tuned")
        }
    judge = Judge(folder, [tmp_path / "tuned"])

    def error(answer, adapter):
        rows = judge.logprobs(prompt, answer.ids, adapter)
        return (rows[range(len(rows)), answer.ids] - torch.tensor(answer.logprobs)).abs().max()

    assert error(answers[None], None) <= TOLERANCE
    assert error(answers["tuned"], "tuned") <= TOLERANCE
    assert error(answers["tuned"], None) > 50 * TOLERANCE
    assert answers[None].text.strip() == judge.greedy_text(prompt, "__base__", 24).strip()
    return answers[None].text


@pytest.fixture
def real_phi(request):
    if not request.config.getoption("--real-phi"):
        pytest.skip("needs --real-phi")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2(tmp_path):
    check("openai-community/gpt2", tmp_path, "The lighthouse keeper rowed to the village, where")


def test_phi_1_5_completes_a_function(real_phi, tmp_path):
    body = check("microsoft/phi-1_5", tmp_path, CODE)
    assert body.lstrip("\n").startswith("    ") and "return" in body


def test_phi_3_mini_128k_answers_and_stops(real_phi, tmp_path):
    prompt = "<|user|>\nWhat is the capital of France? Answer in one word.<|end|>\n<|assistant|>\n"
    assert check("microsoft/Phi-3-mini-128k-instruct", tmp_path, prompt).strip(" .") == "Paris"
