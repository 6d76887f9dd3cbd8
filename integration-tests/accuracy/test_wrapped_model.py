"""The text side of a real vision model, against transformers with PEFT."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

from ..support.judge import write_adapters
from ..support.server import completion, serve

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOLERANCE = 2e-3
QUESTION = "What is the capital of France?"
PROMPT = f"<|im_start|>User: {QUESTION}<end_of_utterance>\nAssistant:"


@pytest.fixture(scope="module")
def folder():
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config", "chat_template"):
        hf_hub_download(SMOLVLM, f"{name}.json")
    return Path(hf_hub_download(SMOLVLM, "model.safetensors")).parent


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    """The names `q_proj` and `v_proj` occur in the vision tower too."""
    root, targets = tmp_path_factory.mktemp("adapters"), ["q_proj", "v_proj", "down_proj"]
    configs = {"tuned": {"target_modules": targets}, "tower": {"target_modules": ["fc1"]}}
    write_adapters(folder, configs, root, AutoModelForImageTextToText)
    return root


def test_it_chats_as_peft_does_and_refuses_images(folder, adapters):
    def chat(content, model=None):
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 40}
        return server.post("/v1/chat/completions", body | {"model": model})

    flags = "--dtype=float32", "--max-batch-total-tokens=1024"
    with serve("--model-id", SMOLVLM, "--adapter-root", adapters, *flags) as server:
        base, tuned = (server.complete(completion(PROMPT, name)) for name in (None, "tuned"))
        (choice,) = chat(QUESTION).json()["choices"]
        image = chat([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])
        tower = chat(QUESTION, "tower")
        assert "aren't loaded" in server.log and "vision_model" in server.log

    assert choice["finish_reason"] == "stop" and "Paris" in choice["message"]["content"]
    assert base.text.strip().startswith(choice["message"]["content"].strip())
    assert image.is_client_error and "image_url" in image.text
    assert tower.is_client_error and "vision tower" in tower.text

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    judge = PeftModel.from_pretrained(model, adapters / "tuned").eval()
    prompt = AutoTokenizer.from_pretrained(folder).encode(PROMPT)

    @torch.no_grad()
    def error(answer):
        rows = judge(input_ids=torch.tensor([prompt + answer.ids[:-1]])).logits[0, len(prompt) - 1 :]
        expected = rows.log_softmax(-1)[range(len(rows)), answer.ids]
        return (expected - torch.tensor(answer.logprobs)).abs().max()

    assert error(tuned) <= TOLERANCE
    with judge.disable_adapter():
        assert error(base) <= TOLERANCE
        assert error(tuned) > 50 * TOLERANCE


def test_inspect_verifies_an_adapter_of_the_wrapper(folder, adapters):
    command = [
        sys.executable,
        "-m",
        "lorikeet",
        "inspect",
        folder,
        "--adapter",
        adapters / "tuned",
        "--verify",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "aren't loaded" in done.stdout
    assert done.stdout.endswith("It matches PEFT.\n")
