import json

import pytest
from tokenizers.processors import TemplateProcessing

from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.http_app import events
from tests.support.tiny_tokenizers import END, USER, write_tokenizer

TEMPLATE = (
    "{{ '<|user|>' }}{% for m in messages %}{{ m.role[0] }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ mood }}{{ raise_exception('no shouting') if messages[-1].content is upper }}"
    "{% if add_generation_prompt %}a{% endif %}"
)
ASK = {"role": "user", "content": "the"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Like Llama's, it starts every prompt with the token that its template writes too."""
    folder = tmp_path_factory.mktemp("model")
    backend = write_tokenizer(folder, "sentencepiece")
    start = [(USER, backend.token_to_id(USER))]
    backend.post_processor = TemplateProcessing(single=f"{USER} $A", special_tokens=start)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder, chat_template=TEMPLATE)


def post(client, *messages, **fields):
    return client.post("/v1/chat/completions", json={"messages": messages or [ASK], **fields})


def prompt_of(tokenizer, text):
    """With one start token."""
    return tuple(tokenizer.encode(text))


def test_a_chat_with_an_adapter(client, engine, tokenizer, pirate):
    engine.script = tokenizer.encode(f"the hell{END}", add_special_tokens=False)
    response = post(client, model="pirate")
    reply, (job,) = response.json(), engine.jobs
    assert job.prompt == prompt_of(tokenizer, f"u the{END}a")
    assert job.adapter.version == response.headers["x-adapter-version"]
    assert (reply["id"][:9], reply["object"], reply["model"]) == ("chatcmpl-", "chat.completion", "pirate")
    message = {"role": "assistant", "content": "the hell", "tool_calls": None}  # no space in front
    assert reply["choices"] == [
        {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop", "stop_reason": None}
    ]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(job.prompt), 4)
    assert (response.headers["x-adapter-id"], response.headers["x-compute-characters"]) == ("pirate", "3")


@pytest.mark.parametrize(("model", "roles"), [("", 1), ("tgi", 3)])
def test_a_stream(client, engine, tokenizer, model, roles):
    engine.script = tokenizer.encode("the hell", add_special_tokens=False)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = events(post(client, model=model, stop="ll", **options))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["delta"]["content"] for choice in choices] == ["the", " he", ""]
    assert [choice["finish_reason"] for choice in choices] == [None, None, "stop"]
    assert ["role" in choice["delta"] for choice in choices] == [True] * roles + [False] * (3 - roles)
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")


def test_parameters_and_logprobs(client, engine, tokenizer):
    engine.script = [tokenizer.id_of("<0xC3>"), tokenizer.id_of("<0xA9>"), tokenizer.id_of(END)]
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "presence_penalty": 1, "seed": 3}
    fields = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 4, **sampling}
    (choice,) = post(client, **fields).json()["choices"]
    assert (engine.jobs[0].sampling, engine.jobs[0].max_new_tokens) == (
        SamplingParams(top_n=2, **sampling),
        4,
    )
    first, _, last = content = choice["logprobs"]["content"]
    chosen = {"token": r"bytes:\xc3", "logprob": -0.5, "bytes": [0xC3]}
    other = {"token": r"bytes:\xc4", "logprob": -1.5, "bytes": [0xC4]}
    assert first == chosen | {"top_logprobs": [chosen, other]}
    assert (choice["message"]["content"], last["token"], last["bytes"]) == ("é", END, None)
    *chunks, _ = events(post(client, stream=True, **fields))
    assert [one for chunk in chunks for one in chunk["choices"][0]["logprobs"]["content"]] == content


def test_what_reaches_the_template(client, engine, tokenizer):
    parts = {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}
    echoed = {"role": "assistant", "content": "c", "tool_calls": [], "refusal": None}
    harmless = {"n": 1, "tools": [], "tool_choice": "auto", "add_special_tokens": False, "user": "someone"}
    post(client, parts, echoed, add_generation_prompt=False, chat_template_kwargs={"mood": "z"}, **harmless)
    assert engine.jobs[0].prompt == prompt_of(tokenizer, f"s a\nb{END}a c{END}z")


def test_what_is_not_supported_is_refused_by_name(client, engine):
    tool = {"type": "function", "function": {"name": "f"}}
    fields = {"tool_choice": "required", "functions": [{}], "best_of": 2, "guideline": "Be kind."}
    fields |= {"prompt": "a"}
    fields |= {
        "chat_template": "x",
        "top_logprobs": 1,
        "logprobs": 2,
        "echo": True,
    }
    bodies = {name: {name: value} for name, value in fields.items()}
    bodies["tools"] = {"chat_template_kwargs": {"tools": [tool]}}
    for name, messages in {
        "messages": [],
        "messages.0": ["hello"],
        "messages.1.role": [ASK, {"role": "function", "content": "a"}],
        "messages.0.role": [{"role": ["user"], "content": "a"}],
        "messages.0.tool_calls": [{"role": "assistant", "tool_calls": tool}],
        "messages.0.content": [{"role": "user"}],
        "messages.0.content.0": [{"role": "user", "content": [{"type": "image_url"}]}],
    }.items():
        bodies[name] = {"messages": messages}
    for name, body in bodies.items():
        response = post(client, **body)
        assert response.status_code == 422, name
        assert f"`{name}`" in response.json()["error"]["message"]
    assert engine.jobs == []


def test_failures_have_their_status(client):
    refused = post(client, {"role": "user", "content": "HEY"}, stream=True)
    assert (refused.status_code, refused.json()["error_type"]) == (422, "template_error")
    assert "no shouting" in refused.json()["error"]["message"]
    assert "at most 50 tokens" in post(client, *[ASK] * 20).text
    assert post(client, model="org/nobody").status_code == 404
    half = json.dumps({"messages": [{"role": "user", "content": "\ud83d"}]})
    response = client.post("/v1/chat/completions", content=half, headers={"content-type": "application/json"})
    assert (response.status_code, "surrogate" in response.text) == (422, True)


def test_lorax_applies_the_template_on_request(client, engine, tokenizer):
    def generate(inputs):
        parameters = {"apply_chat_template": True, "max_new_tokens": 1}
        return client.post("/generate", json={"inputs": inputs, "parameters": parameters})

    generate("the")
    generate(json.dumps([ASK]))
    assert [job.prompt for job in engine.jobs] == [prompt_of(tokenizer, f"u the{END}a")] * 2
    assert "is not valid JSON" in generate(json.dumps([ASK])[:-1]).json()["error"]


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("completions", {"prompt": "the"}),
        ("chat/completions", {"messages": [ASK]}),
    ],
)
def test_templated_chunks_equal_those_that_are_encoded_whole(client, engine, tokenizer, path, prompt):
    engine.script = tokenizer.encode('hello "world"\0\\\n\u2028é the fox')

    def chunks(**options):
        body = prompt | {"stream": True, "stream_options": options, "max_tokens": len(engine.script)}
        *found, _ = events(client.post(f"/v1/{path}", json=body))
        return [chunk | {"id": "", "created": 0, "usage": None} for chunk in found]

    templated = chunks()
    assert len(templated) == len(engine.script)
    assert templated == chunks(continuous_usage_stats=True)
