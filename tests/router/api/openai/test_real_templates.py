"""Tool calls under published chat templates, which the `trl` package collects."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient
from transformers.utils.chat_template_utils import render_jinja_template

from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, write_adapter
from tests.support.live_app import make_app
from tests.support.tiny_tokenizers import END, write_tokenizer

FAMILIES = r"phi[34]|llama3|mistral|smollm2|qwen[23]|gemma3?$|deepseek_r1_distill"
FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(FOLDER.glob("*.jinja"))
    if re.match(FAMILIES, path.stem) and not path.stem.endswith("_training")
}
ENDS = [END, "<|eot_id|>", "<|im_end|>", "<end_of_turn>"]
SPECIAL = ["<|im_start|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|/tool_call|>"]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": CITY}}]
ASK = {"role": "user", "content": "Well?"}
BODY = '{"name": "weather", "arguments": {"city": "Bergen"}}'
HERMES = f"<tool_call>\n{BODY}\n</tool_call>"
# What each model was trained to write. Templates that have no syntax of their own get Hermes's.
SAYS = {
    "llama3_[12](?!_v2)": '{"name": "weather", "parameters": {"city": "Bergen"}}',
    "mistral_(large|medium)": '[TOOL_CALLS]weather[ARGS]{"city": "Bergen"}',
    "phi4_mini": f"<|tool_call|>[{BODY}]<|/tool_call|>",
    "qwen3_(5|6|8|coder)": "<tool_call>\n<function=weather>\n<parameter=city>\nBergen\n</parameter>\n"
    "</function>\n</tool_call>",
    "": HERMES,
}
CALLED = [("weather", {"city": "Bergen"})]


def history(*cities):
    """A conversation as OpenAI's server and client leave it."""
    calls = [
        {
            "id": f"call_{city}_0123456789",
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        for city in cities
    ]
    results = [
        {"role": "tool", "tool_call_id": one["id"], "content": f"sleet{at}"} for at, one in enumerate(calls)
    ]
    return [ASK, {"role": "assistant", "content": None, "refusal": None, "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each template is that of the adapter with its name."""
    folder, engine = tmp_path_factory.mktemp("server"), FakeEngine()
    backend = write_tokenizer(folder / "model")
    backend.add_special_tokens(ENDS + SPECIAL)
    backend.save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "bos_token": END}))
    ends = {"eos_token_id": list(map(backend.token_to_id, ENDS))}
    (folder / "model" / "generation_config.json").write_text(json.dumps(ends))
    tokenizer = Tokenizer.load(folder / "model")

    def add(name, source, file="chat_template.jinja"):
        (write_adapter(folder / "adapters" / name) / file).write_text(source)

    for name, source in TEMPLATES.items():
        add(name, source)
    with TestClient(
        make_app(folder, engine, tokenizer, max_input_tokens=9000, max_total_tokens=9200)
    ) as client:

        def chat(model, says, messages=(ASK,), **fields):
            engine.script = tokenizer.encode(says + END)
            body = {"model": model, "messages": messages, "tools": TOOLS, "seed": 0} | fields
            response = client.post("/v1/chat/completions", json=body)
            assert response.status_code == 200, response.text
            (choice,) = response.json()["choices"]
            made = [call["function"] for call in choice["message"]["tool_calls"] or []]
            return SimpleNamespace(
                text=choice["message"]["content"],
                calls=[(call["name"], json.loads(call["arguments"])) for call in made],
                finish=choice["finish_reason"],
                as_scripted=response.json()["usage"]["completion_tokens"] == len(engine.script),
                prompt=backend.decode(engine.jobs[-1].prompt, skip_special_tokens=False),
            )

        yield SimpleNamespace(chat=chat, add=add)


def test_every_family_has_templates():
    assert all(any(re.match(family, name) for name in TEMPLATES) for family in FAMILIES.split("|"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_is_rendered_and_a_call_read_back(server, name):
    says = next(says for family, says in SAYS.items() if re.match(family, name))
    answer = server.chat(name, says, history("Oslo", "Tromso"))
    assert (answer.text, answer.calls, answer.finish, answer.as_scripted) == (
        None,
        CALLED,
        "tool_calls",
        True,
    )
    assert all(words in answer.prompt for words in ("Rain?", "Well?", "Oslo", "Tromso", "sleet0", "sleet1"))
    assert says.startswith("<tool_call>") or "<tool_" not in answer.prompt


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "mistral_large_4"])
def test_the_prompt_is_that_of_transformers(server, name):
    messages = history("Oslo")
    prompt = server.chat(name, "", messages).prompt
    messages[1]["content"], messages[1]["tool_calls"][0]["function"]["arguments"] = "", {"city": "Oslo"}
    options = {"add_generation_prompt": True, "eos_token": END, "bos_token": END}
    assert [prompt] == render_jinja_template([messages], TOOLS, chat_template=TEMPLATES[name], **options)[0]


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("llama3_1", '{"name":"weather","parameters":{"city":"Bergen"}}'),
        ("llama3_1", '{"type": "function", "name": "weather", "parameters": {"city": "Bergen"}}'),
        ("llama3_1", '{"type": "function", "function": ' + BODY + "}"),
        ("llama3_1", '\n{\n    "name": "weather",\n    "parameters": {"city": "Bergen"}\n}\n'),
        ("llama3_1", f"<|python_tag|>{BODY}"),
        ("qwen2_5", '<tool_call>{"name":"weather","arguments":{"city":"Bergen"}}</tool_call>\n'),
        ("phi4_mini", '<|tool_call|> [{"name":"weather","arguments":{"city":"Bergen"}}]<|/tool_call|>'),
    ],
)
def test_variants_of_a_syntax_are_calls(server, name, says):
    for choice in ("auto", "required"):
        answer = server.chat(name, says, tool_choice=choice)
        assert (answer.text, answer.calls, answer.as_scripted) == (None, CALLED, True)


def test_json_that_names_no_tool_is_text(server):
    for says in ('{"name": "Ada", "age": 36}', '{"name": "weather"}', '{"type": "fun"}'):
        assert server.chat("llama3_1", says).text == says


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "phi4_mini"])
def test_a_stop_string_matches_a_special_token(server, name):
    says = "Fine. <|im_start|>user"
    for stop in ("<|im_start|>", "<|im_start|>user"):
        answer = server.chat(name, says, stop=[stop])
        assert (answer.text, answer.finish) == ("Fine. ", "stop")
    assert server.chat(name, says).text == "Fine. user"
    assert server.chat(name, "<tool<|im_start|>_call>").text == "<tool_call>"


def test_phi4_mini_gets_the_tools_in_its_system_message(server):
    prompt = server.chat("phi4_mini", "", [{"role": "system", "content": "Hi."}, *history("Oslo")]).prompt
    assert prompt == (
        f"<|system|>Hi.<|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|><|end|><|user|>Well?<|end|>"
        f"<|assistant|>{SAYS['phi4_mini'].replace('Bergen', 'Oslo')}<|end|>"
        "<|tool_response|>sleet0<|end|><|assistant|>"
    )


def test_the_template_named_tool_use_is_picked_for_tools(server):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": TEMPLATES["llama3_1"]},
    ]
    server.add("named", json.dumps({"chat_template": named}), "tokenizer_config.json")
    assert server.chat("named", BODY).calls == CALLED
    assert server.chat("named", "", tools=None).prompt == "plain"


def test_mistral_nemo_writes_ids_of_its_own(server, corpus):
    server.add("nemo", (corpus / "templates" / "mistral-nemo.jinja").read_text())
    first, second = (f'{BODY[:-1]}, "id": "{key}"}}' for key in ("Zq81LmPo0", "xxxxxxxx7"))
    for calls in ([first], [BODY], [first, second]):
        answer = server.chat("nemo", f"[TOOL_CALLS][{', '.join(calls)}]", history("Oslo", "Tromso"))
        assert (answer.calls, answer.as_scripted) == (CALLED * len(calls), True)
    ids = re.findall(r'"id": "(\w{9})"', answer.prompt)
    assert len(set(ids)) == 2 and re.findall(r'"call_id": "(\w+)"}\[/TOOL_RESULTS]', answer.prompt) == ids
