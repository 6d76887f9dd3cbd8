"""vLLM's sampling fields, from the body to the engine's job and back."""

import pytest

from tests.support.http_app import events


def post(client, **fields):
    return client.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 6} | fields)


def ending(client, **fields):
    (choice,) = post(client, **fields).json()["choices"]
    parts = [chunk["choices"][0] for chunk in events(post(client, stream=True, **fields))[:-1]]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [part["stop_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["stop_reason"]]
    return choice["text"], choice["finish_reason"], choice["stop_reason"]


def test_stop_reason_names_the_string_or_the_token(client, engine, tokenizer):
    engine.script = _, the, _ = [*tokenizer.encode("hello the"), 999]
    assert ending(client) == ("hello the", "stop", None)
    assert ending(client, max_tokens=1) == ("hello", "length", None)
    assert ending(client, stop=["x", "o t"]) == ("hell", "stop", "o t")
    assert ending(client, stop_token_ids=[the], stop="o!", ignore_eos=True) == ("hello", "stop", the)
    native = {"inputs": "a", "parameters": {"stop_token_ids": [the]}}
    assert client.post("/generate", json=native).json()["generated_text"] == "hello the"


def test_a_stop_string_counts_once_it_ends_after_min_tokens(client, engine, tokenizer):
    engine.script = tokenizer.encode(" the world")
    assert ending(client, stop=" the", min_tokens=1) == (" the world", "stop", " the")
    assert ending(client, stop=" the", min_tokens=3) == (2 * " the world", "stop", " the")
    assert ending(client, stop="e w", min_tokens=1) == (" th", "stop", "e w")
    assert ending(client, stop="world", min_tokens=6) == (3 * " the world", "length", None)


def test_the_fields_reach_the_job(client, engine, tokenizer):
    (the,), long = tokenizer.encode(" the"), tuple(tokenizer.encode(" hello world"))
    fields = {"min_p": 0.1, "min_tokens": 2, "stop_token_ids": [7], "ignore_eos": True}
    post(client, **fields, bad_words=["the", " hello world"], allowed_token_ids=[the, 7, 9, 9])
    (job,), bare = engine.jobs, tuple(tokenizer.encode("hello world"))
    assert (job.sampling.min_p, job.sampling.min_tokens, job.stop_token_ids) == (0.1, 2, {7})
    assert set(job.sampling.all_stop_token_ids) == {7, 999, *tokenizer.eos_token_ids}
    assert int.from_bytes(job.sampling.mask, "little") == 1 << 7 | 1 << 9
    assert {long, bare} <= set(job.sampling.bad_words)
    post(client, logprobs_mode="processed_logprobs")
    assert [job.sampling.processed_logprobs for job in engine.jobs] == [False, True]
    assert engine.jobs[1].sampling.mask is None


def test_words_that_ban_every_allowed_token_are_refused(client, tokenizer):
    reply = post(client, bad_words=["the"], allowed_token_ids=tokenizer.encode(" the"))
    assert reply.status_code == 422 and "`bad_words` bans all" in reply.text


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"min_p": 1.1}, "`min_p`"),
        ({"min_tokens": 7}, "at most 6 tokens"),
        ({"min_tokens": 1, "allowed_token_ids": [999, 4], "stop_token_ids": [4]}, "`min_tokens` bans"),
        ({"allowed_token_ids": []}, "`allowed_token_ids`"),
        ({"allowed_token_ids": [10**6]}, "`allowed_token_ids` has the token id"),
        ({"stop_token_ids": [10**6]}, "`stop_token_ids` has the token id"),
        ({"bad_words": [""]}, "must not be empty"),
        ({"bad_words": [f"{at}" + "世" * 200 for at in range(99)]}, "fewer or shorter words"),
        ({"logprobs_mode": "raw_logits"}, "processed_logprobs"),
    ],
)
def test_refusals(client, engine, fields, complaint):
    reply = post(client, **fields)
    assert reply.status_code == 422 and complaint in reply.text and not engine.jobs
