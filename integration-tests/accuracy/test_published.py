"""Published weights, from text to text, against transformers with PEFT."""

import ast
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from ..support.judge import Judge, write_adapters
from ..support.server import completion, serve

TOLERANCE = 2e-3
NEW_TOKENS = 24
FUNCTION = 'def is_even(n):\n    """Return whether n is even."""\n'


def download(repo):
    wanted = ["*.json", "*.txt", "model*.safetensors"]
    return Path(snapshot_download(repo, allow_patterns=wanted, ignore_patterns="*/*"))


def answer_as_peft_does(model_id, folder, root, prompt, alpha=16):
    """Check the answers with and without a LoRA, and return both texts.

    The server has stopped before the judge loads, to spare memory.
    """
    write_adapters(folder, {"tuned": {"r": 8, "lora_alpha": alpha, "target_modules": "all-linear"}}, root)
    flags = "--dtype=float32", "--max-batch-total-tokens=1024"
    with serve("--model-id", model_id, "--adapter-root", root, *flags) as server:
        base, tuned = (
            server.complete(completion(prompt, name, max_tokens=NEW_TOKENS, ignore_eos=False))
            for name in (None, "tuned")
        )
    judge = Judge(folder, [root / "tuned"])

    def error(answer, adapter):
        rows = judge.logprobs(prompt, answer.ids, adapter)
        largest = (rows[range(len(rows)), answer.ids] - torch.tensor(answer.logprobs)).abs().max()
        print(f"{answer.text!r}, judged with adapter {adapter}: largest error {largest:.1e}")
        return largest

    assert error(base, None) <= TOLERANCE
    assert error(tuned, "tuned") <= TOLERANCE
    assert error(tuned, None) > 50 * TOLERANCE
    assert base.text.strip() == judge.greedy_text(prompt, "__base__", NEW_TOKENS).strip()
    return base.text, tuned.text


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2(tmp_path):
    repo = "openai-community/gpt2"
    answer_as_peft_does(repo, download(repo), tmp_path, "The lighthouse keeper rowed to the village, where")


def test_phi_1_5_completes_a_function_from_a_folder_with_a_dot_in_its_name(tmp_path):
    folder = tmp_path / "phi-1.5"
    folder.mkdir()
    for file in download("microsoft/phi-1_5").iterdir():
        (folder / file.name).symlink_to(file)

    text, tuned = answer_as_peft_does(folder, folder, tmp_path / "adapters", FUNCTION, alpha=96)

    assert tuned != text
    body = text.lstrip("\n").split("\n\n")[0]
    assert body.startswith("    ")
    (function,) = ast.parse(FUNCTION + body).body  # a wrong indentation is a syntax error
    assert "n % 2" in ast.unparse(function.body[-1])


def test_phi_3_mini_128k_answers_and_stops(request, tmp_path):
    if not request.config.getoption("--real-phi"):
        pytest.skip("needs --real-phi")
    repo = "microsoft/Phi-3-mini-128k-instruct"
    prompt = "<|user|>\nWhat is the capital of France? Answer in one word.<|end|>\n<|assistant|>\n"
    text, _ = answer_as_peft_does(repo, download(repo), tmp_path, prompt)
    assert text.strip(" .") == "Paris"
