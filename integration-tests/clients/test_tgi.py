"""The package `text-generation`."""

import re

import pytest
import text_generation
from text_generation import errors
from text_generation.types import Grammar

from lorikeet_router.errors import GenerationError, IncompleteError

from ..support.server import PATIENCE
from .common import (
    CHAT_PROMPT,
    COUNT,
    KEY,
    MESSAGES,
    PROMPT,
    SCHEMA,
    TOOLS,
    assert_pefts,
    assert_valid,
    settled,
)

# It calls pydantic's `dict`.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


@pytest.fixture(params=[text_generation.Client, text_generation.AsyncClient], ids=["sync", "async"])
def connect(request):
    return lambda server, **options: request.param(server.url, timeout=PATIENCE, **options)


@pytest.fixture
def client(connect, server):
    """It has no way to name an adapter, so the base model answers."""
    return connect(server)


@pytest.fixture(params=["generate", "generate_stream", "chat"])
def ask(request):
    def ask(client, tokens=COUNT):
        if request.param == "chat":
            return settled(client.chat(MESSAGES, max_tokens=tokens, temperature=0))
        return settled(getattr(client, request.param)(PROMPT, max_new_tokens=tokens))

    return ask


def test_an_answer_and_its_details(client, judge):
    answer = settled(client.generate(PROMPT, decoder_input_details=True, top_n_tokens=3))
    details, ids = answer.details, [token.id for token in answer.details.tokens]
    assert answer.generated_text == judge.greedy_text(PROMPT, "__base__", 20)
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert_pefts(judge, PROMPT, ids, [token.logprob for token in details.tokens], adapter=None)
    likeliest = judge.logprobs(PROMPT, ids, None).topk(3).indices.tolist()
    assert [[token.id for token in top] for top in details.top_tokens] == likeliest


def test_a_stream(client, judge):
    events = settled(client.generate_stream(PROMPT, max_new_tokens=COUNT, top_n_tokens=2))
    expected = judge.greedy_text(PROMPT, "__base__", COUNT)
    assert "".join(event.token.text for event in events) == events[-1].generated_text == expected
    assert events[-1].details.finish_reason == "length"
    assert {len(event.top_tokens) for event in events} == {2}


def test_best_of(client):
    details = settled(client.generate(PROMPT, do_sample=True, best_of=2, top_n_tokens=1)).details
    (loser,) = details.best_of_sequences
    assert loser.seed != details.seed and len(loser.top_tokens) == loser.generated_tokens


def test_grammars(client):
    def under(**grammar):
        return settled(client.generate(PROMPT, max_new_tokens=99, grammar=Grammar(**grammar))).generated_text

    assert_valid(under(type="json", value=SCHEMA))
    assert re.fullmatch(r"\d{4}", under(type="regex", value=r"\d{4}"))


def test_a_chat_plain_and_streamed(client, judge):
    options = {"max_tokens": COUNT, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    (choice,) = settled(client.chat(MESSAGES, **options)).choices
    parts = [chunk.choices[0] for chunk in settled(client.chat(MESSAGES, **options, stream=True))]
    assert choice.message.content == judge.greedy_text(CHAT_PROMPT, "__base__", COUNT)
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [part.logprobs["content"][0] for part in parts] == choice.logprobs["content"]
    assert parts[-1].finish_reason == choice.finish_reason == "length"


def test_a_tool_call_plain_and_streamed(client):
    options = {"tools": TOOLS, "tool_choice": "row_to", "seed": 1}
    (call,) = settled(client.chat(MESSAGES, **options)).choices[0].message.tool_calls
    assert_valid(call["function"]["arguments"])
    deltas = [chunk.choices[0].delta for chunk in settled(client.chat(MESSAGES, **options, stream=True))]
    parts = [delta.tool_calls.function for delta in deltas if delta.tool_calls]
    assert {"name": parts[0].name, "arguments": "".join(one.arguments for one in parts)} == call["function"]


def test_a_refusal(ask, client):
    with pytest.raises(errors.ValidationError, match="at most 2048 tokens"):
        ask(client, 3000)


def test_a_streamed_chats_refusal_is_not_an_empty_answer(server):
    """It never looks at the status there. On an error event, its sync client trips over its own `status`."""
    options = {"max_tokens": 3000, "stream": True}
    with pytest.raises(errors.ValidationError, match="at most 2048 tokens"):
        settled(text_generation.AsyncClient(server.url).chat(MESSAGES, **options))
    with pytest.raises(AttributeError, match="status"):
        settled(text_generation.Client(server.url).chat(MESSAGES, **options))


def test_the_key_and_overload(ask, connect, strict, occupied):
    with pytest.raises(errors.UnknownError, match="Unauthorized"):
        ask(connect(strict))
    client = connect(strict, headers={"Authorization": f"Bearer {KEY}"})
    with occupied(), pytest.raises(errors.OverloadedError):
        ask(client)
    assert ask(client)


def test_failures_after_the_first_tokens(ask, connect, scripted):
    for failure, raised in [
        (GenerationError, errors.GenerationError),
        (IncompleteError, errors.IncompleteGenerationError),
    ]:
        scripted.engine.ending = failure("it broke")
        with pytest.raises(raised, match="it broke"):
            ask(connect(scripted), 50)
