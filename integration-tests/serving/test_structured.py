"""The toy's weights are random, so nothing but the masks makes its answers valid."""

import json
import re

import jsonschema
import pytest

from ..support.server import serve

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
STOP = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
        "on": {"format": "date", "type": "string"},
    },
    "required": ["code"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "seat": {"anyOf": [{"enum": ["aisle", "fönster"]}, {"type": "boolean"}, {"type": "null"}]},
        "via": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["name", "age", "via"],
    "additionalProperties": False,
    "$defs": {"stop": STOP},
}
SCHEMAS = {"book": SCHEMA, "find": STOP}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in SCHEMAS.items()]
ASK = {"role": "user", "content": "Go."}


@pytest.fixture(scope="module")
def server(toy, toy_adapters, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serve("--model-id", toy, "--adapter-root", toy_adapters, "--chat-template", template) as server:
        yield server


def body(**fields):
    return {"messages": [ASK], "max_tokens": 1000, "seed": 0} | fields


def choices(server, **fields):
    response = server.post("/v1/chat/completions", body(**fields))
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def validate(text, schema):
    jsonschema.Draft202012Validator(schema).validate(json.loads(text))


def test_200_sampled_answers_match_the_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    answers = [
        one for model in ("", "a") for one in choices(server, model=model, n=100, response_format=wanted)
    ]
    assert {one["finish_reason"] for one in answers} == {"stop"}
    texts = [one["message"]["content"] for one in answers]
    assert len(texts) == 200 and len(set(texts)) > 100
    for text in texts:
        validate(text, SCHEMA)


@pytest.mark.parametrize("pattern", [r"\d{3}-[a-f]{2,5}", "(yes|no), (é|世界){1,3}!?"])
def test_regular_expressions(server, pattern):
    for one in choices(server, n=8, guided_regex=pattern):
        assert re.fullmatch(pattern, one["message"]["content"])
    parameters = {"grammar": {"type": "regex", "value": pattern}, "max_new_tokens": 50}
    reply = server.post("/generate", {"inputs": "Go.", "parameters": parameters}).json()
    assert re.fullmatch(pattern, reply["generated_text"])


def test_tool_calls_plain_and_streamed(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "n": 8}
    answers, plain, streamed = choices(server, **fields), {}, {}
    for one in answers:
        assert (one["finish_reason"], one["message"]["content"]) == ("tool_calls", None)
        for at, call in enumerate(one["message"]["tool_calls"]):
            validate(call["function"]["arguments"], SCHEMAS[call["function"]["name"]])
            plain[one["index"], at] = call["function"]
    assert {function["name"] for function in plain.values()} == SCHEMAS.keys()

    with server.stream(body(**fields), "/v1/chat/completions") as chunks:
        for (part,) in (chunk["choices"] for chunk in chunks):
            for call in part["delta"].get("tool_calls") or []:
                function = streamed.setdefault(
                    (part["index"], call["index"]), call["function"] | {"arguments": ""}
                )
                function["arguments"] += call["function"]["arguments"]
    assert streamed == plain

    made = answers[0]["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in made["tool_calls"]
    ]
    (after,) = choices(server, tools=TOOLS, messages=[ASK, made, *results], max_tokens=8)
    assert after["message"]["content"] and after["message"]["tool_calls"] is None
