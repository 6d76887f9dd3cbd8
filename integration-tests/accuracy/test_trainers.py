"""Sampling for a trainer: the short form of examples/grpo.py, and pauses on a real engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import grpo
from tests.support.shard_rig import FLOAT32_TOLERANCE
from tests.support.tiny_models import Judge

from ..support.server import Completion, completion, serve

PROMPT = list(range(40, 80))


def test_the_servers_logprobs_stay_with_the_trainers_at_every_step(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "PROMPTS_PER_STEP", 1)
    monkeypatch.setattr(grpo, "SAMPLES", 4)
    assert grpo.TEMPERATURE == 0.8
    with serve("--model-id", smollm2, "--dtype", "float32", "--adapter-root", tmp_path) as server:
        gaps, scores = [], []
        for step in grpo.train(server.url, tmp_path / "run", 3, str(smollm2)):
            gaps.append(step.logprob_gap)
            scores.append(server.complete(completion(PROMPT, "policy", max_tokens=1)).logprobs[0])
    assert max(gaps) < 2e-3, gaps
    assert min(abs(scores[1] - scores[0]), abs(scores[2] - scores[1])) > 2e-3, "a stale policy would pass"


@pytest.fixture(scope="module")
def server(toy, toy_adapters):
    flags = ["--dtype", "float32", "--adapter-root", toy_adapters, "--max-batch-size", 1]
    with serve("--model-id", toy, *flags, env={"VLLM_SERVER_DEV_MODE": 1}) as server:
        yield server


def test_a_frozen_answer_keeps_its_bits_and_a_load_works_meanwhile(server):
    body = completion(PROMPT, "a", temperature=1, seed=1, max_tokens=None)
    with server.stream(body) as events, ThreadPoolExecutor() as pool:
        parts = [next(events)["choices"][0]]
        assert server.post("/pause?mode=keep", None).status_code == 200
        load = {"lora_name": "next", "lora_path": "b", "pinned": True}
        assert server.post("/v1/load_lora_adapter", load).status_code == 200
        held = pool.submit(server.complete, completion(PROMPT, "next"))
        assert server.get("/is_paused").json() == {"is_paused": True} and not held.done()
        # The frozen answer is computed again for its last token, since the pause emptied the cache.
        assert server.post("/pause?mode=abort", None).status_code == 200
        parts += [event["choices"][0] for event in events]
        assert server.post("/resume", None).status_code == 200
        assert held.result().ids[0] == server.complete(completion(PROMPT, "b")).ids[0]
    assert parts[-1]["finish_reason"] == "abort"
    assert Completion.of(parts) == server.complete(body | {"max_tokens": len(parts)})


def test_prompt_logprobs_and_their_ranks_are_pefts(server, toy, toy_adapters):
    body = {"model": "a", "token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 1}}
    first, *entries = server.post("/inference/v1/generate", body).json()["prompt_logprobs"]
    assert first is None
    rows = Judge(toy, toy_adapters / "a").logprobs(PROMPT[:-1])
    for token, entry, row in zip(PROMPT[1:], entries, rows, strict=True):
        assert list(map(int, entry)) == list(dict.fromkeys([token, int(row.argmax())]))
        own = entry[str(token)]
        assert own["logprob"] == pytest.approx(float(row[token]), abs=FLOAT32_TOLERANCE)
        assert (row > row[token] + 1e-5).sum() < own["rank"] <= (row > row[token] - 1e-5).sum()
