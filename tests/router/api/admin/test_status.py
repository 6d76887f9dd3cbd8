import pytest

from lorikeet_router.config import VERSION
from lorikeet_router.errors import GenerationError


@pytest.mark.parametrize("path", ["/", "/health", "/ping", "/ready"])
def test_health_follows_the_engine(client, engine, path):
    response = client.get(path)
    assert (response.status_code, response.content) == (200, b"")
    engine.progressing = False
    assert client.get("/live").status_code == 200
    response = client.get(path)
    assert response.status_code == 503
    assert response.json() == {"error": "unhealthy", "error_type": "healthcheck"}


def test_info_and_models(client):
    expected = {
        "model_id": "org/base",
        "model_dtype": "float32",
        "kernels": "reference",
        "max_input_length": 50,
        "max_input_tokens": 50,
        "max_total_tokens": 64,
        "max_batch_total_tokens": 8192,
        "waiting_served_ratio": 0,
        "max_waiting_tokens": 0,
        "eager_prefill": True,
        "version": VERSION,
    }
    assert client.get("/info").json().items() >= expected.items()
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["org/base"]


def test_wrong_addresses_get_the_dialects_error_shape(client):
    response = client.get("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert response.json()["error"] == "Method Not Allowed: GET /generate"
    assert client.put("/").headers["allow"] == "GET, HEAD, POST"
    assert client.post("/v1/nothing").json()["error"]["code"] == 404


def test_startup_fails_until_a_token_was_generated(client, engine):
    engine.script = [GenerationError("not yet")]
    assert client.get("/startup").status_code == 500
    engine.script = [70]
    assert [client.get("/startup").status_code for _ in range(2)] == [200, 200]
    assert [stream.closed for stream in engine.streams] == [True, True]


def test_startup_joins_no_queue_once_any_request_has_had_a_token(client, engine):
    client.post("/generate", json={"inputs": "hi", "parameters": {"max_new_tokens": 1}})
    assert (client.get("/startup").status_code, len(engine.streams)) == (200, 1)
