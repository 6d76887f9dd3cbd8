"""A dialect brings its own key header, error shape and event names."""

from lorikeet_router.api.http import routes
from lorikeet_router.api.http.errors import Dialect
from lorikeet_router.errors import GenerationError


class Custom(Dialect):
    prefix = "/generate"
    error_event = "error"

    def authorization(self, headers):
        return f"Bearer {headers.get('x-api-key', '')}"

    def error_body(self, failure):
        return {"oops": failure.status}


def test_a_dialect_governs_the_paths_under_its_prefix(client_with, engine, monkeypatch):
    monkeypatch.setattr(routes, "DIALECTS", (Custom(), *routes.DIALECTS))
    client, body, key = client_with(api_key="sesame"), {"inputs": "a"}, {"x-api-key": "sesame"}
    assert client.post("/generate", json=body).json() == {"oops": 401}
    assert client.get("/generate/nothing", headers=key).json() == {"oops": 404}
    assert client.post("/tokenize", json=body, headers=key).json()["error_type"] == "unauthorized"
    engine.script = [70, GenerationError("no")]
    stream = client.post("/generate_stream", json=body, headers=key)
    assert stream.text.endswith('\n\nevent: error\ndata: {"oops":424}\n\n')
