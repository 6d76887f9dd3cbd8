"""Thoughts and tool calls of Qwen3.5, Gemma 4, LFM2, gpt-oss and others, under their published templates."""

import json
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient
from transformers.utils.chat_template_utils import render_jinja_template

from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, write_adapter
from tests.support.http_app import events
from tests.support.live_app import TEMPLATE, make_app
from tests.support.tiny_tokenizers import write_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
EOS = "<|endoftext|>"
SPECIAL = f"""{EOS} <|im_start|> <|im_end|> <|tool_call_start|> <|tool_call_end|> <|turn> <turn|> <|channel>
<channel|> <|tool_call> <tool_call|> <|tool_response> <|"|> <|start|> <|channel|> <|message|> <|constrain|>
<|return|> <|call|>""".split()
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Each template, with the tags around the calls in its assistant's turn.
QWEN, GEMMA = ("<tool_call>", "</tool_call>"), ("<|tool_call>", "<tool_call|>")
LFM = ("<|tool_call_start|>", "<|tool_call_end|>")
CALLERS = dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "nemotron_3_nano"], QWEN)
CALLERS["qwen3_coder"] = QWEN
CALLERS |= dict.fromkeys(["gemma4", "gemma4_v5", "gemma4_v10"], GEMMA)
CALLERS |= dict.fromkeys(["lfm2_v2", "lfm2_2_5", "lfm2_2_5_v4", "lfm2_2_5_vl_v2"], LFM)
CALLERS["olmo3_instruct"] = ("<function_calls>", "</function_calls>")
TEMPLATES = {
    name: (FOLDER / f"{name}.jinja").read_text()
    for name in (*CALLERS, "gptoss", "lfm2", "lfm2_v3", "olmo3_think")
}

PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "far": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "stay": {"type": "object", "properties": {"at": {"type": "string"}, "cost": {"type": "number"}}},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": schema}}
    for name, schema in [("weather", SCHEMA), ("clock", {"type": "object", "properties": {}})]
]
ARGUMENTS = {"city": "Tromsø, <b>}) 世界", "code": "007", "days": [1, -2], "far": True, "note": "None of it"}
ARGUMENTS |= {"stay": {"at": "inn", "cost": 2.5}, "tags": ["a", "b"]}
CALLS = [("weather", ARGUMENTS), ("clock", {})]
ASK = {"role": "user", "content": "Well?"}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
OSLO = '{"city": "Oslo"}'
NAMED = {"type": "function", "function": {"name": "weather"}}


def turn(calls, **fields):
    made = [
        {"id": f"call{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": one["id"], "content": f"sleet {one['id']}"} for one in made]
    return [{"role": "assistant", "content": "", "tool_calls": made} | fields, *results]


def rendered(name, messages, **options):
    options |= {"eos_token": EOS, "bos_token": EOS}
    return render_jinja_template([messages], TOOLS, chat_template=TEMPLATES[name], **options)[0][0]


def as_written(name, calls):
    """The calls as the template writes them, which is what the model was trained on."""
    whole, (first, last) = rendered(name, [ASK, turn(calls)[0]]).partition("Well?")[2], CALLERS[name]
    return whole[whole.index(first) : whole.rindex(last) + len(last)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A model of a new family, without --reasoning-parser. Each template is the adapter's of that name."""
    folder, engine = tmp_path_factory.mktemp("server"), FakeEngine()
    engine.info = replace(engine.info, model_type="qwen3_5")
    backend = write_tokenizer(folder / "model")
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ADDED)
    backend.save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS, "bos_token": EOS}))
    for name, source in TEMPLATES.items():
        (write_adapter(folder / "adapters" / name) / "chat_template.jinja").write_text(source)
    tokenizer = Tokenizer.load(folder / "model", chat_template=TEMPLATE)
    app = make_app(folder, engine, tokenizer, max_input_tokens=6000, max_total_tokens=6500)
    with TestClient(app) as client:

        def chat(model, says, messages=(ASK,), streams=False, **fields):
            engine.script = tokenizer.encode(
                says if says.endswith("|>") and model == "gptoss" else says + EOS
            )
            body = {"model": model, "messages": messages, "seed": 0, "max_tokens": 500} | fields
            response = client.post("/v1/chat/completions", json=body)
            assert response.status_code == 200, response.text
            (choice,) = response.json()["choices"]
            message = choice["message"]
            made = [call["function"] for call in message["tool_calls"] or []]
            assert message.get("reasoning") == message.get("reasoning_content")
            if streams:
                chunks = events(client.post("/v1/chat/completions", json=body | {"stream": True}))[:-1]
                deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
                for name in ("content", "reasoning", "reasoning_content"):
                    assert "".join(one.get(name) or "" for one in deltas) == (message.get(name) or "")
                parts = [part for delta in deltas for part in delta.get("tool_calls") or ()]
                for at, call in enumerate(made):
                    pieces = [one["function"]["arguments"] for one in parts if one["index"] == at]
                    assert "".join(pieces) == call["arguments"]
            return SimpleNamespace(
                parts=(
                    message.get("reasoning"),
                    message["content"],
                    [(call["name"], json.loads(call["arguments"])) for call in made],
                ),
                finish=choice["finish_reason"],
                as_scripted=response.json()["usage"]["completion_tokens"] == len(engine.script),
                prompt=backend.decode(engine.jobs[-1].prompt, skip_special_tokens=False),
            )

        yield SimpleNamespace(chat=chat, client=client, engine=engine, tokenizer=tokenizer)


NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("name", CALLERS)
def test_calls_round_trip_through_the_template(server, name):
    history = [ASK, *turn(CALLS, reasoning_content="Hmm.", thinking="Hmm.")]
    answer = server.chat(name, as_written(name, CALLS), history, tools=TOOLS, streams=True, **NO_THINKING)
    assert (answer.parts, answer.finish, answer.as_scripted) == ((None, None, CALLS), "tool_calls", True)
    assert answer.prompt == rendered(name, history, add_generation_prompt=True, enable_thinking=False)


@pytest.mark.parametrize(
    ("name", "thoughts"),
    [
        ("qwen3_5_think", "So.\n</think>\n\n"),
        ("gemma4_v10", "<|channel>thought\nSo.\n<channel|>"),
        ("lfm2_2_5_v4", "<think>So.</think>"),
    ],
)
def test_choices_and_formats_bind_once_the_thoughts_end(server, name, thoughts):
    def parts(says, **fields):
        return server.chat(name, thoughts + says, reasoning_effort="high", streams=True, **fields).parts

    calls = as_written(name, CALLS)
    assert parts("Yes.") == parts("Yes.", tools=TOOLS) == ("So.", "Yes.", [])
    assert parts("Wait.\n" + calls, tools=TOOLS) == ("So.", "Wait.", CALLS)
    assert parts(calls, tools=TOOLS, tool_choice="required") == ("So.", None, CALLS)
    assert parts(as_written(name, CALLS[:1]), tools=TOOLS, tool_choice=NAMED) == ("So.", None, CALLS[:1])
    assert parts(calls, tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]
    assert parts("No.", tools=TOOLS[1:], tool_choice="required") == ("So.", None, CALLS[1:])
    assert parts(OSLO, tools=TOOLS, response_format=FORMAT) == ("So.", OSLO, [])


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4", "lfm2_2_5"])
def test_special_tokens_can_be_spelled_out_beside_calls(server, name):
    def parts(**fields):
        says = "a<|im_start|>b" + as_written(name, CALLS)
        return server.chat(name, says, tools=TOOLS, streams=True, **NO_THINKING, **fields).parts[1:]

    assert parts() == ("ab", CALLS)
    assert parts(skip_special_tokens=False) == ("a<|im_start|>b", CALLS)
    assert parts(skip_special_tokens=False, stop="start|>b") == ("a<|im_", [])


@pytest.mark.parametrize("name", ["lfm2", "lfm2_v3"])
def test_lfm2_has_its_syntax_where_the_template_writes_no_calls(server, name):
    says = '<|tool_call_start|>[weather(city="Oslo", far=True)]<|tool_call_end|>'
    calls = [("weather", {"city": "Oslo", "far": True})]
    answer = server.chat(name, says, [ASK, *turn(calls)], tools=TOOLS)
    assert answer.parts == (None, None, calls)
    assert f"assistant\n{says}<|im_end|>\n<|im_start|>tool\n" in answer.prompt


@pytest.mark.parametrize(
    ("name", "says", "thought"),
    [
        (None, "<think>So.</think>Yes.", "So."),  # only the tokenizer shows that it may think
        ("olmo3_think", "So.</think>Yes.", "So."),
        ("nemotron_3_nano", "So.\n</think>\nYes.", "So."),
        ("gemma4", "<|channel>thought\nSo.<channel|>Yes.<turn|>More", "So."),
        ("gemma4_v10", "Yes.<|tool_response>More", None),
    ],
)
def test_new_families_split_thoughts_without_a_flag(server, name, says, thought):
    assert server.chat(name, says, streams=True).parts == (thought, "Yes.", [])


def test_an_effort_becomes_the_nearest_that_the_template_knows(server):
    for asked, given in [("high", "xhigh"), ("minimal", "low")]:
        expected = rendered("qwen3_8", [ASK], add_generation_prompt=True, reasoning_effort=given)
        fields = {"tools": TOOLS, "tool_choice": "none", "reasoning_effort": asked}
        assert server.chat("qwen3_8", "", **fields).prompt == expected
    for asked, given in [("minimal", "low"), ("medium", "medium"), ("max", "high")]:
        assert f"Reasoning: {given}\n" in server.chat("gptoss", "", reasoning_effort=asked).prompt


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>So.{NEXT}", "<|channel|>final<|message|>"


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
def test_harmony_answers(server, fields):
    for says, thought in [(f"{ANALYSIS}{FINAL}Yes.<|return|>", "So."), (f"{FINAL}Yes.<|return|>", None)]:
        answer = server.chat("gptoss", says, streams=True, **fields)
        assert (answer.parts, answer.finish, answer.as_scripted) == ((thought, "Yes.", []), "stop", True)
    answer = server.chat("gptoss", f"{ANALYSIS}{FINAL}{OSLO}<|return|>", response_format=FORMAT, **fields)
    assert (answer.parts, answer.as_scripted) == (("So.", OSLO, []), True)
    begun = [ASK, {"role": "assistant", "content": "It"}]
    answer = server.chat("gptoss", " is<|return|>", begun, continue_final_message=True, **fields)
    assert answer.parts == (None, " is", [])


def test_harmony_keeps_an_answer_without_a_header(server):
    assert server.chat("gptoss", "Yes.<|return|>").parts == (None, "Yes.", [])


@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"tool_choice": NAMED}, {"response_format": FORMAT}]
)
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>analysis to=functions.weather",
    ],
)
def test_harmony_calls(server, header, fields):
    says = f"{ANALYSIS}{header}<|message|>{json.dumps(ARGUMENTS, ensure_ascii=False)}<|call|>"
    answer = server.chat("gptoss", says, tools=TOOLS, streams=not fields, **fields)
    assert (answer.parts, answer.finish, answer.as_scripted) == (("So.", None, CALLS[:1]), "tool_calls", True)


def test_harmony_remarks_before_a_call_and_reads_the_history(server):
    remark = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    says = f"{ANALYSIS}{remark}<|channel|>commentary to=functions.clock<|message|>{{}}<|call|>"
    history = [ASK, *turn(CALLS, reasoning="Hmm.", content="Wait.")]
    answer = server.chat("gptoss", says, history, tools=TOOLS, streams=True)
    assert answer.parts == ("So.", "Wait.", CALLS[1:])
    split = [ASK, *turn(CALLS[:1], thinking="Hmm.\nWait."), *turn(CALLS[1:])]
    split[-1]["content"] = "sleet call1"
    assert answer.prompt == rendered("gptoss", split, add_generation_prompt=True)
    assert server.chat("gptoss", f"{FINAL}No.", tools=TOOLS[1:], tool_choice="required").parts[2] == CALLS[1:]


def test_harmony_has_a_budget(server):
    says = "<|channel|>analysis<|message|>" + "z" * 60
    thought, text, _ = server.chat("gptoss", says, thinking_token_budget=7).parts
    assert thought == "z" * 7 and set(text) == {"z"}
    answer = server.chat("gptoss", says, tools=TOOLS[1:], tool_choice="required", reasoning_effort="none")
    assert answer.parts == (None, None, CALLS[1:])


def test_the_other_dialects_take_and_give_thoughts(server):
    call = f"<|channel|>commentary to=functions.weather<|message|>{OSLO}<|call|>"
    server.engine.script = server.tokenizer.encode(ANALYSIS + call)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    body = {"model": "gptoss", "max_tokens": 200, "messages": [ASK], "tools": tools}
    thought, use = blocks = server.client.post("/v1/messages", json=body).json()["content"]
    assert (thought["thinking"], use["input"]) == ("So.", {"city": "Oslo"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "ok"}]}
    body["messages"] += [{"role": "assistant", "content": blocks}, result]
    assert server.client.post("/v1/messages", json=body).status_code == 200
    prompt = server.engine.jobs[-1].prompt
    assert f"{ANALYSIS} to=functions.weather" in "".join(map(server.tokenizer.label, prompt))

    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    body = {"model": "gptoss", "input": [ASK], "tools": tools}
    items = server.client.post("/v1/responses", json=body).json()["output"]
    body["input"] += [
        *items,
        {"type": "function_call_output", "call_id": items[1]["call_id"], "output": "ok"},
    ]
    assert server.client.post("/v1/responses", json=body).status_code == 200
    assert server.engine.jobs[-1].prompt == prompt
