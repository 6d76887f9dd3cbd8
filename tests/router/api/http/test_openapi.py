"""The document is held against the app: its routes, and what they answer to its own examples."""

import re

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from lorikeet_router.api.http.openapi import openapi_document
from lorikeet_router.errors import GenerationError
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter
from tests.support.http_app import events, make_configs

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
UPLOADS = "/adapters/{id}"
PAGES_OWN = {"/docs/{name}", "/ui/", "/ui/index.html", "/ui/{name}"}


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    return openapi_document(make_configs(tmp_path_factory.mktemp("unused"), api_key="sesame")[1])


@pytest.fixture
def client(client_with, engine, tokenizer, tmp_path):
    for name in ("pirate", "json", "sql", "sentiment"):
        write_adapter(tmp_path / "adapters" / name, name.encode())
    engine.labels = {b"sentiment": ("negative", "positive")}
    chatty = Tokenizer.load(tokenizer.origin.folder, chat_template=TEMPLATE)
    with client_with(
        chatty, allow_training_controls=True, api_key="sesame", max_input_tokens=2000, max_total_tokens=2048
    ) as client:
        client.headers["authorization"] = "Bearer sesame"
        yield client


def operations(document):
    """All but the uploads, which take no JSON and have a test of their own."""
    paths = {path: item for path, item in document["paths"].items() if path != UPLOADS}
    return [(method, path, one) for path, item in paths.items() for method, one in item.items()]


def examples(operation):
    content = operation.get("requestBody", {}).get("content", {}).get("application/json")
    return [one["value"] for one in content["examples"].values()] if content else [None]


def check(document, schema, value, closed=True):
    """`closed` also fails a field that the schema doesn't list."""
    schemas = document["components"]["schemas"]
    if closed:
        schemas = {name: one | {"additionalProperties": False} for name, one in schemas.items()}
    Draft202012Validator(schema | {"components": {"schemas": schemas}}).validate(value)


def check_reply(document, operation, response):
    described = operation["responses"][str(response.status_code)]
    if "content" not in described:
        assert response.content == b""
        return
    media_type = response.headers["content-type"].partition(";")[0]
    content = described["content"][media_type]
    if media_type == "text/event-stream":
        for event in events(response):
            if event != "[DONE]":
                check(document, content["x-event-data"], event)
    else:
        check(document, content["schema"], response.json() if "json" in media_type else response.text)


def test_it_is_valid_and_served_at_both_addresses(client, document):
    served = client.get("/api-doc/openapi.json").json()
    assert served == client.get("/openapi.json").json() == document
    validate(served)


def test_it_leaves_out_only_the_files_of_pages(client, document):
    assert {route.path_format for route in client.app.routes} - set(document["paths"]) == PAGES_OWN


def test_every_example_works_and_is_answered_as_described(client, document):
    for method, path, operation in operations(document):
        for content in operation["responses"]["200"].get("content", {}).values():
            if "example" in content:
                check(document, content["schema"], content["example"])
        assert examples(operation), path
        for body in examples(operation):
            if body is not None:
                check(document, operation["requestBody"]["content"]["application/json"]["schema"], body)
            response = client.request(method, path.replace("{name}", "pirate"), json=body)
            assert response.status_code == 200, (path, body, response.text)
            check_reply(document, operation, response)


def test_failures_are_answered_as_described(client, document, engine):
    seen = set()
    for method, path, operation in operations(document):
        body, address = examples(operation)[0], path.replace("{name}", "nobody")
        attempts = [{"json": body}, {"json": body, "headers": {"authorization": ""}}]
        if body is not None:
            as_json = {"content-type": "application/json"}
            attempts += [{"json": []}, {"json": {}}, {"content": "{}"}, {"json": body | {"model": "nobody"}}]
            attempts += [{"content": text, "headers": as_json} for text in ("{", " " * 100_001)]
        engine.script, engine.healthy = [GenerationError("no")], False
        for attempt in attempts:
            response = client.request(method, address, **attempt)
            check_reply(document, operation, response)
            seen.add(response.status_code)
        if body is not None and "text/event-stream" in operation["responses"]["200"]["content"]:
            engine.script = [70, GenerationError("no")]
            response = client.post(address, json=body | {"stream": True})
            assert "error" in events(response)[-1]
            check_reply(document, operation, response)
    assert seen == {200, 400, 401, 404, 413, 415, 422, 424, 500, 503}


def test_uploads_are_answered_as_described(client_with, document, tmp_path):
    files = [("files", (name, b"{}")) for name in ("adapter_config.json", "adapter_model.safetensors")]
    attempts = [("put", files, 200), ("put", files[:1], 422), ("delete", None, 200), ("delete", None, 404)]
    with client_with(adapter_upload_root=tmp_path / "adapters") as client:
        for method, sent, status in attempts:
            response = client.request(method, "/adapters/sql", files=sent)
            assert response.status_code == status
            check_reply(document, document["paths"][UPLOADS][method], response)


def test_the_schemas_allow_the_spellings_that_the_routes_take(client, document):
    schemas = document["components"]["schemas"]
    for path, name, body in [
        (
            "/generate",
            "GenerateBody",
            {"inputs": "a", "parameters": dict.fromkeys(schemas["Parameters"]["properties"])},
        ),
        ("/generate", "GenerateBody", {"inputs": "a", "parameters": {"stop": "b", "max_new_tokens": 1}}),
        ("/v1/embeddings", "EmbeddingsBody", {"input": [[1, 2], "a"], "model": None}),
    ]:
        assert client.post(path, json=body).status_code == 200
        check(document, schemas[name], body)


def test_the_page_needs_nothing_but_the_server(client):
    page = client.get("/docs").text
    addresses = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", page)
    assert len(addresses) == 4 and "://" not in page
    assert all(client.get(f"/{address}").status_code == 200 for address in addresses)
    assert client.get("/docs/__init__.py").status_code == 404
