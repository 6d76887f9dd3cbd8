"""On the cpu back end an answer has the same bits, whatever else the server is doing."""

import pytest

from ..support.models import EXAMPLES, SMOLLM2, STORY, chat
from ..support.server import Completion, at_once, completion, serve

SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
SAMPLED |= {
    "min_p": 0.02,
    "min_tokens": 6,
    "bad_words": ["the", "I am"],
    "logprobs_mode": "processed_logprobs",
}
# No two share an adapter and a beginning, so only a repeated request can hit the prefix cache.
BODIES = [
    completion(STORY * 2, max_tokens=8),
    completion(STORY, "json", max_tokens=8),
    completion(chat(STORY + "Why?"), "pirate", max_tokens=12, **SAMPLED),
    completion(chat(STORY[:150]), max_tokens=10, **SAMPLED),
]
# Three of these start in a cache of 128 tokens, and outgrow it together.
SMALL_CACHE, GROWING_PROMPTS = 128, [list(range(first, first + 14)) for first in (1000, 2000, 3000)]
GROWING = [{"max_tokens": 44}, {"max_tokens": 44, "model": "sql", **SAMPLED}]


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def flags(request, smollm2):
    adapters = EXAMPLES / "adapters"
    return "--model-id", SMOLLM2, "--adapter-root", adapters, "--kernels", "cpu", "--dtype", request.param


@pytest.fixture(scope="module")
def quiet(flags):
    with serve(*flags) as server:
        yield server


@pytest.fixture(scope="module")
def alone(quiet):
    answers = [quiet.complete(body) for body in BODIES]
    assert not any(answer.cached_tokens for answer in answers)
    return answers


def test_from_the_prefix_cache(quiet, alone):
    answers = at_once(quiet.complete, BODIES)
    assert all(answer.cached_tokens for answer in answers)
    assert answers == alone


def answer_in_a_crowd(server):
    with server.crowd([None, "sql", "pirate"]):
        answers = at_once(server.complete, BODIES)
    assert not any(answer.cached_tokens for answer in answers)
    return answers


def test_in_a_batch(flags, alone):
    with serve(*flags) as server:
        assert answer_in_a_crowd(server) == alone


def test_in_small_chunks(flags, alone):
    with serve(*flags, "--max-batch-prefill-tokens", 13) as server:
        assert answer_in_a_crowd(server) == alone
        # The flag works: a long prompt takes so many steps that a short one's answer gets well ahead.
        with server.stream(completion([[1000], [2000] * 104], max_tokens=8)) as events:
            assert [event["choices"][0]["index"] for event in events].index(1) >= 6


def test_after_preemption(flags, quiet):
    with serve(*flags, "--max-batch-total-tokens", SMALL_CACHE) as server:
        assert server.get("/info").json()["max_batch_total_tokens"] == SMALL_CACHE
        for fields in GROWING:
            with server.stream(completion(GROWING_PROMPTS, **fields)) as events:
                parts = [event["choices"][0] for event in events]

            # Just before the first one ended, the three had more tokens than the cache has room for.
            early = parts[: next(place for place, part in enumerate(parts) if part["finish_reason"])]
            assert {part["index"] for part in early} == {0, 1, 2}
            assert sum(len(prompt) - 1 for prompt in GROWING_PROMPTS) + len(early) > SMALL_CACHE

            answers = [
                Completion.of([part for part in parts if part["index"] == index]) for index in range(3)
            ]
            assert answers == at_once(quiet.complete, [completion(one, **fields) for one in GROWING_PROMPTS])
