"""What a tenant's key opens, and who may load and unload."""

from contextlib import ExitStack

import pytest

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import NamedAdapter
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter

TENANTS = (Tenant("acme", ("a", "a2"), ("acme", "flat-*")), Tenant("zed", ("z",), ("zed/",)))


@pytest.fixture
def start(client_with, tokenizer, tmp_path):
    for name in ("acme/sql", "acme/json", "acme-labs/sql", "acme@labs", "zed/sql", "flat-1"):
        write_adapter(tmp_path / "adapters" / name, name.encode())
    chatty = Tokenizer.load(tokenizer.origin.folder, chat_template="{{ messages[0].content }}")
    with ExitStack() as stack:

        def start(**changes):
            config = {"tenant_keys": TENANTS, "api_key": "own", "admin_key": "admin"} | changes
            client = stack.enter_context(client_with(chatty, **config))
            client.portal.call(client.app.state.server.models.first.registry.preload)
            return client

        yield start


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def generate(client, key, **parameters):
    body = {"inputs": "hi", "parameters": {"max_new_tokens": 1} | parameters}
    return client.post("/generate", json=body, headers=bearer(key))


def bodies(adapter):
    native, openai = {"inputs": "hi", "parameters": {"adapter_id": adapter}}, {"model": adapter}
    chat = openai | {"messages": [{"role": "user", "content": "hi"}]}
    return {
        **dict.fromkeys(
            ["/", "/invocations", "/generate", "/generate_stream", "/tokenize", "/embed"], native
        ),
        "/v1/completions": openai | {"prompt": "hi"},
        "/v1/embeddings": openai | {"input": "hi"},
        "/v1/chat/completions": chat,
        "/chat_tokenize": chat,
    }


def test_every_route_confines_a_key_and_gives_its_jobs_the_tenant(start, engine):
    client = start()
    classifying = {"inputs": "hi", "parameters": {"adapter_id": "zed/sql"}}
    others = {"/classify": classifying, "/classify_batch": classifying | {"inputs": ["hi"]}}
    for path, body in (bodies("zed/sql") | others).items():
        response = client.post(path, json=body, headers=bearer("a"))
        assert (response.status_code, response.json()["error_type"]) == (403, "forbidden"), path
    assert engine.checked == engine.jobs == engine.pooled == []
    for path, body in bodies("acme/sql").items():
        assert client.post(path, json=body, headers=bearer("a2")).status_code == 200, path
    assert {job.tenant for job in engine.jobs} == {job.tenant for job, _ in engine.pooled} == {"acme"}


def test_no_spelling_leads_to_anothers_adapter(start, engine, hub, tmp_path):
    client = start()
    for name in ("acme-labs/sql", "acme@labs", "./zed/sql", str(tmp_path / "adapters/zed/sql"), "zed/none"):
        assert generate(client, "a", adapter_id=name).status_code == 403
    for name in ("acme/../zed/sql", "flat-1/../zed/sql", "acme/%2e%2e/zed/sql", "acme/..\\zed\\sql"):
        assert generate(client, "a", adapter_id=name).status_code == 424
    assert engine.checked == hub.requests == []
    assert generate(client, "a", adapter_id="flat-1").status_code == 200


def test_every_member_of_a_blend_must_be_the_tenants(start, engine):
    client = start()
    mixed = {"ids": ["acme/sql", "zed/sql"], "weights": [1, 0]}
    assert generate(client, "a", merged_adapters=mixed).status_code == 403
    assert engine.checked == []
    assert generate(client, "own", merged_adapters=mixed).status_code == 200
    assert (
        generate(client, "a", merged_adapters=mixed | {"ids": ["acme/sql", "acme/json"]}).status_code == 200
    )
    assert [one["id"] for one in client.get("/adapters", headers=bearer("a")).json()["adapters"]] == [
        "acme/sql,acme/json"
    ]


def test_listings_show_a_tenant_only_its_own(start):
    named = (
        NamedAdapter("flat-name", AdapterName("zed/sql")),
        NamedAdapter("zed/sql", AdapterName("zed/sql")),
    )
    client = start(named_adapters=named)
    assert generate(client, "a", adapter_id="flat-name").status_code == 200
    for path in ("/adapters", "/v1/models"):
        acmes, all_of_them = (client.get(path, headers=bearer(key)).text for key in ("a", "own"))
        assert "flat-name" in acmes and "zed" not in acmes and "zed/sql" in all_of_them
    found = [client.get("/v1/models/zed/sql", headers=bearer(key)).status_code for key in ("a", "z")]
    assert found == [404, 200]
    assert [client.get("/metrics", headers=bearer(key)).status_code for key in ("a", "own")] == [403, 200]


def test_tenants_have_the_base_model_and_the_default_adapter(start):
    default = NamedAdapter("zed/sql", AdapterName("zed/sql"), published=True)
    client = start(named_adapters=(default,), default_adapter="zed/sql", api_key=None)
    assert generate(client, "a").headers["x-adapter-id"] == "zed/sql"
    assert generate(client, "a", adapter_id="__base_model__").status_code == 200
    assert generate(client, "nobody").status_code == 401


@pytest.mark.parametrize(
    ("changes", "refused", "admin"),
    [
        ({}, ["a", "own"], "admin"),
        ({"admin_key": None}, ["a"], "own"),
        ({"api_key": None, "tenant_keys": ()}, ["anyone"], "admin"),
    ],
)
def test_only_the_admin_loads_and_unloads(start, changes, refused, admin):
    client = start(**changes)
    for prefix in ("/v1", ""):
        for verb, fields in (("load", {"lora_path": "acme/sql"}), ("unload", {})):
            path, body = f"{prefix}/{verb}_lora_adapter", {"lora_name": "flat-x"} | fields
            for key in refused:
                assert client.post(path, json=body, headers=bearer(key)).status_code == 403
            assert client.post(path, json=body, headers=bearer(admin)).status_code == 200
    assert {generate(client, key).status_code for key in (*refused, admin)} == {200}


def test_no_key_reaches_the_hub(start, hub):
    for changes, key in (({}, "a"), ({"api_key": None, "tenant_keys": ()}, "admin")):
        assert generate(start(**changes), key, adapter_id="acme/remote").status_code == 424
    assert {authorization for *_, authorization in hub.requests} == {None}
