"""Teach SmolLM2 to answer with a list, by GRPO. PEFT trains the adapter, and Lorikeet samples from it.

python -m examples.grpo [--steps N] [--output FOLDER]
"""

import argparse
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.demo import HOST, MODEL_ID, free_port, is_healthy
from examples.questions import SUBJECTS
from examples.training_data import chat_prompt

QUESTIONS = [f"Tell me about {subject}." for subject in SUBJECTS["animals"] + SUBJECTS["city"]]
PROMPTS_PER_STEP = 2
SAMPLES = 8  # of each prompt: the group that GRPO compares
MAX_TOKENS = 12
TEMPERATURE = 0.8
LEARNING_RATE = 3e-3
CLIP = 0.2


class Step(NamedTuple):
    reward: float  # the samples' mean
    logprob_gap: float  # the most by which the server and the trainer differ on a sampled token
    best: str


def reward_of(answer: str) -> float:
    """How many different words a comma follows."""
    return len(set(re.findall(r"(\w+),", answer.lower())))


def post(server: httpx2.Client, path: str, **body: object) -> httpx2.Response:
    response = server.post(path, json=body)
    if response.is_error:
        sys.exit(f"{path} failed with {response.status_code}: {response.text}")
    return response


def sample(server: httpx2.Client, prompt: list[int], seed: int) -> list[tuple[list[int], list[float]]]:
    """Return each sample's token ids, and their logprobs in the distribution that they were drawn from."""
    params = {
        "n": SAMPLES,
        "max_tokens": MAX_TOKENS,
        "temperature": TEMPERATURE,
        "seed": seed,
        "logprobs": 0,
        "logprobs_mode": "processed_logprobs",
    }
    reply = post(server, "/inference/v1/generate", model="policy", token_ids=prompt, sampling_params=params)
    return [
        (choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])
        for choice in reply.json()["choices"]
    ]


def padded(rows: list[list[Any]]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)


def logprobs_of(model: Any, prompt: list[int], answers: torch.Tensor) -> torch.Tensor:
    """The trainer's logprobs of the answers' tokens. Their padding comes last, so it needs no mask."""
    inputs = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers[:, :-1]], dim=1)
    logits: torch.Tensor = model(input_ids=inputs, logits_to_keep=answers.shape[1]).logits
    return (logits / TEMPERATURE).log_softmax(-1).gather(-1, answers[..., None])[..., 0]


def train(url: str, folder: Path, steps: int, model_id: str = MODEL_ID) -> Iterator[Step]:
    """Train the adapter in `folder`, which must lie under an --adapter-root of the server at `url`."""
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(model_id)
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)

    with httpx2.Client(base_url=url, timeout=None, trust_env=False) as server:
        for _ in range(steps):
            model.save_pretrained(str(folder))
            post(
                server, "/v1/load_lora_adapter", lora_name="policy", lora_path=str(folder), load_inplace=True
            )
            texts, gap = [], 0.0
            for question in rng.sample(QUESTIONS, PROMPTS_PER_STEP):
                prompt = tokenizer.encode(chat_prompt(question))
                ids, logprobs = map(list, zip(*sample(server, prompt, rng.getrandbits(32)), strict=True))
                texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
                rewards = torch.tensor(list(map(reward_of, texts[-SAMPLES:])), dtype=torch.float32)
                advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]

                is_token = padded([[True] * len(each) for each in ids])
                log_ratios = logprobs_of(model, prompt, padded(ids)) - padded(logprobs)
                ratios = (log_ratios * is_token).exp()
                gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
                torch.autograd.backward(-gains[is_token].mean() / PROMPTS_PER_STEP)
                gap = max(gap, log_ratios[is_token].abs().max().item())
            optimizer.step()
            optimizer.zero_grad()
            yield Step(sum(map(reward_of, texts)) / len(texts), gap, max(texts, key=reward_of))
    model.save_pretrained(str(folder))


@contextmanager
def serving(adapter_root: Path) -> Iterator[str]:
    """Run a server for the length of the block, and yield its address."""
    port = free_port(0)
    flags = ["--model-id", MODEL_ID, "--dtype", "float32", "--adapter-root", str(adapter_root)]
    flags += ["--max-total-tokens", "256", "--port", str(port), "--log-level", "warning"]
    with subprocess.Popen([sys.executable, "-m", "lorikeet", "serve", *flags]) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    sys.exit(server.returncode)
                time.sleep(0.2)
            yield f"http://{HOST}:{port}"
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an adapter by GRPO, sampling from Lorikeet.")
    parser.add_argument("--steps", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="build/grpo/lists", help="default: %(default)s")
    arguments = parser.parse_args()
    folder = arguments.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # On a busy machine, torch's threads spin while they wait for each other, and a step takes far longer.
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    with serving(folder.parent) as url:
        print("step  reward  logprob gap  best sample")
        for number, step in enumerate(train(url, folder, arguments.steps), start=1):
            print(f"{number:4}  {step.reward:6.2f}  {step.logprob_gap:11.1e}  {step.best!r}", flush=True)
    print(f"The adapter is in {folder}")


if __name__ == "__main__":
    main()
