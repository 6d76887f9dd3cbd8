import pytest

from lorikeet_router.engine.interface import SamplingParams, Watermark
from lorikeet_router.errors import AdapterError, GenerationError
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter
from tests.support.http_app import events
from tests.support.mock_hub import ADAPTER
from tests.support.tiny_tokenizers import END, USER


def post(client, path="/generate", inputs="the fox", **parameters):
    return client.post(path, json={"inputs": inputs, "parameters": parameters})


def test_a_result_with_details(client, engine, tokenizer):
    engine.script = hello, world, end = tokenizer.encode(f"hello world{END}")
    response = post(client, details=True)
    shown = [(hello, "hello", False), (world, " world", False), (end, END, True)]
    assert response.json() == {
        "generated_text": "hello world",
        "details": {
            "finish_reason": "eos_token",
            "prompt_tokens": 2,
            "generated_tokens": 3,
            "skipped_tokens": 0,
            "seed": None,
            "prefill": [],
            "tokens": [
                {"id": token_id, "text": text, "logprob": -0.5, "special": special, "skipped": False}
                for token_id, text, special in shown
            ],
        },
    }
    counts = ["x-prompt-tokens", "x-generated-tokens", "x-total-tokens", "x-compute-characters"]
    assert [response.headers[name] for name in counts] == ["2", "3", "5", "7"]
    assert response.headers["x-total-time"].isdigit()
    assert response.headers["x-model-id"] == "org/base"
    assert "x-adapter-id" not in response.headers
    (job,) = engine.jobs
    assert (job.max_new_tokens, job.stop_token_ids, job.adapter) == (62, {end, 999}, None)


def test_the_root_route_answers_with_a_list_or_a_stream(client, engine, tokenizer):
    engine.script = tokenizer.encode(f"hello{END}")
    assert client.post("/", json={"inputs": "a"}).json() == [{"generated_text": "hello"}]
    response = client.post("/", json={"inputs": "a", "stream": True, "parameters": {"details": True}})
    first, last = events(response)
    assert (first["index"], first["generated_text"], first["details"]) == (1, None, None)
    assert (last["index"], last["generated_text"]) == (2, "hello")
    assert last["details"] == {
        "finish_reason": "eos_token",
        "prompt_tokens": 1,
        "input_length": 1,
        "generated_tokens": 2,
        "seed": None,
    }
    assert response.headers["x-accel-buffering"] == "no"


@pytest.mark.parametrize("ending", ["length", "eos_token"])
def test_streamed_pieces_join_to_the_unstreamed_text_wherever_it_ends(client, engine, tokenizer, ending):
    ids = [*tokenizer.encode(f"é{USER}\u2028鸚 🐦"), 998]  # 998 is one of the model's spare rows
    for length in range(1, len(ids) + 1):
        engine.script = ids[:length] + tokenizer.encode(END)
        limit = length + (ending == "eos_token")
        whole = post(client, max_new_tokens=limit, details=True).json()
        streamed = events(post(client, "/generate_stream", max_new_tokens=limit))
        tokens = [event["token"] for event in streamed]
        expected = b"".join(map(tokenizer.bytes_of, ids[:length])).decode(errors="replace")
        assert "".join(token["text"] for token in tokens if not token["special"]) == expected
        assert whole["generated_text"] == streamed[-1]["generated_text"] == expected
        assert (whole["details"]["tokens"], whole["details"]["finish_reason"]) == (tokens, ending)


def test_a_stop_string_stays_in_the_text_and_ends_the_job(client, engine, tokenizer):
    engine.script = tokenizer.encode("hello world again")
    result = post(client, stop=["o wo"], details=True, return_full_text=True).json()
    assert result["generated_text"] == "the foxhello wo"
    assert result["details"]["finish_reason"] == "stop_sequence"
    assert (engine.streams[0].sent, engine.streams[0].closed) == (2, True)


def test_an_answer_that_ends_by_itself_on_the_last_allowed_token_is_not_called_cut(client, engine, tokenizer):
    engine.script = tokenizer.encode(f"hello world{END}")
    for parameters, reason in [
        ({"max_new_tokens": 2, "stop": "world"}, "stop_sequence"),
        ({"max_new_tokens": 3}, "eos_token"),
        ({"max_new_tokens": 2}, "length"),
    ]:
        assert post(client, details=True, **parameters).json()["details"]["finish_reason"] == reason


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({}, 0),
        ({"temperature": 1, "top_p": 1, "seed": 3}, 0),
        ({"temperature": 0, "do_sample": True}, 0),
        ({"do_sample": True}, 1),
        ({"top_k": 5}, 1),
        ({"top_p": 0.9}, 1),
        ({"temperature": 0.7}, 0.7),
    ],
)
def test_when_sampling_switches_on(client, engine, parameters, temperature):
    details = post(client, details=True, **parameters).json()["details"]
    sampling = engine.jobs[0].sampling
    assert sampling.temperature == temperature
    assert details["seed"] == (sampling.seed if temperature else None)


def test_parameters_reach_the_job(client, engine, tokenizer):
    shared = {"temperature": 0.5, "top_p": 0.9, "seed": 2**64 - 1}
    shared |= {"repetition_penalty": 1.2, "frequency_penalty": -1, "presence_penalty": 2}
    long = "the fox " * 200 + "the lazy dog"
    post(client, inputs=long, truncate=2, top_k=2**32 - 1, ignore_eos_token=True, max_new_tokens=3, **shared)
    (job,) = engine.jobs
    assert job.sampling == SamplingParams(top_k=1000, penalize_prompt=True, **shared)
    assert (list(job.prompt), job.max_new_tokens, job.stop_token_ids) == (
        tokenizer.encode(" lazy dog"),
        3,
        set(),
    )


def test_each_unseeded_request_gets_its_own_seed(client, engine):
    for _ in range(2):
        post(client, do_sample=True)
    assert engine.jobs[0].sampling.seed != engine.jobs[1].sampling.seed


def test_top_tokens_under_both_names_with_finite_logprobs(client, engine, tokenizer):
    engine.script, engine.logprob = tokenizer.encode("a"), float("-inf")
    parameters = {"max_new_tokens": 1, "top_n_tokens": 3, "return_k_alternatives": 2}
    details = post(client, **parameters).json()["details"]
    (token,), (top,) = details["tokens"], details["top_tokens"]
    assert [(other["text"], other["logprob"]) for other in top] == [(letter, -9999) for letter in "abc"]
    assert (token["logprob"], token["alternative_tokens"]) == (-9999, top[:2])
    (event,) = events(post(client, "/generate_stream", **parameters))
    assert (event["token"], event["top_tokens"]) == (token, top)


def test_what_the_official_clients_send_for_unset_fields(client):
    nulls = ["adapter_id", "adapter_source", "merged_adapters", "api_token", "max_new_tokens", "seed", "stop"]
    nulls += [
        "temperature",
        "top_k",
        "top_p",
        "typical_p",
        "best_of",
        "grammar",
        "response_format",
        "details",
    ]
    switches = {"watermark": False, "decoder_input_details": False, "apply_chat_template": False}
    assert post(client, **dict.fromkeys(nulls), **switches, a_field_of_the_future=1).status_code == 200
    assert client.post("/", json={"inputs": "a", "parameters": None, "stream": None}).status_code == 200


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_an_adapter_is_used_and_named_safely_in_the_headers(client, engine, tmp_path, path):
    write_adapter(tmp_path / "adapters" / "海賊 100%", b"its own")
    headers = post(client, path, adapter_id="海賊 100%").headers
    assert (engine.jobs[0].adapter.folder / "adapter_model.safetensors").read_bytes() == b"its own"
    assert (headers["x-adapter-id"], headers["x-adapter-source"]) == ("%E6%B5%B7%E8%B3%8A%20100%25", "local")


@pytest.mark.parametrize("adapter_id", ["", "__base_model__"])
def test_names_for_the_base_model(client, engine, adapter_id):
    post(client, adapter_id=adapter_id)
    assert engine.jobs[0].adapter is None


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_failures_before_the_first_token_have_a_real_status(client, engine, pirate, path):
    post(client, path, adapter_id="pirate")
    engine.script = [AdapterError(f"{engine.checked[0]}/adapter_model.safetensors has NaN weights")]
    for adapter_id, reason in [
        ("pirate", "adapter_model.safetensors has NaN"),
        ("nobody", "no adapter root"),
    ]:
        response = post(client, path, adapter_id=adapter_id)
        assert (response.status_code, response.json()["error_type"]) == (424, "generation")
        opening = f"Request failed during generation: adapter '{adapter_id}': {reason}"
        assert response.json()["error"].startswith(opening)


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize("failure", [AdapterError("NaN weights"), GenerationError("NaN logits")])
def test_a_hub_id_keeps_its_commit_until_it_fails_in_use(client, engine, hub, path, failure):
    first = hub.publish("org/a")
    post(client, path, adapter_id="org/a")
    repaired = hub.publish("org/a", ADAPTER | {"adapter_model.safetensors": b"repaired"})
    for script, status in [([70], 200), ([failure], 424), ([70], 200)]:
        engine.script = script
        assert post(client, path, adapter_id="org/a").status_code == status
    assert [job.adapter.version for job in engine.jobs] == [first, first, first, repaired]


def test_a_later_failure_is_the_streams_last_event(client, engine):
    engine.script = [70, GenerationError("the shard died")]
    _, failure = events(post(client, "/generate_stream"))
    assert failure == {
        "error": "Request failed during generation: the shard died",
        "error_type": "generation",
    }


def test_prefill_has_the_prompts_tokens_and_all_logprobs_but_the_first(client, tokenizer):
    details = post(client, inputs="the quick brown fox", truncate=3, decoder_input_details=True).json()[
        "details"
    ]
    texts = [" quick", " brown", " fox"]
    assert details["prefill"] == [
        {"id": tokenizer.encode(text)[0], "text": text, "logprob": logprob}
        for text, logprob in zip(texts, [None, -0.25, -0.5], strict=True)
    ]


@pytest.mark.parametrize("winner", range(3))
def test_best_of_picks_the_highest_mean_logprob(client_with, engine, tokenizer, winner):
    # The winner has the lowest sum, so only the mean picks it.
    answers = [("the", -2.0), ("hello", -3.0)]
    answers.insert(winner, ("the quick brown fox jumps over", -1.5))
    submit, pending = engine.submit, iter(answers)

    def submit_the_next(job):
        text, engine.logprob = next(pending)
        engine.script = tokenizer.encode(text + END)
        return submit(job)

    engine.submit = submit_the_next
    response = post(client_with(max_best_of=3), best_of=3, do_sample=True, decoder_input_details=True)
    details, seeds = response.json()["details"], [job.sampling.seed for job in engine.jobs]
    assert response.json()["generated_text"] == "the quick brown fox jumps over"
    assert len(set(seeds)) == 3
    assert details["seed"] == seeds.pop(winner)
    assert response.headers["x-generated-tokens"] == "7"
    losers = details["best_of_sequences"]
    assert [(one["generated_text"], one["seed"]) for one in losers] == [
        ("the", seeds[0]),
        ("hello", seeds[1]),
    ]
    assert [len(one["prefill"]) for one in (details, *losers)] == [2, 2, 2]


def test_what_best_of_excludes(client, engine):
    for path, parameters, remedy in [
        ("/generate", {"best_of": 2}, "do_sample"),
        ("/generate", {"best_of": 2, "do_sample": True, "temperature": 0}, "above 0"),
        ("/generate", {"best_of": 2, "do_sample": True, "seed": 1}, "leave `seed` out"),
        ("/generate", {"best_of": 3, "do_sample": True}, "--max-best-of"),
        ("/generate_stream", {"best_of": 2, "do_sample": True}, "without a stream"),
    ]:
        response = post(client, path, **parameters)
        assert response.status_code == 422 and remedy in response.json()["error"]
    assert engine.jobs == []


def test_typical_p_and_the_servers_watermark_reach_the_job(client_with, engine):
    client = client_with(watermark_gamma=0.25, watermark_delta=4)
    post(client, typical_p=0.5)
    post(client, watermark=True)
    seen = [(job.sampling.temperature, job.sampling.typical_p, job.sampling.watermark) for job in engine.jobs]
    assert seen == [(1, 0.5, None), (0, 1, Watermark(0.25, 4))]


def test_the_root_routes_can_repeat_the_prompt_by_default(client_with, engine, tokenizer):
    client, engine.script = client_with(return_full_text=True), tokenizer.encode(f" jumps{END}")
    for path in ("/", "/invocations"):
        assert post(client, path).json() == [{"generated_text": "the fox jumps"}]
        assert post(client, path, return_full_text=False).json() == [{"generated_text": " jumps"}]
    assert post(client).json() == {"generated_text": " jumps"}


def test_invocations_takes_every_dialects_body(client_with, tokenizer):
    client = client_with(Tokenizer.load(tokenizer.origin.folder, chat_template="{{ messages[0].content }}"))
    streamed = client.post("/invocations", json={"inputs": "a", "stream": True})
    assert events(streamed)[0]["index"] == 1
    for body, kind in [
        ({"prompt": "a"}, "text_completion"),
        ({"messages": [{"role": "user", "content": "a"}]}, "chat.completion"),
    ]:
        assert client.post("/invocations", json=body).json()["object"] == kind
    assert "`inputs` is required" in client.post("/invocations", json={}).json()["error"]


def test_tokens_that_end_early_are_an_incomplete_generation(client, engine):
    engine.script = [70, StopAsyncIteration()]
    response = post(client)
    assert (response.status_code, response.json()["error_type"]) == (500, "incomplete_generation")
