import json
import re

from tokenizers import processors

from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.text.windows import WINDOW
from tests.support.tiny_tokenizers import END, USER, write_tokenizer

TEMPLATE = "{% for message in messages %}" + USER + "{{ message.content }}{% endfor %}"


def ids(tokens):
    return [token["id"] for token in tokens]


def test_offsets_count_characters(client, tokenizer):
    text = "héllo 世界 🦜 the"
    tokens = client.post("/tokenize", json={"inputs": text}).json()
    assert ids(tokens) == tokenizer.encode(text)
    assert [token["text"] for token in tokens] == ["héllo", " 世界", " 🦜", " the"]
    assert tokens[-1] == {"id": tokens[-1]["id"], "text": " the", "piece": "Ġthe", "start": 10, "stop": 14}


def test_a_text_over_the_limit_is_counted_and_truncate_holds(client, engine):
    body = {"inputs": "the" + " fox" * 5000}
    assert len(client.post("/tokenize", json=body).json()) == 5001
    tokens = client.post("/tokenize", json=body | {"parameters": {"truncate": 2}}).json()
    assert [token["stop"] for token in tokens] == [19999, 20003]
    assert client.post("/tokenize", json=body | {"parameters": {"adapter_id": "nobody"}}).status_code == 424
    assert engine.jobs == []


def test_the_tokens_are_those_that_generation_gets(client_with, engine, tmp_path):
    backend = write_tokenizer(tmp_path / "framed")
    start = backend.token_to_id(USER)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{USER} $A", special_tokens=[(USER, start)]
    )
    backend.save(str(tmp_path / "framed" / "tokenizer.json"))
    client = client_with(tokenizer=Tokenizer.load(tmp_path / "framed", chat_template=TEMPLATE))
    messages = [{"role": "user", "content": "the fox"}]

    for body in [
        {"inputs": "the fox"},
        {"inputs": json.dumps(messages), "parameters": {"apply_chat_template": True}},
    ]:
        client.post("/generate", json=body)
        assert ids(client.post("/tokenize", json=body).json()) == list(engine.jobs[-1].prompt)
        assert engine.jobs[-1].prompt.count(start) == 1
    bare = client.post("/tokenize", json={"inputs": "the fox", "add_special_tokens": False}).json()
    assert ids(bare) == list(engine.jobs[0].prompt[1:])

    chat = client.post("/chat_tokenize", json={"messages": messages}).json()
    assert chat["templated_text"] == f"{USER}the fox"
    assert ids(chat["tokenize_response"]) == list(engine.jobs[-1].prompt)


def test_a_huge_prompt_is_refused_after_its_first_window_or_truncated(client_with, engine, tokenizer):
    client, text = client_with(payload_limit=10**6), "the quick brown fox " * 5000
    error = client.post("/generate", json={"inputs": text}).json()["error"]
    assert int(re.search(r"at most 50 tokens, .* the first (\d+) of its 100000", error)[1]) <= WINDOW
    assert client.post("/generate", json={"inputs": text, "parameters": {"truncate": 9}}).status_code == 200
    assert list(engine.jobs[0].prompt) == tokenizer.encode(text)[-9:]


def test_an_adapter_that_renamed_its_tokens_is_served_with_the_new_names(client, engine, tokenizer, pirate):
    text = (tokenizer.origin.folder / "tokenizer.json").read_text()
    (pirate / "tokenizer.json").write_text(text.replace(END, "<|im_end|>").replace(USER, "<|im_start|>"))
    (pirate / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (pirate / "chat_template.jinja").write_text("<|im_start|>{{ messages[0].content }}{{ eos_token }}")
    start, the, end = map(tokenizer.id_of, (USER, "the", END))
    body = {"model": "pirate", "messages": [{"role": "user", "content": "the"}], "logprobs": True}

    tokens = client.post("/chat_tokenize", json=body).json()["tokenize_response"]
    assert [(one["id"], one["piece"]) for one in tokens] == [
        (start, "<|im_start|>"),
        (the, "the"),
        (end, "<|im_end|>"),
    ]
    engine.script = [the, start, the, end]
    for stop, content in [([], "thethe"), ([USER], "thethe"), (["<|im_start|>"], "the")]:
        (choice,) = client.post("/v1/chat/completions", json=body | {"stop": stop}).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (content, "stop")
        assert engine.jobs[-1].prompt == (start, the, end)
