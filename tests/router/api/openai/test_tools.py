import json
from types import SimpleNamespace

import jsonschema
import pytest
from starlette.testclient import TestClient
from transformers.utils.chat_template_utils import render_jinja_template

from lorikeet_router.pipeline.request import Tools
from lorikeet_router.structured.tools.parser import CallReader
from lorikeet_router.structured.tools.syntax import COMMON
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, write_adapter
from tests.support.http_app import events
from tests.support.live_app import make_app
from tests.support.tiny_tokenizers import END, USER, write_tokenizer


def knowing(calls):
    """A template that lists tools, and writes a message's calls as given."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )


def each(call, between):
    return "{% for c in m.tool_calls %}" + call + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
OBJECT = '{"name": "' + NAME + '", "args": ' + ARGUMENTS + "}"
TEMPLATES = {
    "tagged": knowing(each("<call>" + OBJECT + "</call>", "\\n")),
    "bare": knowing("{{ raise_exception('one call') if m.tool_calls[1] }}" + each(OBJECT, "")),
    "special": knowing(USER + "[" + each(OBJECT, ", ") + "]"),
    "xml": knowing(each("<f " + NAME + ">{{ c.function.arguments.values() | join }}</f>", "")),
    # Like Phi-3's, it drops what isn't the user's or the assistant's.
    "ignoring": "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}|{% endfor %}",
    "refusing": "{% for m in messages %}{{ m.content }}|"
    "{{ raise_exception('no tools; take turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}",
    "forgetful": "{{ messages[-1].content }}",
}
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
ASK = {"role": "user", "content": "Well?"}
TRICKY = '{"city": "}\\"é\\\\"}'
CALLS = [("weather", TRICKY), ("clock", "{}")]
HERMES = COMMON.write((name, json.loads(arguments)) for name, arguments in CALLS)
FIRST, SECOND = (f'{{"name": "{name}", "args": {arguments}}}' for name, arguments in CALLS)
HISTORY = [
    ASK,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}},
            {"id": "2", "type": "function", "function": {"name": "clock", "arguments": ""}},
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "sleet"},
    {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "noon"}]},
    {"role": "user", "content": "So?"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each template is that of the adapter with its name."""
    folder, engine = tmp_path_factory.mktemp("server"), FakeEngine()
    write_tokenizer(folder / "model")
    tokenizer = Tokenizer.load(folder / "model", chat_template=TEMPLATES["ignoring"])
    for name, source in TEMPLATES.items():
        (write_adapter(folder / "adapters" / name) / "chat_template.jinja").write_text(source)
    with TestClient(
        make_app(folder, engine, tokenizer, max_input_tokens=2000, max_total_tokens=2400)
    ) as client:

        def post(says="", headers=None, **fields):
            engine.script = tokenizer.encode(says + END)
            body = {"messages": [ASK], "tools": TOOLS} | fields
            return client.post("/v1/chat/completions", json=body, headers=headers)

        def prompt(**fields):
            response = post(**fields)
            assert response.status_code == 200, response.text
            ids = engine.jobs[-1].prompt
            return b"".join(tokenizer.bytes_of(one) or tokenizer.label(one).encode() for one in ids).decode()

        yield SimpleNamespace(post=post, prompt=prompt, engine=engine)


def answer(server, says="", **fields):
    """(text, calls, finish reason), which must be the same streamed and not."""
    fields = {"seed": 1} | fields
    (choice,) = server.post(says, **fields).json()["choices"]
    made = choice["message"]["tool_calls"] or []
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in made]
    assert len({call["id"] for call in made}) == len(made)

    *chunks, _ = events(server.post(says, stream=True, **fields))
    text, streamed = "", []
    for delta in (chunk["choices"][0]["delta"] for chunk in chunks):
        text += delta["content"] or ""
        for part in delta.get("tool_calls") or []:
            if "id" in part:
                streamed.append([part["function"]["name"], ""])
            streamed[part["index"]][1] += part["function"]["arguments"]
    assert (text, list(map(tuple, streamed))) == (choice["message"]["content"] or "", calls)
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    return choice["message"]["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize(
    ("model", "says", "text", "count"),
    [
        ("tagged", f"Wait. \n<call>{FIRST}</call>\n<call>{SECOND}</call>", "Wait.", 2),
        ("bare", FIRST, None, 1),
        ("special", f"Wait.{USER}[{FIRST}, {SECOND}]", "Wait.", 2),
        ("xml", HERMES, None, 2),
        ("ignoring", HERMES, None, 2),
    ],
)
def test_calls_are_read_in_the_templates_own_syntax(server, model, says, text, count):
    assert answer(server, says, model=model) == (text, CALLS[:count], "tool_calls")
    for plain in ('It is <ca or <tool {"name": "x"} \n', '{"nam', ""):
        assert answer(server, plain, model=model) == (plain, [], "stop")
    # Where the model wants something else, the fake draws from what is allowed.
    _, ((name, arguments),), finish = answer(server, "No.", model=model, tool_choice="weather")
    jsonschema.validate(json.loads(arguments), CITY)
    assert (name, finish) == ("weather", "tool_calls")


def test_plain_text_is_not_held_back(server):
    first, *_ = events(server.post("hello world", stream=True))
    assert first["choices"][0]["delta"]["content"] == "hello"


def test_an_answer_that_starts_a_call_has_to_make_one(server):
    _, calls, finish = answer(server, "<tool_call>nonsense", tools=TOOLS[1:])
    assert (calls, finish) == ([("clock", "{}")], "tool_calls")


def test_every_spelling_of_the_choice(server):
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in ("clock", named, {"function": {"name": "clock"}}, {"name": "clock"}, allowed):
        assert answer(server, "No.", tool_choice=choice) == (None, [("clock", "{}")], "tool_calls")
    both = HERMES
    assert answer(server, both, tool_choice="required")[1] == CALLS
    assert answer(server, both, parallel_tool_calls=False)[1] == CALLS[:1]
    assert answer(server, both, tool_choice="none") == (both, [], "stop")
    assert server.engine.jobs[-1].constraint is None


def test_stop_strings_end_text_but_no_call(server):
    assert answer(server, "a." + HERMES, stop=["\n", ".!"]) == ("a.", CALLS, "tool_calls")
    assert answer(server, "a!b" + HERMES, stop="!") == ("a", [], "stop")
    assert answer(server, "a!b", stop="!", include_stop_str_in_output=True) == ("a!", [], "stop")
    assert "at most 4" in server.post(stop=list("abcde")).text


@pytest.mark.parametrize(
    ("model", "says"), [("bare", FIRST), ("tagged", f"<call>{FIRST}</call>"), ("special", f"{USER}[{FIRST}]")]
)
def test_with_a_format_the_answer_is_a_call_or_text_in_the_format(server, model, says):
    person = {"properties": {"name": {"enum": ["Ada", "<call>", "weather"]}}, "required": ["name"]}
    fields = {"model": model, "response_format": {"type": "json_schema", "json_schema": {"schema": person}}}
    assert answer(server, says, **fields) == (None, CALLS[:1], "tool_calls")
    for text in ('{"name": "Ada"}', '{"name": "<call>"}', '{"name":"weather"}'):
        assert answer(server, text, **fields) == (text, [], "stop")
    text, calls, _ = answer(server, '{"name": "Ada", "age": 3}', **fields)
    assert (text, calls) == ('{"name": "Ada"}', [])
    assert answer(server, "yes", model=model, guided_choice=["yes", "no"]) == ("yes", [], "stop")
    assert answer(server, '{"name": "Ada"}', **fields, tool_choice="clock")[1] == CALLS[1:]


def test_a_format_lets_no_call_escape_its_schema(server):
    fields = {"model": "bare", "response_format": {"type": "json_object"}}
    assert answer(server, '{"name": "clock", "args": {"a": 1}}', **fields)[1] == CALLS[1:]


def test_further_fields_of_a_function_reach_the_template(server):
    function = {"name": "clock", "return": {"type": "string", "description": "The hour."}}
    assert "The hour." in server.prompt(model="tagged", tools=[{"type": "function", "function": function}])


def test_histories_as_other_servers_write_them(server):
    def prompt(arguments, result, said):
        calls = [{"function": {"name": "clock", "arguments": arguments}}]
        messages = [ASK, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": result}]
        return server.prompt(
            model="tagged", messages=[*messages, {"role": "assistant", "content": said}, ASK]
        )

    assert prompt("null", None, None) == prompt(" ", "", []) == prompt({}, "", "")
    refusal = [{"type": "refusal", "refusal": "No."}]
    assert prompt(json.dumps('{"a": 1}'), {"hour": 12}, refusal) == prompt({"a": 1}, '{"hour": 12}', "No.")


def test_a_call_that_is_cut_says_so(server):
    _, ((_, arguments),), finish = answer(server, HERMES, max_tokens=50)
    assert (TRICKY.startswith(arguments), arguments != TRICKY, finish) == (True, True, "length")


def test_a_template_that_knows_tools_renders_them_as_in_transformers(server):
    messages = json.loads(json.dumps(HISTORY))
    messages[1]["content"], messages[3]["content"] = "", "noon"
    for call in messages[1]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    options = {"chat_template": TEMPLATES["tagged"], "add_generation_prompt": True, "eos_token": END}
    (expected,), _ = render_jinja_template([messages], tools=TOOLS[:1], **options)
    assert server.prompt(model="tagged", messages=HISTORY, tools=TOOLS[:1]) == expected


@pytest.mark.parametrize("model", [name for name in TEMPLATES if name != "forgetful"])
def test_nothing_is_dropped_from_the_prompt(server, model):
    history = ["Well?", "weather", "Oslo", "clock", "sleet", "noon", "So?"]
    if model == "bare":  # it takes one call a turn, so each is followed by its result
        history[3:5] = "sleet", "clock"
    prompt = server.prompt(model=model, messages=HISTORY, tools=None)
    assert sorted(history, key=prompt.index) == history
    for choice in ("auto", "none"):
        prompt = server.prompt(model=model, messages=HISTORY, tool_prompt="Use these:", tool_choice=choice)
        assert all(words in prompt for words in [*history, "Rain?", "maxLength", "Use these:"])


def test_a_template_that_would_drop_them_anyway_is_an_error(server):
    response = server.post(model="forgetful", messages=HISTORY)
    assert (response.status_code, response.json()["error_type"]) == (422, "template_error")


def test_tgis_client_gets_single_calls_and_no_done(server):
    fields = {"model": "tgi", "logit_bias": None, "stream": True, "tool_choice": "weather"}
    chunks = events(server.post(HERMES, {"user-agent": "python-requests/2.32"}, **fields))
    calls = [call for chunk in chunks if (call := chunk["choices"][0]["delta"]["tool_calls"])]
    assert "".join(call["function"]["arguments"] for call in calls) == TRICKY
    assert all({"index", "id", "type"} < call.keys() and "name" in call["function"] for call in calls)
    assert events(server.post(**fields))[-1] == "[DONE]"


def test_tgis_client_gets_a_streams_refusal_as_an_event(server):
    fields, agent = {"model": "tgi", "logit_bias": None, "top_p": 2}, {"user-agent": "Python/3 aiohttp/3"}
    (event,) = events(server.post("", agent, **fields, stream=True))
    assert event["error_type"] == "validation"
    assert (
        server.post("", agent, **fields).status_code == server.post(**fields, stream=True).status_code == 422
    )


def test_refusals(server):
    def tool(**function):
        return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}

    call = {"function": {"name": "f", "arguments": '{"a": '}}
    for fields, kind, words in [
        ({"tool_choice": "other"}, "tool_error", "isn't in `tools`"),
        ({"tool_choice": {"type": "function"}}, "tool_error", "`tool_choice` must be"),
        ({"tool_choice": "required", "tools": []}, "tool_error", "no `tools`"),
        ({"tools": TOOLS * 2}, "tool_error", "two functions"),
        (tool(parameters={"type": "string"}), "tool_error", "'object'"),
        (tool(name='a"b'), "validation", "tools.0.function.name"),
        (tool(input_schema=CITY), "validation", "input_schema"),
        (tool(parameters={"not": CITY}, strict=True), "validation", "the tool 'f' can't be enforced"),
        ({"ignore_eos": True}, "validation", "ignore_eos"),
        ({"messages": [{"role": "assistant", "tool_calls": [call]}]}, "validation", "0.function.arguments"),
        ({"messages": [ASK | {"tool_calls": [call]}]}, "validation", "messages.0.tool_calls"),
    ]:
        response = server.post(**fields)
        assert (response.status_code, response.json()["error_type"]) == (422, kind), fields
        assert words in response.json()["error"]["message"]


def test_the_reader_does_not_mind_where_tokens_end():
    says = "Hm <t. \n" + HERMES
    for size in range(1, len(says) + 1):
        reader, text, calls = CallReader(Tools((), ("weather", "clock")), COMMON), "", {}
        for at in range(0, len(says), size):
            piece, parts = reader.add(says[at : at + size], at + size >= len(says))
            text += piece
            for position, name, arguments in parts:
                calls.setdefault(position, [name, ""])[1] += arguments
        assert (text, list(map(tuple, calls.values()))) == ("Hm <t.", CALLS)
