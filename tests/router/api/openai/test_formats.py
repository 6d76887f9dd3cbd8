import json

import pytest
from starlette.testclient import TestClient

from lorikeet_router.api.fields.formats import FormatFields
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Grammar
from tests.support.live_app import make_app

SCHEMA = {"enum": [None, 7]}
NAMED = {"name": "n", "schema": SCHEMA, "strict": True}


def read(fields):
    return FormatFields.parse(fields).answer_format()


@pytest.mark.parametrize("field", ["response_format", "grammar"])
def test_the_spellings_of_openai_lorax_and_tgi(field):
    for given in [
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", "value": NAMED},
        {"type": "json_schema", "schema": SCHEMA},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
    ]:
        assert json.loads(read({field: given}).text) == SCHEMA
    for nothing in (None, {}):
        assert json.loads(read({field: {"type": "json_object", "schema": nothing}}).text) == {
            "type": "object"
        }
    assert read({field: {"type": "regex", "value": "a+"}}) == Grammar("regex", "a+")
    assert read({field: {"type": "text"}}) is None


def test_the_spellings_of_vllm():
    for name, value, same in [
        ("json", SCHEMA, {"type": "json", "value": SCHEMA}),
        ("regex", "a+", {"type": "regex", "value": "a+"}),
        ("choice", ["a", "b"], {"type": "regex", "value": "a|b"}),
    ]:
        expected = read({"grammar": same})
        assert read({f"guided_{name}": value}) == read({"structured_outputs": {name: value}}) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "would be ignored"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "no field 'enum'"),
        ({"grammar": {"type": "json", "value": SCHEMA, "schema": SCHEMA}}, "keep one"),
        ({"grammar": {"type": "json", "value": "{"}}, "not valid JSON"),
        ({"grammar": {"type": "regex", "value": SCHEMA}}, "regular expression"),
        ({"guided_json": "[]"}, "JSON object"),
        ({"guided_json": {"city": "string"}}, "would allow any answer"),
        ({"guided_json": {"name": "f", "parameters": SCHEMA}}, "would allow any answer"),
        ({"guided_json": SCHEMA, "guided_regex": "a"}, "different formats"),
        ({"guided_choice": []}, "guided_choice"),
        ({"structured_outputs": {}}, "must have one"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}}, "whitespace_pattern"),
    ],
)
def test_what_is_unclear_is_refused(fields, words):
    with pytest.raises(InvalidRequestError, match=words):
        read(fields)


def test_a_format_reaches_the_engine(client):
    def post(**fields):
        return client.post("/v1/completions", json={"prompt": "a", "seed": 0} | fields)

    choices = ["a.b|c\n", "[é]/\\d"]
    drawn = {one["text"] for one in post(guided_choice=choices, n=4).json()["choices"]}
    assert drawn <= set(choices)
    (choice,) = post(guided_regex="abc", stop="c").json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert "`ignore_eos`" in post(guided_regex="abc", ignore_eos=True).json()["error"]["message"]
    assert post(guided_json={"type": "array", "uniqueItems": True}, stream=True).status_code == 422


def test_grammars_can_be_turned_off(tmp_path, engine, tokenizer):
    with TestClient(make_app(tmp_path, engine, tokenizer, disable_grammar_support=True)) as client:
        response = client.post("/v1/completions", json={"prompt": "a", "guided_regex": "a"})
    assert (response.status_code, "--disable-grammar-support" in response.text) == (422, True)
