"""Stop strings that special tokens spell."""

import pytest

from tests.support.http_app import events
from tests.support.tiny_tokenizers import END, USER


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [(USER, "hello", 2), ("|user", "hello", 2), (f"lo{USER}", "hel", 2), (f"{USER} wor", "hello", 3)],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_special_token_ends_the_answer(client, engine, tokenizer, stop, text, tokens, stream):
    engine.script = tokenizer.encode(f"hello{USER} world")
    body = {"prompt": "a", "max_tokens": 9, "stop": [stop], "stream": stream}
    response = client.post("/v1/completions", json=body)
    choices = [one["choices"][0] for one in (events(response)[:-1] if stream else [response.json()])]
    assert ("".join(one["text"] for one in choices), choices[-1]["finish_reason"]) == (text, "stop")
    assert engine.streams[0].sent == tokens


@pytest.mark.parametrize(
    ("stop", "ignore_eos", "reason"),
    [(USER, False, "stop_sequence"), (END, False, "eos_token"), (END, True, "stop_sequence")],
)
def test_the_native_finish_reason(client, engine, tokenizer, stop, ignore_eos, reason):
    engine.script = tokenizer.encode(f"hello{stop} world")
    parameters = {"stop": [stop], "ignore_eos": ignore_eos, "max_new_tokens": 9, "details": True}
    result = client.post("/generate", json={"inputs": "a", "parameters": parameters}).json()
    assert (result["generated_text"], result["details"]["finish_reason"]) == ("hello", reason)
