"""vLLM's fields about the prompt and the answer's text, and its tokenizer routes."""

import pytest
from tokenizers import processors

from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.http_app import events
from tests.support.tiny_tokenizers import END, KINDS, USER, write_tokenizer

TEXT = "the hello the"
BODIES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
}
both_routes = pytest.mark.parametrize("path", BODIES)


@pytest.fixture
def backend(tmp_path, request):
    """A tokenizer that starts each text with USER, as others do with BOS."""
    backend = write_tokenizer(tmp_path / "framed", getattr(request, "param", "byte-level"))
    start = (USER, backend.token_to_id(USER))
    backend.post_processor = processors.TemplateProcessing(single=f"{USER} $A", special_tokens=[start])
    backend.save(str(tmp_path / "framed/tokenizer.json"))
    return backend


@pytest.fixture
def client(client_with, backend, tmp_path):
    with client_with(
        Tokenizer.load(tmp_path / "framed", chat_template="{{ messages[0].content }}")
    ) as client:
        yield client


def ask(client, path, **fields):
    response = client.post(path, json=BODIES[path] | {"max_tokens": 3} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def text_of(reply):
    (choice,) = reply["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@both_routes
@pytest.mark.parametrize("wanted", [None, True, False])
def test_add_special_tokens_holds_for_generating_and_tokenizing(client, engine, backend, path, wanted):
    ask(client, path, add_special_tokens=wanted)
    expected = backend.encode(TEXT, add_special_tokens="chat" not in path if wanted is None else wanted)
    assert list(engine.jobs[0].prompt) == expected.ids
    reply = client.post(
        "/tokenize", json=BODIES[path] | {"add_special_tokens": wanted, "return_token_strs": True}
    )
    assert reply.json() == {
        "count": len(expected.ids),
        "max_model_len": 64,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }


@pytest.mark.parametrize("backend", KINDS, indirect=True)
def test_detokenize_equals_the_tokenizers_decode(client, backend):
    for ids in ([], backend.encode(f"the 世界{END} hello").ids, backend.encode(TEXT).ids[1:]):
        reply = client.post("/detokenize", json={"model": "org/base", "tokens": ids})
        assert reply.json() == {"prompt": backend.decode(ids, skip_special_tokens=False)}
    assert "token id 1000" in client.post("/detokenize", json={"tokens": [1000]}).text
    assert client.post("/detokenize", json={"tokens": [1], "model": "nobody"}).status_code == 424


@pytest.mark.parametrize(("kept", "length", "expected"), [(2, 70, 2), (-1, 70, 44), (-1, 9, 9), (64, 9, 9)])
def test_truncate_prompt_tokens_keeps_the_end(client, engine, kept, length, expected):
    ask(client, "/v1/completions", prompt=list(range(length)), truncate_prompt_tokens=kept, max_tokens=20)
    assert engine.jobs[0].prompt == tuple(range(length - expected, length))


@both_routes
def test_special_tokens_and_stops_may_stay_in_the_text(client, engine, backend, path):
    engine.script = backend.encode(f"the{USER} hello{END}", add_special_tokens=False).ids
    texts = [
        text_of(ask(client, path, max_tokens=9, **fields))
        for fields in (
            {},
            {"skip_special_tokens": False},
            {"stop": "ll"},
            {"stop": "ll", "include_stop_str_in_output": True},
        )
    ]
    assert texts == ["the hello", f"the{USER} hello", "the he", "the hell"]


def test_prompt_logprobs_have_their_own_count_of_top_tokens(client, backend):
    fields = {"prompt": [70, 71], "prompt_logprobs": 2, "logprobs": 0, "return_tokens_as_token_ids": True}
    for choice in ask(client, "/v1/completions", n=2, max_tokens=1, **fields)["choices"]:
        assert choice["prompt_logprobs"] == [
            None,
            {
                "71": {"logprob": -0.25, "rank": 1, "decoded_token": backend.decode([71])},
                "72": {"logprob": -1.25, "rank": 2, "decoded_token": backend.decode([72])},
            },
        ]
        assert choice["logprobs"]["top_logprobs"] == [{"token_id:70": -0.5}]
    refusal = client.post("/v1/completions", json={"prompt": "a", "prompt_logprobs": 6})
    assert refusal.status_code == 422 and "prompt_logprobs" in refusal.text


def test_a_chat_has_prompt_logprobs_beside_its_choices(client):
    path, fields = "/v1/chat/completions", {"prompt_logprobs": 0, "logprobs": True, "top_logprobs": 2}
    reply = ask(client, path, return_tokens_as_token_ids=True, **fields)
    assert [each and [one["rank"] for one in each.values()] for each in reply["prompt_logprobs"]] == [
        None,
        [1],
        [2],
    ]
    entry = reply["choices"][0]["logprobs"]["content"][0]
    assert [each["token"] for each in (entry, *entry["top_logprobs"])] == ["token_id:70"] * 2 + [
        "token_id:71"
    ]
    chunks = events(client.post(path, json=BODIES[path] | fields | {"stream": True, "max_tokens": 2}))
    assert [chunk.get("prompt_logprobs") for chunk in chunks[:-1]] == [reply["prompt_logprobs"], None]


def test_embeddings_take_the_prompts_fields_too(client, engine, backend):
    for fields in ({"add_special_tokens": False}, {"truncate_prompt_tokens": 2}):
        client.post("/v1/embeddings", json={"input": TEXT} | fields).raise_for_status()
    ids = tuple(backend.encode(TEXT).ids)
    assert [job.prompt for job, _ in engine.pooled] == [ids[1:], ids[-2:]]
