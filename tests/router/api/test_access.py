"""The settings that decide who may call, and what a name in a request means."""

from lorikeet_router.api.http.routes import ROUTES
from tests.support.http_app import source_config

GENERATE = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
COMPLETE = {"prompt": "Hi", "max_tokens": 1}
SITE = "https://app.test"
CORS = {
    "cors_allow_origin": (SITE,),
    "cors_allow_method": ("post",),
    "cors_allow_header": ("x-sent",),
    "cors_expose_header": ("x-model-id",),
    "cors_allow_credentials": True,
}


def test_only_the_key_as_a_bearer_will_do(client_with):
    client = client_with(api_key="sesame")
    for path in ("/", "/generate", "/generate_stream", "/v1/completions"):
        body = COMPLETE if path.startswith("/v1") else GENERATE
        for wrong in (None, "sesame", "Basic sesame", "Bearer Sesame", "Bearer sesam", b"Bearer \xe9"):
            response = client.post(path, json=body, headers={"authorization": wrong} if wrong else {})
            assert (response.status_code, response.json()["error_type"]) == (401, "unauthorized")
        assert client.post(path, json=body, headers={"authorization": "bearer sesame"}).status_code == 200
    assert response.headers["www-authenticate"] == "Bearer"


def test_only_health_and_the_playground_are_open(client_with):
    client = client_with(api_key="sesame")
    opened = {
        f"{route.method} {route.path}"
        for route in ROUTES
        if client.request(route.method, route.path, follow_redirects=False).status_code != 401
    }
    paths = "/ /health /ping /live /ready /startup /ui /ui/ /ui/index.html /ui/{name}"
    assert opened == {f"GET {path}" for path in paths.split()}


def test_by_default_no_site_is_allowed(client):
    response = client.post("/generate", json=GENERATE, headers={"origin": SITE})
    assert "access-control-allow-origin" not in response.headers


def test_a_named_site_passes_the_preflight_without_the_key(client_with):
    client = client_with(api_key="sesame", **CORS)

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
    client = client_with(served_model_name=("phi", "small"))
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["phi", "small"]
    for asked, answered in ((None, "phi"), ("small", "small"), ("org/base", "org/base")):
        response = client.post("/v1/completions", json=COMPLETE | {"model": asked})
        assert response.json()["model"] == answered and "x-adapter-id" not in response.headers


def test_the_default_source_holds_unless_a_request_names_another(client_with, hub, tmp_path):
    hub.publish("org/adapter")
    with client_with(sources=source_config(tmp_path, default_adapter_source="local")) as client:
        body = COMPLETE | {"model": "org/adapter"}
        assert client.post("/v1/completions", json=body).status_code == 404
        assert hub.requests == []
        assert client.post("/v1/completions", json=body | {"adapter_source": "hub"}).status_code == 200


def test_a_hub_token_comes_from_the_body_or_else_a_bearer_that_is_not_the_key(client_with, hub):
    commit = hub.publish("org/a")
    hub.tokens["org/a"] = ["hf_mine"]

    def versions(client, bearer, **fields):
        parameters = GENERATE["parameters"] | {"adapter_id": "org/a"} | fields
        bodies = dict.fromkeys(["/generate", "/generate_stream"], GENERATE | {"parameters": parameters})
        bodies["/v1/completions"] = COMPLETE | {"model": "org/a", "stream": True} | fields
        headers = {"authorization": f"Bearer {bearer}"}
        replies = [client.post(path, json=body, headers=headers) for path, body in bodies.items()]
        assert not any("hf_" in reply.text for reply in replies)
        return {reply.headers.get("x-adapter-version") for reply in replies}

    with client_with(api_key="hf_mine") as client:
        assert versions(client, "hf_mine") == {None}
        assert {authorization for *_, authorization in hub.requests} == {None}
        assert versions(client, "hf_mine", api_token="hf_mine") == {commit}
    with client_with() as client:
        assert versions(client, "hf_mine") == versions(client, "junk", api_token="hf_mine") == {commit}
        assert versions(client, "junk") == versions(client, "hf_mine", api_token="hf_other") == {None}
