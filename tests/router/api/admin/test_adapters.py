"""Blends, names, listings, and an adapter's own text, over HTTP."""

import json

import pytest

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.config import NamedAdapter
from lorikeet_router.errors import AdapterError
from tests.support.adapter_routes import OWNER, generate, listed, load, unload, weights
from tests.support.fake_engine import write_adapter
from tests.support.http_app import events, source_config

BLEND = {"ids": ["a", "b"], "weights": [1, 0.5]}


@pytest.fixture(autouse=True)
def adapters(tmp_path):
    return {name: write_adapter(tmp_path / "adapters" / name, name.encode()) for name in "ab"}


def models(client):
    return {card["id"]: card["parent"] for card in client.get("/v1/models").json()["data"]}


def test_an_adapters_tokens_template_and_end_serve_its_requests_alone(client, engine, tokenizer, adapters):
    tool = next(at for at in range(1000) if not tokenizer.label(at))
    (adapters["a"] / "added_tokens.json").write_text(json.dumps({"<tool>": tool, "<stop>": tool + 1}))
    (adapters["a"] / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<stop>"}))
    (adapters["a"] / "chat_template.jinja").write_text("<tool>{{ eos_token }}")
    engine.script = [tool, tool + 1]
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "stream": True}
    *chunks, _ = events(client.post("/v1/chat/completions", json=body | {"model": "a"}))
    first, last = (chunk["choices"][0] for chunk in chunks)
    assert engine.jobs[0].prompt == (tool, tool + 1)
    assert (first["delta"]["content"], last["finish_reason"]) == ("<tool>", "stop")
    assert last["logprobs"]["content"][0]["token"] == "<stop>"
    assert generate(client, adapter_id="b").json() == {"generated_text": ""}
    assert tool + 1 not in engine.jobs[-1].stop_token_ids


@pytest.mark.parametrize("size", [900, 1100])
def test_prompt_ids_are_checked_against_the_adapters_vocabulary(client, engine, size):
    engine.adapter_vocab_size = size
    bodies = [{"model": "a", "prompt": [token_id], "max_tokens": 1} for token_id in (size - 1, size)]
    assert [client.post("/v1/completions", json=body).status_code for body in bodies] == [200, 422]


def test_equal_blends_share_one_ref_and_one_check_on_every_route(client, engine):
    assert generate(client, merged_adapters=BLEND).headers["x-adapter-id"] == "a,b"
    same = BLEND | {"merge_strategy": "LINEAR", "density": 0.3, "majority_sign_method": "frequency"}
    client.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1, "merged_adapters": same})
    generate(client, merged_adapters=BLEND | {"merge_strategy": "ties", "density": 0.3})
    first, second, other = (job.adapter for job in engine.jobs)
    assert first == second and first.version != other.version
    assert (first.blend.weights, other.blend.strategy, other.blend.density) == ((1, 0.5), "ties", 0.3)
    assert len(engine.checked) == 4  # each adapter, and each blend


def test_one_id_is_that_adapter_unless_the_strategy_is_cat(client, engine):
    for strategy in ("linear", "cat"):
        generate(client, merged_adapters={"ids": ["a"], "weights": [0.5], "merge_strategy": strategy})
    assert [job.adapter.blend and job.adapter.blend.weights for job in engine.jobs] == [None, (0.5,)]


@pytest.mark.parametrize(
    ("change", "status", "reason"),
    [
        ({"ids": [], "weights": []}, 422, "at least 1 item"),
        ({"ids": ["a"] * 33}, 422, "at most 32 items"),
        ({"weights": [1]}, 422, "2 `ids` and 1 `weights`"),
        ({"weights": None}, 422, "weights` is required"),
        ({"ids": ["a", "__base_model__"]}, 422, "names the base model"),
        ({"merge_strategy": "svd"}, 422, "'cat'"),
        ({"merge_strategy": "dare_ties"}, 422, "needs a `density`"),
        ({"density": 1.5}, 422, "density"),
        ({"strategy": "ties"}, 422, "no field 'strategy'"),
        ({"ids": ["a", "missing"]}, 424, "adapter 'missing'"),
    ],
)
def test_bad_blends_are_refused(client, engine, change, status, reason):
    response = generate(client, merged_adapters=BLEND | change)
    assert (response.status_code, engine.jobs) == (status, [])
    assert reason in response.json()["error"]


def test_a_blend_excludes_an_adapter_id_and_its_refusal_names_ids_not_paths(client, engine):
    assert "keep one" in generate(client, merged_adapters=BLEND, adapter_id="a").json()["error"]
    for name in "ab":
        generate(client, adapter_id=name)
    engine.refusal = lambda folder: AdapterError(f"{folder} has another rank")
    assert generate(client, merged_adapters=BLEND).json()["error"].endswith("'a', 'b': a has another rank")


def test_the_default_adapter_answers_unless_the_base_is_named(start, engine, tmp_path):
    outside = write_adapter(tmp_path / "outside", b"default")
    named = NamedAdapter("mine", AdapterName(str(outside)), outside)
    client = start(named_adapters=(named,), default_adapter="mine")
    assert (weights(engine), listed(client)["mine"]["requests"]) == (b"default", 0)
    assert models(client) == {"org/base": None} | dict.fromkeys(["mine", "a", "b"], "org/base")
    for adapter_id, expected in {None: b"default", "__base_model__": None, "a": b"a"}.items():
        generate(client, adapter_id=adapter_id)
        assert weights(engine) == expected
    for model, expected in {"org/base": None, "tgi": b"default"}.items():
        client.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1, "model": model})
        assert weights(engine) == expected
    assert generate(client, adapter_id=str(outside)).status_code == 424
    assert unload(client, "mine").status_code == 400


def test_a_name_serves_between_its_load_and_its_unload(client, engine, adapters):
    assert load(client, "sql", adapters["a"]).text == "Success: LoRA adapter 'sql' added successfully."
    first = engine.jobs[-1].adapter
    assert load(client, "sql", "b").status_code == 400
    assert load(client, "sql", "b", load_inplace=True).status_code == 200
    generate(client, adapter_id="sql")
    assert (weights(engine), engine.unloaded, "sql" in models(client)) == (b"b", [first], True)
    card = listed(client)["sql"]
    assert (card["tier"], card["rank"], card["size_bytes"], card["requests"]) == ("device", 8, 1234, 1)
    assert unload(client, "sql").text == "Success: LoRA adapter 'sql' removed successfully."
    assert (engine.unloaded[-1], listed(client)) == (engine.jobs[-1].adapter, {})
    assert generate(client, adapter_id="sql").status_code == 424
    assert unload(client, "sql").json()["error"]["type"] == "NotFoundError"


def test_each_blend_is_listed_and_unloaded_beside_its_member(client, engine):
    generate(client, adapter_id="a")
    for weight in (0.5, 2, 0.5):
        generate(client, merged_adapters={"ids": ["a"], "weights": [weight], "merge_strategy": "cat"})
    cards = client.get("/adapters").json()["adapters"]
    assert [(card["blend"], card["requests"]) for card in cards] == [(None, 1), ("cat", 1), ("cat", 2)]
    assert engine.unloaded == []
    unload(client, "a")
    assert set(engine.unloaded) == {job.adapter for job in engine.jobs}


def test_a_load_stays_within_the_roots_and_takes_nobodys_id(client, engine, tmp_path):
    assert load(client, "x", write_adapter(tmp_path / "outside")).status_code == 404
    for name in ("", "org/base", "b", "org/other"):
        assert load(client, name, "a").json()["error"]["type"] == "InvalidUserInput"
    engine.script = [AdapterError("its weights hold NaN")]
    assert load(client, "x", "a").status_code == 500
    assert "x" not in models(client)


def test_loading_an_id_does_not_change_what_it_means(client, engine, hub, tmp_path):
    hub.publish("org/both")
    write_adapter(tmp_path / "adapters" / "org/both", b"near")
    assert load(client, "org/both", "org/both", adapter_source="hub").status_code == 400
    for name in ("org/both", "a"):
        assert load(client, name, name, adapter_source="local").status_code == 200
        assert load(client, name, "b", load_inplace=True).status_code == 400
    for source, expected in {None: b"near", "hub": b"weights"}.items():
        assert generate(client, adapter_id="org/both", adapter_source=source).status_code == 200
        assert weights(engine) == expected


def test_a_name_cannot_hide_a_folder_that_is_not_searched_first_or_not_yet_whole(start, tmp_path, adapters):
    (adapters["b"] / "adapter_model.safetensors").unlink()
    client = start(sources=source_config(tmp_path, default_adapter_source="hub"))
    statuses = [load(client, name, "a/", adapter_source="local").status_code for name in "abc"]
    assert statuses == [400, 400, 200]


def test_a_private_adapter_is_its_owners_alone_whatever_it_is_called(client, hub):
    hub.publish("org/secret")
    hub.tokens["org/secret"] = {"owner"}
    blend = BLEND | {"ids": ["a", "org/secret"]}
    assert load(client, "mine", "org/secret", OWNER).status_code == 200
    for parameters in ({"adapter_id": "mine"}, {"merged_adapters": blend}):
        assert generate(client, OWNER, **parameters).status_code == 200
        assert generate(client, **parameters).status_code == 424
    assert list(listed(client, OWNER)) == ["mine", "a,org/secret"]
    assert listed(client) == listed(client, {"authorization": "Bearer other"}) == {}
    assert "mine" not in models(client)
    assert load(client, "mine", "a", load_inplace=True).status_code == 400
    assert [unload(client, "mine", headers).status_code for headers in (None, OWNER)] == [404, 200]


def test_a_private_adapter_that_the_operator_names_is_open_but_its_id_is_not_shown(start, hub):
    hub.publish("org/secret")
    hub.tokens["org/secret"] = {"operator"}
    named = NamedAdapter("shared", AdapterName("org/secret", token="operator"), published=True)
    client = start(named_adapters=(named,))
    answers = [generate(client, adapter_id="shared"), client.get("/v1/models"), client.get("/adapters")]
    for answer in answers:
        shown = f"{answer.headers} {answer.text}"
        assert (answer.status_code, "shared" in shown, "secret" in shown) == (200, True, False)
    assert generate(client, adapter_id="org/secret").status_code == 424


def test_the_listing_needs_the_servers_key(start):
    client = start(api_key="owner")
    assert [client.get("/adapters", headers=headers).status_code for headers in (None, OWNER)] == [401, 200]


def test_one_model_is_found_by_those_who_may_use_it(client, hub):
    hub.publish("org/secret")
    hub.tokens["org/secret"] = {"owner"}
    assert load(client, "mine", "org/secret", OWNER).status_code == 200
    for name, parent in {"org/base": None, "org%2Fbase": None, "a": "org/base"}.items():
        assert client.get(f"/v1/models/{name}").json()["parent"] == parent
    missing = client.get("/v1/models/org/nobody")
    assert (missing.status_code, missing.json()["error_type"]) == (404, "not_found")
    for name in ("mine", "org/secret"):
        assert client.get(f"/v1/models/{name}", headers=OWNER).json()["root"] == name
        assert client.get(f"/v1/models/{name}").text == missing.text.replace("org/nobody", name)


def test_an_unlisted_model_is_found_only_with_the_servers_key(start):
    client = start(api_key="owner")
    assert [client.get("/v1/models/a", headers=headers).status_code for headers in (None, OWNER)] == [
        401,
        200,
    ]
