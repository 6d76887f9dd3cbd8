"""Which base model answers, on a server that has two."""

import asyncio
import json
from dataclasses import replace

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from lorikeet import Client
from lorikeet_proto import inference_pb2, inference_pb2_grpc
from lorikeet_router.api.grpc.server import RpcServer
from lorikeet_router.api.http.app import create_app
from lorikeet_router.api.state import AppState
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.errors import AdapterError
from lorikeet_router.models import Models
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter
from tests.support.http_app import make_configs
from tests.support.live_app import TEMPLATE, ParrotEngine, listening
from tests.support.tiny_tokenizers import write_tokenizer

BASES = {
    "plain": None,
    "stranger": "other/model",
    "exact": "org/second",
    "trained-here": "/home/me/models/Second/",
    "cached": "/cache/models--org--second/snapshots/0123abc",
    "unsloth": "unsloth/second-unsloth-bnb-4bit",
    "acme/own": "org/second",
}


@pytest.fixture
def client(tmp_path, request):
    backend = write_tokenizer(tmp_path / "model")
    for name, base in BASES.items():
        folder = write_adapter(tmp_path / "adapters" / name, name.encode())
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "base_model_name_or_path": base}))
    tokenizer = Tokenizer.load(tmp_path / "model", chat_template=TEMPLATE)
    flags = {"adapter_upload_root": tmp_path / "adapters", **getattr(request, "param", {})}
    first, server = make_configs(tmp_path, model_id="org/first", **flags)
    second = replace(first, model=replace(first.model, model_id="org/second", served_model_name=("two:1b",)))
    models = Models(ModelRuntime(config, ParrotEngine(backend), tokenizer) for config in (first, second))
    with TestClient(create_app(AppState(server, models))) as client:
        client.models = models
        yield client


def complete(client, model, **fields):
    return client.post("/v1/completions", json={"model": model, "prompt": "hi", **fields})


def served_by(response):
    assert response.status_code == 200, response.text
    return response.headers["x-model-id"].removeprefix("org/"), response.headers.get("x-adapter-id")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("", ("first", None)),
        ("org/first", ("first", None)),
        ("org/second", ("second", None)),
        ("two:1b", ("second", None)),
        ("two:1b:__base_model__", ("second", None)),
        ("two:1b:plain", ("second", "plain")),
        ("org/first:exact", ("first", "exact")),
        ("plain", ("first", "plain")),
        ("stranger", ("first", "stranger")),
        *((name, ("second", name)) for name in ("exact", "trained-here", "cached", "unsloth")),
    ],
)
def test_a_name_chooses_the_base_in_every_dialect(client, model, expected):
    assert served_by(complete(client, model)) == expected
    native = {"inputs": "hi", "parameters": {"adapter_id": model}}
    assert served_by(client.post("/generate", json=native)) == expected
    assert [len(one.engine.jobs) for one in client.models] == ([2, 0] if expected[0] == "first" else [0, 2])


def test_native_bodies_and_queries_name_the_base(client):
    def generate(model, **parameters):
        return client.post("/generate", json={"inputs": "hi", "model": model, "parameters": parameters})

    assert served_by(generate("two:1b", adapter_id="plain")) == ("second", "plain")
    blend = {"ids": ["exact", "plain"], "weights": [1, 1]}
    assert served_by(generate(None, merged_adapters=blend)) == ("second", "exact,plain")
    assert served_by(generate("org/first", merged_adapters=blend)) == ("first", "exact,plain")
    assert "different base models" in generate("org/first", adapter_id="two:1b:plain").json()["error"]
    assert "no base model is called 'plain'" in generate("plain").json()["error"]
    assert client.get("/info?model=two:1b").json()["model_id"] == "org/second"
    assert client.get("/info?model=third").status_code == 404
    assert [one["id"] for one in client.get("/adapters").json()["adapters"]] == ["exact,plain"]


def test_lora_name_picks_an_adapter(client):
    assert served_by(complete(client, "two:1b", lora_name="plain")) == ("second", "plain")
    assert served_by(complete(client, "", lora_name="exact")) == ("second", "exact")
    assert complete(client, "two:1b", lora_name="absent").status_code == 404
    assert complete(client, "exact", lora_name="plain").status_code == 422


def test_a_loaded_name_stays_with_its_base(client):
    def change(verb, **body):
        return client.post(f"/v1/{verb}_lora_adapter", json=body).status_code

    assert change("load", lora_name="a", lora_path="exact") == 200
    assert change("load", lora_name="b", lora_path="plain", base_model_name="two:1b") == 200
    assert change("load", lora_name="c", lora_path="plain", base_model_name="third") == 422
    assert change("load", lora_name="c", lora_path="absent") == 404
    assert [served_by(complete(client, name)) for name in "ab"] == [("second", "a"), ("second", "b")]
    assert change("load", lora_name="b", lora_path="plain", base_model_name="org/first") == 200
    parents = {card["id"]: card["parent"] for card in client.get("/v1/models").json()["data"]}
    assert list(parents.items())[:5] == [
        ("org/first", None),
        ("two:1b", None),
        ("b", "org/first"),
        ("a", "two:1b"),
        ("two:1b:b", "two:1b"),
    ]
    assert client.get("/v1/models/exact").json()["parent"] == "two:1b"
    assert change("unload", lora_name="a") == 200
    assert complete(client, "a").status_code == 404


def upload(client, folder, path, speech, base="org/second"):
    write_adapter(folder, speech.encode())
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "base_model_name_or_path": base}))
    files = [("files", (one.name, one.read_bytes())) for one in folder.iterdir()]
    return client.put(f"/adapters/{path}", files=files)


def test_an_upload_is_checked_on_its_own_base(client, tmp_path):
    client.models.first.engine.refusal = lambda _: AdapterError("its shapes are another model's")
    assert upload(client, tmp_path / "new", "new", "hello").status_code == 200
    assert served_by(complete(client, "new")) == ("second", "new")
    assert upload(client, tmp_path / "new", "new?model=org/first", "world").status_code == 422
    assert upload(client, tmp_path / "new", "new", "world", base="other/model").status_code == 422
    assert complete(client, "new").json()["choices"][0]["text"] == "hello"


@pytest.mark.parametrize("client", [{"quiet_seconds": 600}], indirect=True)
def test_every_model_sees_an_upload_and_a_deletion_at_once(client, tmp_path):
    names = ("new", "org/first:new", "two:1b:new")
    for query, speech in (("", "hello"), ("?model=org/first", "world"), ("?model=two:1b", "hello")):
        assert upload(client, tmp_path / "new", f"new{query}", speech).status_code == 200
        assert [complete(client, name).json()["choices"][0]["text"] for name in names] == [speech] * 3
    assert client.post("/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": "new"}).is_success
    assert client.delete("/adapters/new").status_code == 200
    assert [complete(client, name).status_code for name in names] == [404] * 3


@pytest.mark.parametrize("client", [{"quiet_seconds": 600}], indirect=True)
def test_a_load_finds_the_base_of_files_that_were_just_saved(client):
    assert client.post("/v1/load_lora_adapter", json={"lora_name": "v1", "lora_path": "exact"}).is_success
    assert served_by(complete(client, "v1")) == ("second", "v1")


def test_no_adapter_gets_a_name_that_leads_to_another_model(client, tmp_path):
    def load(name, **fields):
        return client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": "plain", **fields})

    assert load("prod", base_model_name="two:1b", frozen=True).status_code == 200
    for name in ("prod", "two:1b", "two:1b:x"):
        assert upload(client, tmp_path / "new", name, "hello", base="org/first").status_code == 409
        assert load(name).status_code == 400


@pytest.mark.parametrize("client", [{"allow_training_controls": True}], indirect=True)
def test_a_pause_holds_every_model_that_works(client):
    first, second = client.models
    assert client.post("/pause").is_success and first.engine.is_paused and second.engine.is_paused
    assert client.post("/resume").is_success and not (first.engine.is_paused or second.engine.is_paused)
    first.failure = "its shard is gone"
    assert client.post("/pause").is_success and not first.engine.is_paused
    assert client.get("/is_paused").json() == {"is_paused": True}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 2}}),
    ],
)
def test_the_other_apis_choose_the_base_alike(client, path, body):
    for fields, adapter in (
        ({"model": "two:1b"}, None),
        ({"model": "exact"}, "exact"),
        ({"model": "two:1b:plain"}, "plain"),
        ({"model": "two:1b", "lora_name": "plain"}, "plain"),
    ):
        assert served_by(client.post(path, json=body | fields)) == ("second", adapter)


@pytest.mark.parametrize("client", [{"tenant_keys": (Tenant("acme", ("key",), ("acme",)),)}], indirect=True)
def test_a_tenant_learns_nothing_of_other_adapters(client):
    client.headers["authorization"] = "Bearer key"
    assert served_by(complete(client, "acme/own")) == ("second", "acme/own")
    assert served_by(complete(client, "two:1b")) == ("second", None)
    for prefix in ("", "two:1b:"):
        there, absent = (complete(client, prefix + name) for name in ("exact", "nope!"))
        assert there.status_code == 403
        assert there.text.replace("exact", "nope!") == absent.text
    assert client.get("/v1/models/exact").status_code == 404


def test_the_python_client_names_the_base(client):
    with listening(client.app) as url, Client(url) as python:
        assert python.generate("hi", model="two:1b", adapter="plain").text == "plain"
        assert python.chat("hi", model="two:1b", adapter="plain").text == "plain"
        assert python.chat("hi", model="two:1b").text == "hello world"
        assert [len(one.engine.jobs) for one in client.models] == [0, 3]
        python.load_adapter("plain", name="x", model="two:1b")
        assert python.info(model="two:1b").model_id == "org/second"
        assert ({one.id for one in python.adapters(model="two:1b")}, python.adapters()) == (
            {"plain", "x"},
            [],
        )
        python.unload_adapter("x", model="two:1b")


def test_grpc_names_the_base(client):
    async def call():
        rpc, closing = RpcServer(client.app.state.server, 0, 0), asyncio.Event()
        async with grpc.aio.insecure_channel(await rpc.start("127.0.0.1")) as channel:
            stub, request = inference_pb2_grpc.InferenceStub(channel), inference_pb2.GenerateRequest
            await stub.Generate(request(inputs="hi", model="two:1b"))
            await stub.Generate(request(inputs="hi", parameters={"adapter_id": "exact"}))
            assert (await stub.Info(inference_pb2.InfoRequest(model="two:1b"))).model_id == "org/second"
            with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
                await stub.ListAdapters(inference_pb2.ListAdaptersRequest(model="third"))
        closing.set()
        await rpc.serve_until(closing)

    asyncio.run(call())
    assert [len(one.engine.jobs) for one in client.models] == [0, 2]


def test_metrics_name_the_model(client):
    for model in ("org/first", "exact", "exact", "absent"):
        complete(client, model)
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert samples["lorax_request_count",] == 4
    assert samples["tgi_request_success", "org/first"] == 1
    assert samples["lorikeet_adapter_requests_total", "two:1b", "exact"] == 2
    assert samples["lorax_request_failure", "download_adapter"] == 1
    assert samples["vllm:num_requests_running", "two:1b", "0"] == 0


def test_a_failed_model_is_never_replaced_by_another(client):
    first = client.models.first
    first.failure, first.engine.healthy = "its shard is gone", False
    assert [complete(client, model).status_code for model in ("", "plain", "exact")] == [503, 503, 200]
    probes = ("/live", "/ready", "/startup", "/ready?model=two:1b", "/ready?model=org/first")
    assert [client.get(path).status_code for path in probes] == [200, 200, 200, 200, 503]
