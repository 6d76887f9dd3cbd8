"""The Responses API, through the packages `openai` and `openai-agents`."""

import asyncio

import agents
import openai
import pytest

from lorikeet_router.errors import GenerationError

from .common import COUNT, MESSAGES, THOUGHTFUL_CALL, Place, assert_well_typed

WRITER = {"model": "writer", "max_output_tokens": COUNT, "temperature": 0, "input": MESSAGES[0]["content"]}


def connect(server, kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key="junk", max_retries=0)


def test_a_response_plain_and_streamed(server, reply):
    responses = connect(server).responses
    response = responses.create(**WRITER, top_logprobs=2)
    events = list(responses.create(**WRITER, top_logprobs=2, stream=True))
    assert_well_typed(response, *events)
    assert (response.output_text, response.status, response.usage.output_tokens) == (
        reply,
        "incomplete",
        COUNT,
    )
    assert "".join(one.delta for one in events if one.type == "response.output_text.delta") == reply
    assert events[-1].response.output_text == reply


def test_parse_plain_and_streamed(server):
    responses, asked = connect(server).responses, WRITER | {"max_output_tokens": 200}
    place = responses.parse(**asked, text_format=Place).output_parsed
    assert isinstance(place, Place)
    with responses.stream(**asked, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == place
    tools = [openai.pydantic_function_tool(Place)]
    choice = {"type": "function", "name": "Place"}
    (call,) = responses.parse(**asked, tools=tools, tool_choice=choice).output
    assert isinstance(call.parsed_arguments, Place)


def test_state_is_refused_and_a_failed_stream_raises(scripted):
    with pytest.raises(openai.UnprocessableEntityError, match="previous_response_id"):
        connect(scripted).responses.create(input="Hi", previous_response_id="resp_1")
    scripted.engine.ending = GenerationError("the shard died")
    with pytest.raises(openai.APIError, match="the shard died"):
        list(connect(scripted).responses.create(input="Hi", stream=True))


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_its_tool_and_answers(thinker, streams):
    @agents.function_tool
    def row_to(city: str, far: bool) -> str:
        thinker.says("<think>Done.</think>\n\nShe is there.")
        return f"arrived in {city}"

    async def run():
        model = agents.OpenAIResponsesModel("qwen3", connect(thinker, openai.AsyncOpenAI))
        agent = agents.Agent(name="keeper", instructions="Row.", model=model, tools=[row_to])
        if not streams:
            return await agents.Runner.run(agent, "Where?")
        result = agents.Runner.run_streamed(agent, "Where?")
        events = [event async for event in result.stream_events()]
        assert_well_typed(*(event.data for event in events if event.type == "raw_response_event"))
        return result

    thinker.says(THOUGHTFUL_CALL)
    assert asyncio.run(run()).final_output == "She is there."
    assert all(text in thinker.prompt for text in ("Row.", "By boat.", "arrived in Oslo"))
