import itertools
import json

import pytest

from lorikeet_router.errors import GenerationError
from tests.support.http_app import events
from tests.support.thinking import CALL, CITY, OSLO, thinking_server

WEATHER = {"type": "function", "name": "weather", "description": "Rain?", "parameters": CITY, "strict": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with thinking_server(tmp_path_factory.mktemp("server")) as server:
        yield server


def post(server, **fields):
    return server.client.post("/v1/responses", json={"model": "qwen3", "input": "Well?"} | fields)


def answer(server, says, **fields):
    server.says(says)
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_reply_has_thoughts_text_and_calls_as_items(server):
    reply = answer(server, f"<think>Hm.</think>\n\nI'll look.\n{CALL}", tools=[WEATHER])
    thought, message, call = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert message["content"][0]["text"] == "I'll look."
    assert (call["name"], call["arguments"], reply["status"]) == ("weather", OSLO, "completed")
    usage = reply["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (
        len(server.job.prompt),
        len(server.engine.script),
    )
    assert usage["output_tokens_details"] == {"reasoning_tokens": 5}

    sent = events(post(server, tools=[WEATHER], stream=True))
    assert [one["sequence_number"] for one in sent] == list(range(len(sent)))

    def item(kind):
        parts = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *(parts[1:3] if "call" in kind else parts), "output_item.done"]

    assert [kind.removeprefix("response.") for kind, _ in itertools.groupby(one["type"] for one in sent)] == [
        *("created", "in_progress"),
        *(*item("reasoning_text"), *item("output_text"), *item("function_call_arguments")),
        "completed",
    ]
    output = sent[-1]["response"]["output"]
    assert output == [one["item"] for one in sent if one["type"].endswith("item.done")]
    deltas = [
        "".join(one.get("delta", "") for one in sent if one.get("item_id") == made["id"]) for made in output
    ]
    assert deltas == ["Hm.", "I'll look.", OSLO]


def test_a_coding_agents_turn_gives_the_prompt_of_the_same_chat(server):
    earlier = answer(server, f"<think>Hm.</think>Looking.{CALL}", tools=[WEATHER])["output"]
    key = earlier[-1]["call_id"]
    reply = answer(
        server,
        "Yes.",
        instructions="One.",
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
            {"role": "user", "content": "Well?"},
            *earlier,
            {"type": "function_call_output", "call_id": key, "output": "sleet"},
        ],
        tools=[WEATHER, {"type": "web_search", "external_web_access": False}],
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="a",
        client_metadata={"model": "a"},
    )
    assert reply["tools"] == [WEATHER]
    call = {"id": key, "function": {"name": "weather", "arguments": OSLO}}
    messages = [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": key, "content": "sleet"},
    ]
    tools = [{"function": {"name": "weather", "description": "Rain?", "parameters": CITY}}]
    chat = {"model": "qwen3", "messages": messages, "tools": tools}
    assert server.prompt == server.client.post("/chat_tokenize", json=chat).json()["templated_text"]


def test_a_call_names_its_namespace(server):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    (call,) = answer(server, CALL.replace("weather", "sky.weather"), tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")


def test_fields_take_effect(server):
    reply = answer(server, "Yes, yes.", max_output_tokens=3, temperature=0, reasoning={"effort": "none"})
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert server.job.sampling.temperature == 0 and server.prompt.endswith("</think>\n\n")
    wanted = {"format": {"type": "json_schema", "name": "a", "schema": CITY, "strict": True}}
    (message,) = answer(server, "no", model="plain", text=wanted)["output"]
    assert "city" in json.loads(message["content"][0]["text"])
    choice = {"type": "function", "name": "weather"}
    (call,) = answer(server, "no", model="plain", tools=[WEATHER], tool_choice=choice)["output"]
    assert "city" in json.loads(call["arguments"])
    (part,) = answer(server, "<think>Hm.</think>Yes.", top_logprobs=2)["output"][1]["content"]
    assert [(one["token"], len(one["top_logprobs"])) for one in part["logprobs"]] == [(c, 2) for c in "Yes."]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"conversation": "a"}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"prompt": {"id": "a"}}, "`prompt`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"input": [{"id": "msg_1"}]}, "stored item"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "`input.0.content.0`"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "custom"),
        ({"messages": [{"role": "user", "content": "a"}]}, "`messages`"),
        ({"instruction": "a"}, "`instructions`"),
    ],
)
def test_refusals_name_their_cause(server, fields, named):
    response = post(server, **fields)
    assert response.status_code == 422 and named in response.json()["error"]["message"]


def test_a_stream_that_fails_says_so(server):
    server.engine.script = [70, GenerationError("no")]
    *_, failed, error = events(post(server, stream=True))
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"]["message"] == error["error"]["message"]
