"""The package `openai`."""

from typing import Literal

import openai
import pydantic
import pytest

from lorikeet_router.errors import GenerationError, IncompleteError

from .common import (
    COUNT,
    KEY,
    MESSAGES,
    PROMPT,
    TOOLS,
    assert_pefts,
    assert_valid,
    assert_well_typed,
    settled,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # of `completions`
WRITER = {"model": "writer", "max_tokens": COUNT, "temperature": 0}


class Boat(pydantic.BaseModel):
    kind: Literal["skiff", "dory"]
    oars: int = pydantic.Field(ge=1, le=8)


class Trip(pydantic.BaseModel):
    boat: Boat = pydantic.Field(description="What she rows.")
    far: bool | None = None


@pytest.fixture(params=[openai.OpenAI, openai.AsyncOpenAI], ids=["sync", "async"])
def connect(request):
    """An async client belongs to one event loop, so each call makes its own."""
    return lambda server, key="junk": request.param(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def chat(connect, server):
    return lambda **options: settled(connect(server).chat.completions.create(messages=MESSAGES, **options))


@pytest.fixture
def complete(connect, server):
    return lambda **options: settled(connect(server).completions.create(prompt=PROMPT, **options))


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="junk", max_retries=0) as client:
        yield client


def test_a_chat_plain_and_streamed(chat, reply):
    options = WRITER | {"logprobs": True, "top_logprobs": 2}
    answer = chat(**options)
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    assert_well_typed(answer, *chunks, last)
    (choice,), parts = answer.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == choice.message.content == reply
    assert [part.logprobs.content[0] for part in parts] == choice.logprobs.content
    assert (answer.model, choice.finish_reason, last.usage.completion_tokens) == ("writer", "length", COUNT)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_a_completion_plain_and_streamed(complete, judge, story):
    answer = complete(**WRITER, logprobs=1, extra_body={"return_token_ids": True})
    assert_well_typed(answer)
    (choice,) = answer.choices
    assert_pefts(judge, PROMPT, choice.token_ids, choice.logprobs.token_logprobs)
    assert choice.text == story
    assert (
        "".join(one.choices[0].text for one in complete(**WRITER, echo=True, stream=True)) == PROMPT + story
    )


def test_several_choices_under_a_bias(complete, server):
    (token,) = server.post("/tokenize", {"inputs": "!"}).json()
    choices = complete(model="toy", n=3, max_tokens=2, logit_bias={str(token["id"]): 100}).choices
    assert [(choice.index, choice.text) for choice in choices] == [(0, "!!"), (1, "!!"), (2, "!!")]


def test_parsing_into_a_class(connect, server):
    answer = settled(
        connect(server).chat.completions.parse(model="writer", messages=MESSAGES, response_format=Trip)
    )
    assert isinstance(answer.choices[0].message.parsed, Trip)


def test_the_stream_helper_puts_calls_together_and_they_can_be_sent_back(client):
    tools = [openai.pydantic_function_tool(Trip)]
    options = {"model": "writer", "tools": tools, "parallel_tool_calls": False}
    with client.chat.completions.stream(messages=MESSAGES, tool_choice="required", n=2, **options) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.finish_reason, choice.message.role) for choice in choices] == [
        ("tool_calls", "assistant")
    ] * 2
    (call,) = choices[1].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)
    history = [*MESSAGES, choices[1].message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    after = client.chat.completions.create(messages=history, **options, tool_choice="none", max_tokens=1)
    assert after.choices[0].finish_reason == "length"


def test_a_named_tool(chat):
    options = {
        "model": "toy",
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "row_to"}},
    }
    answer = chat(**options)
    assert_well_typed(answer, *chat(**options, stream=True))
    assert_valid(answer.choices[0].message.tool_calls[0].function.arguments)


def test_embeddings(connect, server):
    answer = settled(connect(server).embeddings.create(model="writer", input=[PROMPT, "Why?"]))  # in base64
    plain = server.post("/v1/embeddings", {"model": "writer", "input": [PROMPT, "Why?"]}).json()
    assert_well_typed(answer)
    assert [one.embedding for one in answer.data] == [one["embedding"] for one in plain["data"]]


def test_models(client):
    assert_well_typed(*(models := list(client.models.list())))
    assert (models[0].id, client.models.retrieve("writer").parent) == ("toy", "toy")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("no/body")


@pytest.mark.parametrize("stream", [False, True])
def test_refusals(chat, complete, stream):
    for ask, options, status, kind in [
        (chat, {"model": "nobody"}, 404, "not_found"),
        (chat, {"model": "refused"}, 424, "generation"),
        (chat, {"model": "toy", "max_tokens": 3000}, 422, "validation"),
        (chat, {"model": "toy", "tool_choice": "required"}, 422, "tool_error"),
        (complete, {"model": "toy", "suffix": "."}, 422, "suffix not supported"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            ask(**options, stream=stream)
        assert (caught.value.status_code, caught.value.type) == (status, kind)


@pytest.mark.parametrize("stream", [False, True])
def test_the_key_and_overload(connect, strict, occupied, stream):
    def ask(key):
        return settled(
            connect(strict, key).chat.completions.create(messages=MESSAGES, **WRITER, stream=stream)
        )

    with pytest.raises(openai.AuthenticationError):
        ask("junk")
    with occupied(), pytest.raises(openai.RateLimitError):
        ask(KEY)
    assert ask(KEY)


@pytest.mark.parametrize("stream", [False, True])
def test_failures_after_the_first_tokens(connect, scripted, stream):
    for failure, kind in [(GenerationError, "generation"), (IncompleteError, "incomplete_generation")]:
        scripted.engine.ending = failure("it broke")
        with pytest.raises(openai.APIError, match="it broke") as caught:
            settled(connect(scripted).chat.completions.create(model="", messages=MESSAGES, stream=stream))
        assert caught.value.type == kind
