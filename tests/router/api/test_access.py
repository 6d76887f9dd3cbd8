"""The settings that decide who may call, and what a name in a request means."""

import pytest
from fastapi.testclient import TestClient

from lorikeet_router.api.app import create_app
from lorikeet_router.config import Cors
from tests.router.http_app import router_config

GENERATE = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
COMPLETE = {"prompt": "Hi", "max_tokens": 1}
SITE = "https://app.test"
CORS = Cors((SITE,), ("post",), ("x-sent",), ("x-model-id",), credentials=True)


@pytest.fixture
def client_with(tmp_path, engine, tokenizer):
    return lambda **changes: TestClient(create_app(router_config(tmp_path, **changes), engine, tokenizer))


def test_every_post_needs_the_key_and_probes_do_not(client_with):
    client = client_with(api_key="sesame")
    for path in ("/", "/generate", "/generate_stream", "/v1/completions"):
        body = COMPLETE if path.startswith("/v1") else GENERATE
        for wrong in (None, "sesame", "Basic sesame", "Bearer Sesame", "Bearer sesam", b"Bearer \xe9"):
            response = client.post(path, json=body, headers={"authorization": wrong} if wrong else {})
            assert (response.status_code, response.json()["error_type"]) == (401, "unauthorized")
        assert client.post(path, json=body, headers={"authorization": "bearer sesame"}).status_code == 200
    for path in ("/health", "/info", "/v1/models"):
        response = client.get(path)
        assert response.status_code == 200 and "sesame" not in response.text


def test_by_default_no_site_is_allowed(client):
    response = client.post("/generate", json=GENERATE, headers={"origin": SITE})
    assert "access-control-allow-origin" not in response.headers


def test_a_named_site_passes_the_preflight_without_the_key(client_with):
    client = client_with(api_key="sesame", cors=CORS)

    def preflight(origin=SITE, method="POST", headers="authorization, content-type, x-sent"):
        asked = {"access-control-request-method": method, "access-control-request-headers": headers}
        return client.options("/generate", headers=asked | {"origin": origin}).status_code

    assert preflight() == 200
    assert preflight("https://other.test") == preflight(method="PUT") == preflight(headers="x-other") == 400
    headers = client.post("/generate", json=GENERATE, headers={"origin": SITE}).headers
    assert headers["access-control-allow-origin"] == SITE
    assert headers["access-control-expose-headers"] == "x-model-id"
    assert headers["access-control-allow-credentials"] == "true"


def test_served_names_are_listed_and_mean_the_base_model(client_with):
    client = client_with(served_names=("phi", "small"))
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["phi", "small"]
    for asked, answered in ((None, "phi"), ("small", "small"), ("org/base", "org/base")):
        response = client.post("/v1/completions", json=COMPLETE | {"model": asked})
        assert response.json()["model"] == answered and "x-adapter-id" not in response.headers


def test_the_default_source_holds_unless_a_request_names_another(client_with, hub):
    hub.publish("org/adapter")
    with client_with(default_adapter_source="local") as client:
        body = COMPLETE | {"model": "org/adapter"}
        assert client.post("/v1/completions", json=body).status_code == 404
        assert hub.requests == []
        assert client.post("/v1/completions", json=body | {"adapter_source": "hub"}).status_code == 200
