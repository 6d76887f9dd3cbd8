"""Mixed ranks and the base model in one batch, on real weights in both layouts, against PEFT."""

from functools import partial

import pytest
import torch

from ..support.judge import Judge, write_adapters
from ..support.models import STORY, chat, write_as_phi3
from ..support.server import at_once, serve

TOLERANCE = 2e-3
PROMPTS = {
    None: chat(STORY[:110] + "What did she buy?"),
    "rank-1": chat("Name three rivers."),
    "rank-8": STORY,
    "rank-21": chat("Write a Python function that reverses a string."),
    "rank-72": STORY[-100:],
}


def adapter_configs(layout):
    attention = ["qkv_proj"] if layout == "phi3" else ["q_proj", "v_proj"]
    mlp = ["gate_up_proj"] if layout == "phi3" else ["up_proj"]
    return {
        "rank-1": {"r": 1, "lora_alpha": 8, "target_modules": [*mlp, "down_proj"]},
        "rank-8": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
        "rank-21": {"r": 21, "lora_alpha": 8, "use_rslora": True, "target_modules": attention},
        "rank-72": {"r": 72, "lora_alpha": 72, "target_modules": [*attention, "o_proj"]},
    }


@pytest.fixture(scope="module", params=["llama", "phi3"])
def files(request, smollm2, tmp_path_factory):
    model, root = smollm2, tmp_path_factory.mktemp("adapters")
    if request.param == "phi3":
        write_as_phi3(smollm2, model := tmp_path_factory.mktemp("phi3"))
    write_adapters(model, adapter_configs(request.param), root)
    return model, root


@pytest.fixture(scope="module")
def judge(files):
    model, root = files
    return Judge(model, sorted(root.iterdir()))


def ask(server, adapter):
    """The answer's ids, and at each position the ids and logprobs of the token and the five likeliest."""
    parameters = {"adapter_id": adapter, "max_new_tokens": 24, "ignore_eos_token": True, "top_n_tokens": 5}
    reply = server.post("/generate", {"inputs": PROMPTS[adapter], "parameters": parameters})
    details = reply.raise_for_status().json()["details"]
    rows = [[token, *top] for token, top in zip(details["tokens"], details["top_tokens"], strict=True)]
    ids, logprobs = (torch.tensor([[one[key] for one in row] for row in rows]) for key in ("id", "logprob"))
    return ids, logprobs


def served(files, dtype):
    model, root = files
    with serve("--model-id", model, "--adapter-root", root, "--dtype", dtype) as server:
        assert server.get("/info").json()["model_dtype"] == dtype
        with server.crowd(PROMPTS):
            return dict(zip(PROMPTS, at_once(partial(ask, server), PROMPTS), strict=True))


def judged(judge, prompt, ids, adapter):
    return judge.logprobs(prompt, ids[:, 0].tolist(), adapter).gather(1, ids)


def test_float32_matches_peft(files, judge):
    for adapter, (ids, ours) in served(files, "float32").items():
        error = (ours - judged(judge, PROMPTS[adapter], ids, adapter)).abs().max()
        print(f"{adapter}: largest error {error:.1e}")
        assert error <= TOLERANCE, adapter
        if adapter:
            effect = (ours - judged(judge, PROMPTS[adapter], ids, None)).abs().mean()
            print(f"{adapter}: mean effect {effect:.2f}")
            assert effect > 100 * TOLERANCE, f"{adapter} is too weak to be missed"


def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(files, judge):
    model, root = files
    rival = Judge(model, sorted(root.iterdir()), torch.bfloat16)
    for adapter, (ids, logprobs) in served(files, "bfloat16").items():
        exact = judged(judge, PROMPTS[adapter], ids, adapter)
        ours, theirs = (logprobs - exact).abs(), (judged(rival, PROMPTS[adapter], ids, adapter) - exact).abs()
        print(f"{adapter}: mean and largest error {ours.mean():.3f}, {ours.max():.3f}", end="; ")
        print(f"transformers' {theirs.mean():.3f}, {theirs.max():.3f}")
        assert ours.mean() <= theirs.mean(), adapter
        assert ours.max() <= theirs.max(), adapter
