"""huggingface_hub's `InferenceClient`."""

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient, errors

from lorikeet_router.errors import GenerationError, IncompleteError

from .common import COUNT, KEY, MESSAGES, PROMPT, SCHEMA, TOOLS, assert_pefts, assert_valid, settled

WRITER = {"adapter_id": "writer", "max_new_tokens": COUNT}


@pytest.fixture(params=[InferenceClient, AsyncInferenceClient], ids=["sync", "async"])
def connect(request):
    """An async client belongs to one event loop, so each call makes its own."""
    return lambda server, key="junk", **more: request.param(base_url=server.url, api_key=key, **more)


@pytest.fixture
def generate(connect, server):
    return lambda **options: settled(connect(server).text_generation(PROMPT, **options))


@pytest.fixture
def chat(connect, server):
    return lambda **options: settled(connect(server).chat_completion(MESSAGES, **options))


def test_text_plain_and_streamed(generate, story):
    assert generate(**WRITER) == "".join(generate(**WRITER, stream=True)) == story


def test_details(generate, judge, story):
    details = generate(**WRITER, details=True, decoder_input_details=True, top_n_tokens=2).details
    ids = [token.id for token in details.tokens]
    assert_pefts(judge, PROMPT, ids, [token.logprob for token in details.tokens])
    assert [top[0]["id"] for top in details.top_tokens] == ids
    events = generate(**WRITER, details=True, stream=True)
    assert [(event.index, event.token.id) for event in events] == list(enumerate(ids, start=1))
    assert (events[-1].generated_text, events[-1].details.input_length) == (story, len(details.prefill))


def test_a_line_separator_in_a_stream(generate):
    text = "a\u2028b\x85c"
    assert "".join(generate(grammar={"type": "regex", "value": text}, stream=True)) == f"{text}</s>"


def test_a_chat_plain_and_streamed(chat, reply):
    options = {"max_tokens": COUNT, "temperature": 0}
    answer = chat(model="writer", **options)
    *chunks, last = chat(model="writer", **options, stream=True, stream_options={"include_usage": True})
    assert answer.choices[0].message.content == reply != chat(**options).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
    assert last.usage.total_tokens == answer.usage.total_tokens


def test_schemas_and_tools(generate, chat):
    assert_valid(generate(grammar={"type": "json", "value": SCHEMA}))
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    assert_valid(chat(response_format=wanted).choices[0].message.content)
    named = {"type": "function", "function": {"name": "row_to"}}
    (call,) = chat(tools=TOOLS, tool_choice=named, seed=1).choices[0].message.tool_calls
    assert_valid(call.function.arguments)
    deltas = [chunk.choices[0].delta for chunk in chat(tools=TOOLS, tool_choice=named, seed=1, stream=True)]
    parts = [part.function.arguments for delta in deltas for part in delta.tool_calls or []]
    assert "".join(parts) == call.function.arguments


def test_health_and_info(connect, server):
    assert settled(connect(server, provider="hf-inference").health_check())
    assert settled(connect(server, provider="hf-inference").get_endpoint_info())["max_total_tokens"] == 2048


@pytest.mark.parametrize("stream", [False, True])
def test_refusals(generate, chat, stream):
    with pytest.raises(errors.ValidationError, match="at most 2048 tokens"):
        generate(max_new_tokens=3000, stream=stream)
    with pytest.raises(errors.GenerationError, match="nobody"):
        generate(adapter_id="nobody", stream=stream)
    with pytest.raises(errors.HfHubHTTPError, match="at most 2048 tokens"):
        chat(max_tokens=3000, stream=stream)
    with pytest.raises(errors.HfHubHTTPError, match=r"(?s)404.*nobody"):
        chat(model="nobody", stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_key_and_overload(connect, strict, occupied, stream):
    def ask(key):
        return settled(connect(strict, key).text_generation(PROMPT, **WRITER, stream=stream))

    with pytest.raises(errors.UnknownError, match="Unauthorized"):
        ask("junk")
    with occupied(), pytest.raises(errors.OverloadedError):
        ask(KEY)
    assert ask(KEY)


@pytest.mark.parametrize("stream", [False, True])
def test_failures_after_the_first_tokens(connect, scripted, stream):
    for failure, raised in [
        (GenerationError, errors.GenerationError),
        (IncompleteError, errors.IncompleteGenerationError),
    ]:
        scripted.engine.ending = failure("it broke")
        with pytest.raises(raised, match="it broke"):
            settled(connect(scripted).text_generation(PROMPT, stream=stream))
        with pytest.raises(raised if stream else errors.HfHubHTTPError, match="it broke"):
            settled(connect(scripted).chat_completion(MESSAGES, stream=stream))
