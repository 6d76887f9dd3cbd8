"""The package `anthropic`."""

import json

import anthropic
import pytest

from lorikeet_router.errors import GenerationError

from .common import COUNT, KEY, MESSAGES, SCHEMA, THOUGHTFUL_CALL, Place, assert_valid, assert_well_typed

WRITER = {"model": "writer", "max_tokens": COUNT, "messages": MESSAGES, "extra_body": {"temperature": 0}}


def connect(server, key="junk"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def test_a_message_plain_streamed_and_counted(server, reply):
    messages = connect(server).messages
    message = messages.create(**WRITER)
    assert_well_typed(message, *messages.create(**WRITER, stream=True))
    assert (message.content[0].text, message.stop_reason) == (reply, "max_tokens")
    with messages.stream(**WRITER) as stream:
        assert "".join(stream.text_stream) == stream.get_final_text() == reply
    counted = messages.count_tokens(model="writer", messages=MESSAGES).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_parse_and_a_forced_call(server):
    messages, asked = connect(server).messages, WRITER | {"max_tokens": 200}
    assert isinstance(messages.parse(**asked, output_format=Place).parsed_output, Place)
    tools = [{"name": "row_to", "input_schema": SCHEMA}]
    with messages.stream(**asked, tools=tools, tool_choice={"type": "tool", "name": "row_to"}) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert_valid(json.dumps(message.content[0].input))


def test_thoughts_and_calls_go_back_as_they_came(thinker):
    thinker.says(THOUGHTFUL_CALL)
    messages = connect(thinker).messages
    asked = {"model": "qwen3", "max_tokens": 2000, "tools": [{"name": "row_to", "input_schema": SCHEMA}]}
    with messages.stream(
        **asked, messages=MESSAGES, thinking={"type": "enabled", "budget_tokens": 1024}
    ) as stream:
        thought, call = content = stream.get_final_message().content
    assert (thought.thinking, call.input) == ("By boat.", {"city": "Oslo", "far": True})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "arrived"}
    turns = [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    assert_well_typed(messages.create(**asked, messages=MESSAGES + turns))
    assert all(text in thinker.prompt for text in ("By boat.", '"Oslo"', "arrived"))


def test_each_error_has_its_exception(server, strict, scripted):
    assert connect(strict, KEY).messages.create(**WRITER).content
    with pytest.raises(anthropic.AuthenticationError):
        connect(strict).messages.create(**WRITER)
    with pytest.raises(anthropic.NotFoundError):
        connect(server).messages.create(**WRITER | {"model": "nobody"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        connect(server).messages.create(**WRITER, system="row " * 3000)
    scripted.engine.ending = GenerationError("the shard died")
    with pytest.raises(anthropic.APIStatusError, match="the shard died"):
        list(connect(scripted).messages.create(**WRITER | {"model": ""}, stream=True))
