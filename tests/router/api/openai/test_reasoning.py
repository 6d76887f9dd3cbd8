"""Thoughts, continued messages and callers' grammars in chat completions."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.http_app import events
from tests.support.thinking import CALL, CITY, OSLO, TEMPLATES, thinking_server
from tests.support.tiny_tokenizers import END

ASK = [{"role": "user", "content": "Well?"}]
FORMAT = {"type": "json_schema", "json_schema": {"schema": CITY}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
THOUGHTS = "<think>\nhéllo </b> 世界\n</think>\n\n"


@pytest.fixture(scope="module", params=["added", "special", "spelled"])
def server(request, tmp_path_factory):
    with thinking_server(
        tmp_path_factory.mktemp("server"), request.param, reasoning_parser="qwen3"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def unparsed(tmp_path_factory):
    with thinking_server(tmp_path_factory.mktemp("server")) as server:
        yield server


def post(server, **fields):
    body = {"model": "qwen3", "messages": ASK, "seed": 1, "max_tokens": 190} | fields
    return server.client.post("/v1/chat/completions", json=body)


def answer(server, says, **fields):
    """The message, which the stream has to add up to."""
    server.says(says)
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    message = response.json()["choices"][0]["message"]
    deltas = [one["choices"][0]["delta"] for one in events(post(server, stream=True, **fields))[:-1]]
    for name in ("content", "reasoning", "reasoning_content"):
        assert "".join(delta.get(name) or "" for delta in deltas) == (message.get(name) or "")
    assert message.get("reasoning") == message.get("reasoning_content")
    return message


@pytest.mark.parametrize(
    ("model", "says", "thought", "content"),
    [
        ("qwen3", THOUGHTS + "Yes.", "héllo </b> 世界", "Yes."),
        ("plain", "\n<think>so</think><answer>", "so", "<answer>"),
        ("r1", "so\n</think>\n\nYes.", "so", "Yes."),
        ("qwen3", "<think>\n\n</think>\n\nYes.", None, "Yes."),
        ("qwen3", "<think>cut </thi", "cut </thi", ""),
        ("qwen3", " <thing> is", None, " <thing> is"),
        ("qwen3", "<thi", None, "<thi"),
    ],
)
def test_thoughts_are_split_from_the_answer(server, model, says, thought, content):
    message = answer(server, says, model=model)
    assert (message.get("reasoning"), message["content"]) == (thought, content)


def test_without_the_flag_thoughts_stay_in_the_content(unparsed):
    assert answer(unparsed, THOUGHTS + "Yes.")["content"] == THOUGHTS + "Yes."
    response = post(unparsed, thinking_token_budget=5)
    assert (response.status_code, "--reasoning-parser" in response.text) == (422, True)


def test_stop_strings_end_only_the_answer(server):
    message = answer(server, "<think>a. b</think>c. d", stop=".")
    assert (message["reasoning"], message["content"]) == ("a. b", "c")
    assert "reasoning" not in answer(server, THOUGHTS + "Yes.", include_reasoning=False)


@pytest.mark.parametrize("says", [THOUGHTS + OSLO, THOUGHTS + "No JSON.", OSLO, "{no JSON"])
def test_a_format_binds_once_the_thoughts_end(server, says):
    message = answer(server, says, response_format=FORMAT)
    assert message.get("reasoning") == ("héllo </b> 世界" if says.startswith(THOUGHTS) else None)
    assert json.loads(message["content"])["city"] in ("Oslo", "Rome")
    assert not says.endswith(OSLO) or message["content"] == OSLO


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"response_format": FORMAT}])
@pytest.mark.parametrize("thought", [None, "I could write <tool_call> now"])
def test_calls_are_looked_for_only_in_the_answer(server, fields, thought):
    says = CALL if thought is None else f"<think>{thought}</think>\n\n{CALL}"
    message = answer(server, says, tools=TOOLS, **fields)
    assert (message.get("reasoning"), message["content"]) == (thought, None)
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "weather", "arguments": OSLO}]


def test_a_budget_closes_the_thoughts(server):
    # The scripted engine takes the end token where it may, so it answers only under a format.
    message = answer(server, "z" * 150, model="r1", thinking_token_budget=7, response_format=FORMAT)
    assert message["reasoning"] == "z" * 7
    assert "city" in json.loads(message["content"])
    message = answer(server, "z" * 30, model="r1", thinking_token_budget=7)
    assert message["reasoning"] == "z" * 7 and set(message["content"]) == {"z"}


def test_effort_switches_thinking(server):
    answer(server, "Yes.", reasoning_effort="none")
    assert server.prompt.endswith("</think>\n\n") and server.job.constraint is None
    answer(server, "Yes.", reasoning_effort="high")
    assert server.prompt.endswith("assistant\n")
    assert "reasoning" not in answer(server, "z" * 30, model="r1", reasoning_effort="none")


@pytest.mark.parametrize("model", TEMPLATES)
@pytest.mark.parametrize("begun", ["It is", "It is ", ""])
def test_a_continued_message_is_rendered_as_by_transformers(unparsed, model, begun):
    messages = [*ASK, {"role": "assistant", "content": begun}]
    assert (
        answer(unparsed, " so", model=model, messages=messages, continue_final_message=True)["content"]
        == " so"
    )
    (expected,), _ = render_jinja_template(
        [messages], chat_template=TEMPLATES[model], continue_final_message=True, bos_token=END, eos_token=END
    )
    assert unparsed.prompt == expected
    assert post(unparsed, continue_final_message=True, add_generation_prompt=True).status_code == 422


def test_continued_thoughts_are_thoughts(server):
    messages = [*ASK, {"role": "assistant", "content": "<think>First"}]
    message = answer(server, "so</think>Yes.", model="plain", messages=messages, continue_final_message=True)
    assert (message["reasoning"], message["content"]) == ("so", "Yes.")


GBNF = '# Nested.\nroot ::= " is " item\nitem ::= "(" item ")" | [a-c]{2}'
LARK = '?start: " is " item\nitem: "(" item ")" | WORD\nWORD: /[a-c]{2}/  // two letters'


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_grammars_in_gbnf_and_lark(tmp_path, kind):
    with thinking_server(tmp_path, kind=kind) as server:
        for fields in ({"guided_grammar": GBNF}, {"structured_outputs": {"grammar": LARK}}):
            assert answer(server, " is ((ab))", **fields)["content"] == " is ((ab))"
            found = re.fullmatch(r" is (\(*)[a-c]{2}(\)*)", answer(server, "no", **fields)["content"])
            assert len(found[1]) == len(found[2])
        for broken, cause in [("root ::= missing", "missing"), ("start: absent", "absent"), ("a ::= (", "")]:
            response = post(server, guided_grammar=broken)
            assert response.status_code == 422
            assert re.search(f"the grammar can't be enforced: .*{cause}", response.text)
