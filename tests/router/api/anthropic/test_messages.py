import json

import pytest

from lorikeet_router.errors import GenerationError
from tests.support.http_app import events
from tests.support.thinking import CALL, CITY, OSLO, thinking_server

ASK = [{"role": "user", "content": "Well?"}]
TOOLS = [{"name": "weather", "description": "Rain?", "input_schema": CITY}]
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with thinking_server(tmp_path_factory.mktemp("server"), api_key="sesame") as server:
        server.client.headers["x-api-key"] = "sesame"
        yield server


def post(server, path="", **fields):
    body = {"model": "qwen3", "messages": ASK, "max_tokens": 190} | fields
    return server.client.post(f"/v1/messages{path}?beta=true", json=body)


def answer(server, says, **fields):
    server.says(says)
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_reply_has_thoughts_text_and_calls_in_blocks(server):
    says = f"<think>\nHm.\n</think>\n\nI'll look.\n{CALL}\n{CALL}"
    reply = answer(server, says, tools=TOOLS)
    thought, text, first, second = reply["content"]
    assert thought == {"type": "thinking", "thinking": "Hm.", "signature": ""}
    assert text == {"type": "text", "text": "I'll look."}
    assert first | {"id": "toolu_1"} == USE and first["id"] != second["id"]
    assert (reply["stop_reason"], reply["model"], server.job.adapter is None) == ("tool_use", "qwen3", False)
    usage = reply["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(server.job.prompt)
    assert usage["output_tokens"] == len(server.engine.script)
    assert post(server, "/count_tokens", tools=TOOLS).json() == {"input_tokens": len(server.job.prompt)}

    start, *blocks, delta, stop = events(post(server, tools=TOOLS, stream=True))
    assert (start["type"], start["message"]["content"], stop) == (
        "message_start",
        [],
        {"type": "message_stop"},
    )
    assert (delta["delta"]["stop_reason"], delta["usage"]) == ("tool_use", usage)
    assert [one["index"] for one in blocks] == sorted(one["index"] for one in blocks)
    expected = [("thinking", "Hm."), ("text", "I'll look."), ("partial_json", OSLO), ("partial_json", OSLO)]
    for index, (field, whole) in enumerate(expected):
        opening, *deltas, closing = [one for one in blocks if one["index"] == index]
        assert (opening["type"], closing["type"]) == ("content_block_start", "content_block_stop")
        assert "".join(one["delta"][field] for one in deltas) == whole


def test_a_coding_agents_turn_gives_the_prompt_of_the_same_chat(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "down"}]}
    answer(
        server,
        "Yes.",
        system=[{"type": "text", "text": "One."}, {"type": "text", "text": "Two.", **cached}],
        messages=[
            *ASK,
            *ASK,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, USE]},
            {"role": "user", "content": [result | {"is_error": True, **cached}]},
        ],
        tools=[TOOLS[0] | cached],
        max_tokens=32000,
        thinking={"type": "enabled", "budget_tokens": 31999},
        metadata={"user_id": "me"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    prompt = server.prompt
    call = {"id": "toolu_1", "function": {"name": "weather", "arguments": OSLO}}
    messages = [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Well?\n\nWell?"},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: down"},
    ]
    tools = [{"function": {"name": "weather", "description": "Rain?", "parameters": CITY}}]
    chat = {"model": "qwen3", "messages": messages, "tools": tools}
    key = {"authorization": "Bearer sesame"}
    assert prompt == server.client.post("/chat_tokenize", json=chat, headers=key).json()["templated_text"]
    assert "Hm." in prompt


def test_each_ending_has_its_reason(server):
    def ending(says, **fields):
        reply = answer(server, says, **fields)
        return reply["stop_reason"], reply["stop_sequence"]

    assert ending("a, b") == ("end_turn", None)
    assert ending("a, b", stop_sequences=["x", ", "]) == ("stop_sequence", ", ")
    assert ending("a, b", max_tokens=2) == ("max_tokens", None)
    assert ending(CALL, tools=TOOLS, max_tokens=50) == ("max_tokens", None)
    long = [{"role": "user", "content": "z" * 2900}]
    assert ending("z" * 400, messages=long, max_tokens=32000) == ("model_context_window_exceeded", None)


def test_a_last_message_of_the_assistants_is_continued(server):
    reply = answer(server, " so", messages=[*ASK, {"role": "assistant", "content": "It is"}])
    assert server.prompt.endswith("It is") and reply["content"] == [{"type": "text", "text": " so"}]


def test_fields_take_effect(server):
    answer(server, "Yes.", thinking={"type": "disabled"}, temperature=0.5, top_k=3, top_p=0.25, seed=7)
    sampling = server.job.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0.5, 3, 0.25, 7)
    assert server.prompt.endswith("</think>\n\n")
    budget = {"type": "enabled", "budget_tokens": 4}
    assert answer(server, "z" * 20, model="r1", thinking=budget)["content"][0]["thinking"] == "zzzz"
    (block,) = answer(server, "<think>a</think>b", thinking={"type": "adaptive", "display": "omitted"})[
        "content"
    ]
    assert block["text"] == "b"
    (block,) = answer(server, "<think>a</think>b", model="plain")["content"]
    assert block["text"] == "<think>a</think>b"
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    assert "city" in json.loads(
        answer(server, "no", model="plain", output_config=wanted)["content"][0]["text"]
    )
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (block,) = answer(server, f"{CALL}\n{CALL}", tools=TOOLS, tool_choice=choice)["content"]
    assert block["input"] == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"container": "a"}, "`container`"),
        ({"mcp_servers": [{"url": "a"}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management`"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "`messages.0.content.0`"),
        ({"system": [{"type": "image"}]}, "`system.0`"),
        ({"n": 2}, "`n`"),
        ({"adapter_id": "r1"}, "`model`"),
        ({"stop_sequence": ["a"]}, "`stop_sequences`"),
        ({"messages": [{"role": "user", "content": "z" * 4000}]}, "prompt is too long"),
    ],
)
def test_refusals_name_their_cause(server, fields, named):
    response = post(server, **fields)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in response.json()["error"]["message"]


def test_failures_have_anthropics_shape(server):
    assert post(server, model="/nobody").json()["type"] == "error"
    response = server.client.post("/v1/messages", json={}, headers={"x-api-key": "wrong"})
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
    server.engine.script = [70, GenerationError("no")]
    assert events(post(server, stream=True))[-1]["error"]["type"] == "api_error"
    server.engine.script = [GenerationError("no")]
    assert post(server, stream=True).status_code == 424


def test_the_key_header_is_no_token_for_the_hub(tmp_path, monkeypatch):
    with thinking_server(tmp_path) as server:
        registry, asked = server.client.app.state.server.models.first.pipeline._registry, []
        fetch = registry.fetch
        monkeypatch.setattr(registry, "fetch", lambda name, *rest: asked.append(name) or fetch(name, *rest))
        server.client.headers["x-api-key"] = "sk-ant-secret"
        answer(server, "Yes.")
    assert [name.token for name in asked] == [None]
