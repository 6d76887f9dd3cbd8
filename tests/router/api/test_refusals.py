import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorikeet_router.api.fields.unsupported import FOREIGN
from lorikeet_router.api.openai.completions import CompletionsBody
from lorikeet_router.api.tgi.body import Parameters
from lorikeet_router.text.tokenizer import Tokenizer

JSON = {"content-type": "application/json"}


@pytest.fixture
def refusal(client, engine):
    """Post a body that must be refused before it reaches the engine, and return the message."""

    def post(path, body, status=422, headers=JSON):
        content = json.dumps(body) if isinstance(body, dict) else body
        response = client.post(path, content=content, headers=headers)
        assert (response.status_code, response.json()["error_type"]) == (status, "validation"), body
        assert engine.jobs == []
        error = response.json()["error"]
        message = error["message"] if path.startswith("/v1") else error
        assert message.startswith("Input validation error: ")
        return message

    return post


def test_bad_values_are_refused_by_name_in_both_dialects(refusal):
    bad = {
        "temperature": [-1, 1e-46, 1e39, 10**400, "0.5", True],
        "top_p": [0, 1e-46, 1.1],
        "top_k": [-2, 2**32, 1.5],
        "repetition_penalty": [0, 1e-46, 1e39],
        "frequency_penalty": [2.1],
        "presence_penalty": [-2.1],
        "seed": [2**64, -(2**63) - 1],
        "stop": [[""], [1], ["\ud800"], list("abcde")],
        "adapter_source": ["pbase", "ftp"],
        "api_token": [5],
        "best_of": [0, 3],
        "n": [0],
        "typical_p": [0, 1.1],
        "min_p": [-0.1, 1.1],
        "watermark": [1],
        "logit_bias": [{"5": 101}],
        "grammar": [{"type": "regex"}],
        "response_format": [{"type": "yaml"}],
        "merged_adapters": [{"ids": ["a"]}, ["a"]],
    }
    for name, values in bad.items():
        for value in values:
            assert name in refusal("/generate", {"inputs": "a", "parameters": {name: value}})
            assert name in refusal("/v1/completions", {"prompt": "a", name: value})


def test_a_whole_number_may_have_a_point(client, refusal):
    assert "`seed`" in refusal("/v1/completions", {"prompt": "a", "seed": 1e18})  # it may have been rounded
    assert "`stream`" in refusal("/embed", {"inputs": "a", "stream": 0})
    assert (
        client.post("/v1/completions", json={"prompt": "a", "max_tokens": 3.0}).json()["usage"][
            "completion_tokens"
        ]
        == 3
    )


def test_bad_native_values(refusal):
    bad = {
        "max_new_tokens": [0, 10**30],
        "truncate": [0, 51],
        "top_n_tokens": [6, -1],
        "return_k_alternatives": [6],
        "decoder_input_details": [True],
        "adapter_id": [5, "a\r\nb: c", "a\0", "\udc80", "a" * 2000],
    }
    for name, values in bad.items():
        for value in values:
            assert name in refusal("/generate_stream", {"inputs": "a", "parameters": {name: value}})
    for inputs in [None, "", 5, ["a"], "a\ud83e"]:
        assert "`inputs`" in refusal("/", {"inputs": inputs})
    assert "`parameters` must be a JSON object" in refusal("/", {"inputs": "a", "parameters": []})


def test_bad_completion_values(refusal):
    bad = {
        "prompt": [None, "", [], [[]], [""], [1, "a"], [-1], [1.0], [True], [10**30], "\ud800"],
        "max_tokens": [0],
        "logprobs": [6, -1, "1"],
        "truncate_prompt_tokens": [0, -2],
        "cache_salt": ["", "a" * 1025],
        "echo": [1],
        "stop_token_ids": [5],
        "max_new_tokens": [5],
    }
    for name, values in bad.items():
        for value in values:
            assert f"`{name}`" in refusal("/v1/completions", {"prompt": "a", name: value})


def test_the_kinds_that_only_tgi_has(client_with, tokenizer):
    client = client_with(Tokenizer.load(tokenizer.origin.folder, chat_template="{{ guideline + '!' }}"))
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for path, body, kind, cause in [
        ("/v1/completions", {"prompt": "a", "suffix": "end"}, "suffix not supported", "`suffix`"),
        ("/v1/completions", {"prompt": list("abcd")}, "batch size exceeded", "at most 3 prompts"),
        ("/v1/chat/completions", chat, "missing_template_variable", "'guideline' is undefined"),
    ]:
        response = client.post(path, json=body)
        assert (response.status_code, response.json()["error_type"]) == (422, kind)
        assert cause in response.json()["error"]["message"]


def test_limits_are_exact(client, refusal):
    assert "ids are 0 to 999" in refusal("/v1/completions", {"prompt": [5, 1000]})
    assert "at most 50 tokens, and has 51" in refusal("/v1/completions", {"prompt": [5] * 51})
    assert "50 + 15" in refusal("/v1/completions", {"prompt": [5] * 50, "max_tokens": 15})
    assert client.post("/v1/completions", json={"prompt": [5] * 50, "max_tokens": 14}).status_code == 200


def test_an_adapter_is_never_ignored(refusal):
    misspelt = ["adapter", "adapterId", "Adapter_ID", "adpater_id", "adapter_name", "lora", "lora_path"]
    for name in [*misspelt, "model_id", "modle"]:
        assert name in refusal("/generate", {"inputs": "a", "parameters": {name: "x"}})
        assert "`model`" in refusal("/v1/completions", {"prompt": "a", name: "x"})
    for stray in [{"adapter_id": "x"}, {"model": "x"}, {"params": {"adapter_id": "x"}}]:
        assert "parameters" in refusal("/generate", {"inputs": "a", **stray})
    for stray in [{"adapter_id": "x"}, {"Model": "x"}, {"extra_body": {"parameters": {"adapter_id": "x"}}}]:
        assert "`model`" in refusal("/v1/completions", {"prompt": "a", **stray})
    assert "in the body" in refusal("/generate?adapter_id=x", {"inputs": "a"})
    twice = '{"inputs": "a", "parameters": {"adapter_id": "x"}, "parameters": {}}'
    assert "twice" in refusal("/generate", twice, 400)


def test_a_parameter_outside_parameters_is_not_ignored(refusal):
    assert "move it into `parameters`" in refusal("/generate", {"inputs": "a", "max_new_tokens": 5})
    assert "use `max_new_tokens`" in refusal("/generate", {"inputs": "a", "max_tokens": 5})
    assert "/generate_stream" in refusal("/generate", {"inputs": "a", "stream": True})
    assert "in the body" in refusal("/generate?temperature=0.5", {"inputs": "a"})


def test_what_would_change_the_answer_elsewhere_is_refused_in_both_dialects(refusal):
    asked = {"stop_sequences": ["a"], "eos_token_id": [5], "bad_words_ids": [[5]], "ebnf": "a"}
    asked |= {"min_length": 2, "min_new_tokens": 2, "length_penalty": 2}
    asked |= {"num_beams": 2, "no_repeat_ngram_size": 2, "max_length": 9}
    for name, value in asked.items():
        assert f"`{name}`" in refusal("/generate", {"inputs": "a", "parameters": {name: value}})
        assert f"`{name}`" in refusal("/v1/completions", {"prompt": "a", name: value})


def test_no_field_of_one_dialect_is_ignored_by_the_other(refusal):
    native, openai = Parameters.model_fields.keys(), CompletionsBody.model_fields.keys()
    for name in native - openai:
        assert name in refusal("/v1/completions", {"prompt": "a", name: 3})
    for name in openai - native - {"prompt", "stream", "stream_options", "priority"}:  # it changes no answer
        assert name in refusal("/generate", {"inputs": "a", "parameters": {name: 3}})


def test_a_refusal_names_the_dialects_own_field(refusal):
    for sent, ours in [
        ({"max_tokens": 5, "max_new_tokens": 6}, "max_new_tokens"),
        ({"stop_sequences": ["a"]}, "stop"),
        ({"logprobs": 0, "top_n_tokens": 1}, "top_n_tokens"),
    ]:
        assert f"use `{ours}`" in refusal("/generate", {"inputs": "a", "parameters": sent})
    for sent, ours in [({"max_new_tokens": 5}, "max_tokens"), ({"do_sample": False}, "temperature")]:
        assert f"use `{ours}`" in refusal("/v1/completions", {"prompt": "a", **sent})


def test_a_misspelt_or_nested_parameter_is_not_ignored(refusal):
    for stray, meant in [({"temprature": 0}, "temperature"), ({"topP": 0.5}, "top_p")]:
        assert f"`{meant}`" in refusal("/generate", {"inputs": "a", "parameters": stray})
        assert f"`{meant}`" in refusal("/v1/completions", {"prompt": "a", **stray})
    for wrapper in ("params", "sampling_params", "extra_body"):
        assert "`top_k` in `parameters`" in refusal("/generate", {"inputs": "a", wrapper: {"top_k": 5}})
    for wrapper in ("parameters", "extra_body"):
        assert "`top_k` beside `prompt`" in refusal("/v1/completions", {"prompt": "a", wrapper: {"top_k": 5}})


def test_what_changes_nothing_passes(client):
    both = {"num_beams": 1, "min_tokens": 0, "length_penalty": 1.0, "stop_sequences": [], "echo": False}
    both |= {"return_full_text": False, "details": False, "max_tokens": 2, "max_new_tokens": 2}
    both |= {"do_sample": False, "temperature": 0, "apply_chat_template": False, "user": "someone"}
    both |= {"metadata": {"seed": 1}, "options": {"wait_for_model": True}}
    for path, body in [
        (
            "/generate?api-version=1",
            {"inputs": "a", "parameters": both | {"include_stop_str_in_output": True}},
        ),
        ("/v1/completions", {"prompt": "a", "include_stop_str_in_output": False, **both}),
        ("/v1/completions", {"prompt": "a", "do_sample": True}),
    ]:
        response = client.post(path, json=body)
        assert response.status_code == 200, response.text


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_bodies_that_are_not_json_objects(refusal, path):
    assert "not valid JSON" in refusal(path, "", 400)
    assert "line 1 column 8" in refusal(path, '{"a": 1', 400)
    assert "NaN" in refusal(path, '{"temperature": NaN}', 400)
    assert "-Infinity" in refusal(path, '{"temperature": -Infinity}', 400)
    assert "UTF-8" in refusal(path, '{"inputs": "é"}'.encode("latin-1"), 400)
    assert "nested" in refusal(path, "[" * 90_000, 400)
    assert "digits" in refusal(path, '{"seed": ' + "9" * 5000 + "}", 400)
    assert "JSON object" in refusal(path, "[]")
    assert "100000 bytes" in refusal(path, " " * 100_001, 413)
    assert "100000 bytes" in refusal(path, iter([b" " * 60_000] * 2), 413)
    assert "Content-Type" in refusal(path, "{}", 415, headers={})
    assert "Content-Type" in refusal(path, "{}", 415, headers={"content-type": "text/plain"})
    crowded = {"inputs": "a", "prompt": "a"} | {f"f{number}": 1 for number in range(200)}
    assert "unknown fields" in refusal(path, crowded)


def test_a_number_too_large_for_a_double(refusal):
    assert "temperature" in refusal("/v1/completions", '{"prompt": "a", "temperature": 1e999}')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bodies_as_windows_saves_them(client, engine, tokenizer, encoding):
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    client.post("/generate", content='{"inputs": "é"}\r\n'.encode(encoding), headers=headers)
    assert list(engine.jobs[0].prompt) == tokenizer.encode("é")


names = sorted({*Parameters.model_fields, *CompletionsBody.model_fields, *FOREIGN})
strings = st.text(st.sampled_from("a/.@ \0\n\ud800世"), max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(fields=st.dictionaries(st.sampled_from(names) | strings, values, min_size=1, max_size=2))
def test_no_body_causes_a_server_error(client, fields):
    for path, body in [
        ("/generate", {"inputs": "a", "parameters": fields}),
        ("/", {"inputs": "a", **fields}),
        ("/v1/completions", {"prompt": "a", **fields}),
    ]:
        assert client.post(path, content=json.dumps(body), headers=JSON).status_code < 500
