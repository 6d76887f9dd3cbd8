"""Several answers to a prompt, and a prompt in its answer."""

import pytest

from tests.support.http_app import events
from tests.support.tiny_tokenizers import USER


def post(client, **fields):
    return client.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 2} | fields)


def test_n_answers_have_their_own_repeatable_seeds(client, engine):
    reply = post(client, prompt=[[5, 6], [7]], n=2, seed=1).json()
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [job.prompt for job in engine.jobs] == [(5, 6), (5, 6), (7,), (7,)]
    counts = {"prompt_tokens": 3, "completion_tokens": 8, "total_tokens": 11}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 2}}
    post(client, n=3, seed=1)
    post(client, n=2, seed=2)
    seeds = [job.sampling.seed for job in engine.jobs]
    assert (seeds[0], seeds[4:6], len(set(seeds[4:]))) == (1, seeds[:2], 5)


def test_a_stream_of_several_with_running_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = events(post(client, n=2, stream=True, stream_options=options))
    seen = sorted((chunk["choices"][0]["index"], chunk["usage"]["completion_tokens"]) for chunk in chunks)
    assert seen == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (2, 4)


@pytest.mark.parametrize("logprobs", [(-1.0, -2.0), (-2.0, -1.0)])
def test_best_of_returns_the_likeliest_and_counts_all(client, engine, logprobs):
    submit, pending = engine.submit, list(logprobs)

    def each_with_its_logprob(job):
        engine.logprob = pending.pop()
        return submit(job)

    engine.submit = each_with_its_logprob
    reply = post(client, best_of=2, logprobs=0).json()
    assert [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]] == [[-1.0, -1.0]]
    assert reply["usage"]["completion_tokens"] == 4


def test_echo(client, engine, tokenizer):
    engine.script = tokenizer.encode(" world")
    prompt = f"hello{USER} the"
    fields = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = post(client, **fields).json()["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == (prompt + " world", ["hello", USER, " the", " world"])
    assert (logprobs["token_logprobs"], logprobs["text_offset"]) == (
        [None, -0.25, -0.5, -0.5],
        [0, 5, 13, 17],
    )
    assert logprobs["top_logprobs"][:3] == [None, {USER: -0.25}, {" the": -0.5}]
    first, second, _ = events(post(client, **fields | {"stream": True, "max_tokens": 2}))
    assert first["choices"][0]["logprobs"] == logprobs
    assert (second["choices"][0]["text"], second["choices"][0]["logprobs"]["text_offset"]) == (" world", [23])


def test_echo_alone_scores_a_prompt(client, engine, tokenizer):
    reply = post(client, prompt=tokenizer.encode("hello the"), echo=True, logprobs=0, max_tokens=0).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("hello the", "length")
    assert (choice["logprobs"]["token_logprobs"], reply["usage"]["completion_tokens"]) == ([None, -0.25], 0)
    post(client, echo=True)
    assert [(job.max_new_tokens, job.prompt_logprobs) for job in engine.jobs] == [(1, True), (2, False)]


def test_biases_and_typical_p_reach_the_engine(client, engine):
    post(client, logit_bias={"5": -100, "999": 1.5}, typical_p=0.5)
    assert (engine.jobs[0].sampling.logit_bias, engine.jobs[0].sampling.typical_p) == (
        ((5, -100), (999, 1.5)),
        0.5,
    )
    assert post(client, logit_bias=[], n=2, best_of=1).status_code == 200


def test_refusals(client, engine):
    for fields in [
        *({"logit_bias": bias} for bias in ({"1000": 1}, {"a": 1}, {"-1": 1}, {"5": 101}, [1.0])),
        {"n": 129},
        {"best_of": 3},
        {"best_of": 2, "n": 3},
        {"best_of": 2, "stream": True},
        {"best_of": 2, "temperature": 0},
        {"max_tokens": 0},
    ]:
        response = post(client, **fields)
        assert (response.status_code, f"`{next(iter(fields))}" in response.text) == (422, True), fields
    assert engine.jobs == []
