import pytest

from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.errors import GenerationError
from tests.support.http_app import events
from tests.support.tiny_tokenizers import END


def post(client, prompt="the fox", **fields):
    return client.post("/v1/completions", json={"prompt": prompt, **fields})


def test_a_completion(client, engine, tokenizer):
    engine.script = tokenizer.encode(f"hello world{END}")
    reply = post(client).json()
    assert reply["id"].startswith("cmpl-")
    assert (reply["object"], reply["model"]) == ("text_completion", "org/base")
    assert reply["choices"] == [
        {"index": 0, "text": "hello world", "logprobs": None, "finish_reason": "stop", "stop_reason": None}
    ]
    assert reply["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 3,
        "total_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
    assert engine.jobs[0].sampling.temperature == 1


@pytest.mark.parametrize("switch", ["ignore_eos", "ignore_eos_token"])
def test_parameters_reach_the_job(client, engine, switch):
    shared = {"temperature": 0.5, "top_k": 7, "top_p": 0.9}
    shared |= {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 1}
    post(client, [0, 999], max_tokens=4, seed=-1, logprobs=2, **{switch: True}, **shared)
    (job,) = engine.jobs
    assert job.sampling == SamplingParams(seed=2**64 - 1, top_n=2, penalize_prompt=False, **shared)
    assert (job.prompt, job.max_new_tokens, job.stop_token_ids) == ((0, 999), 4, set())


def test_defaults_that_clients_spell_out_are_accepted(client):
    defaults = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "suffix": None, "top_k": -1}
    assert post(client, **defaults, min_p=0.0, user="someone", stream_options=None).status_code == 200


@pytest.mark.parametrize("model", [None, "", "org/base", "tgi", "dummy"])
def test_names_for_the_base_model(client, engine, model):
    assert post(client, model=model).json()["model"] == (model or "org/base")
    assert engine.jobs[0].adapter is None


@pytest.mark.parametrize("model", ["pirate", "org/base:pirate"])
def test_any_other_model_is_an_adapter(client, engine, pirate, model):
    assert post(client, model=model).json()["model"] == model
    assert [engine.jobs[0].adapter.folder] == engine.checked


def test_a_hub_adapter_with_a_junk_api_key(client, engine, hub):
    commit = hub.publish("org/a")
    client.headers["Authorization"] = "Bearer junk"
    assert post(client, model="org/a").headers["x-adapter-source"] == "hub"
    assert engine.jobs[0].adapter.version == commit


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_404(client, stream):
    response = post(client, model="org/nobody", stream=stream)
    assert response.status_code == response.json()["error"]["code"] == 404
    assert "'org/nobody'" in response.json()["error"]["message"]


def test_logprobs(client, engine, tokenizer):
    engine.script = tokenizer.encode("a鸚d")
    (choice,) = post(client, max_tokens=5, logprobs=2, return_token_ids=True).json()["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("a鸚d", "length")
    assert logprobs["tokens"] == ["a", r"bytes:\xe9", r"bytes:\xb8", r"bytes:\x9a", "d"]
    assert logprobs["token_logprobs"] == [-0.5] * 5
    assert logprobs["top_logprobs"][0] == {"a": -0.5, "b": -1.5}
    assert logprobs["text_offset"] == [0, 1, 1, 1, 2]
    assert (choice["token_ids"], choice["prompt_token_ids"]) == (engine.script, tokenizer.encode("the fox"))

    *chunks, _ = events(post(client, max_tokens=5, logprobs=2, stream=True))
    for name, whole in logprobs.items():
        assert [part for chunk in chunks for part in chunk["choices"][0]["logprobs"][name]] == whole

    (choice,) = post(client, max_tokens=1, logprobs=0).json()["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{"a": -0.5}]


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        ("lo wo", ["hel", ""], "stop"),
        (["world!"], ["hello", " ", "world again"], "length"),
        (["again!"], ["hello", " world", " again"], "length"),
        (["gai"], ["hello", " world", " a"], "stop"),
    ],
)
def test_stop_strings_are_left_out(client, engine, tokenizer, stop, pieces, reason):
    engine.script = tokenizer.encode("hello world again")
    (whole,) = post(client, stop=stop, max_tokens=3).json()["choices"]
    *chunks, done = events(post(client, stop=stop, max_tokens=3, stream=True))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == pieces
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(pieces) - 1) + [reason]
    assert (whole["text"], whole["finish_reason"], done) == ("".join(pieces), reason, "[DONE]")


def test_several_prompts(client, engine, tokenizer):
    engine.script = tokenizer.encode("hello world")
    whole = post(client, ["the fox", [1, 2, 3]], max_tokens=2).json()
    assert [(one["index"], one["text"]) for one in whole["choices"]] == [
        (0, "hello world"),
        (1, "hello world"),
    ]
    assert [len(job.prompt) for job in engine.jobs] == [2, 3]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (5, 4)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, _ = events(post(client, ["the fox", [1, 2, 3]], max_tokens=2, **options))
    parts = [(chunk["choices"][0]["index"], chunk["choices"][0]["text"]) for chunk in chunks]
    assert parts == [(0, "hello"), (1, "hello"), (0, " world"), (1, " world")]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {chunk["id"] for chunk in chunks} == {last["id"]}


@pytest.mark.parametrize("stream", [False, True])
def test_compute_headers_count_the_characters_of_all_prompts(client, stream):
    headers = post(client, ["the fox", "é", [1, 2]], max_tokens=1, stream=stream).headers
    assert (headers["x-compute-type"], headers["x-compute-characters"]) == ("cpu+optimized", "8")


def test_one_bad_prompt_starts_none(client, engine):
    assert post(client, [[1], [1000]]).status_code == 422
    assert engine.jobs == []


def test_a_failure_ends_the_stream_and_all_of_its_jobs(client, engine):
    engine.script = [70, GenerationError("the shard died")]
    *_, failure = events(post(client, ["a", "b"], stream=True))
    assert failure["error"]["message"].endswith("the shard died")
    assert [stream.closed for stream in engine.streams] == [True, True]
