"""The routes of training loops, with the bodies that TRL, prime-rl and SkyRL send."""

import pytest

from lorikeet_router.auth.tenants import Tenant
from tests.support.fake_engine import write_adapter
from tests.support.http_app import events

GENERATE = "/inference/v1/generate"


@pytest.fixture
def trainer(client_with):
    with client_with(allow_training_controls=True) as client:
        yield client


def test_a_pause_is_refused_until_the_flag_allows_it(client, engine):
    refusal = client.post("/pause")
    assert refusal.status_code == 403 and "--allow-training-controls" in refusal.text
    assert client.post("/reset_prefix_cache").json() == {"success": True}
    assert (engine.is_paused, engine.controls) == (False, ["reset"])


@pytest.mark.parametrize(
    ("query", "body", "controls"),
    [
        ("", None, ["abort", "reset"]),
        ("?mode=keep&clear_cache=false", None, ["keep"]),
        ("?wait_for_inflight_requests=True", None, ["wait", "reset"]),
        ("?clear_cache=0", {"mode": "wait"}, ["wait"]),
    ],
)
def test_pause_and_resume(trainer, engine, query, body, controls):
    assert trainer.post(f"/pause{query}", json=body).json() == {"status": "paused"}
    assert (trainer.get("/is_paused").json(), engine.controls) == ({"is_paused": True}, controls)
    assert trainer.post("/resume").json() == {"status": "resumed"}
    assert trainer.get("/is_paused").json() == {"is_paused": False}


@pytest.mark.parametrize("query", ["mode=hold", "mod=keep", "clear_cache=maybe"])
def test_a_pause_that_is_not_understood_aborts_nothing(trainer, engine, query):
    refusal = trainer.post(f"/pause?{query}")
    assert refusal.status_code == 422 and query.partition("=")[0] in refusal.text
    assert engine.controls == []


@pytest.mark.parametrize("path", ["/pause", "/resume", "/reset_prefix_cache", "/skyrl/v1/load_lora_adapter"])
def test_the_controls_take_the_admin_key(client_with, engine, path):
    keys = {"api_key": "own", "admin_key": "admin", "tenant_keys": (Tenant("acme", ("a",), ("acme",)),)}
    with client_with(allow_training_controls=True, **keys) as client:
        replies = [
            client.post(path, json={}, headers={"authorization": f"Bearer {key}"}) for key in ("", "a", "own")
        ]
    assert ([reply.status_code for reply in replies], engine.controls) == ([401, 403, 403], [])


def test_a_web_page_cannot_pause_with_an_empty_post(trainer, engine):
    assert trainer.post("/pause", headers={"origin": "https://example.com"}).status_code == 415
    assert not engine.is_paused


def test_server_info_has_what_trl_checks(client_with):
    with client_with(logprobs_mode="processed_logprobs") as client:
        config = client.get("/server_info?config_format=json").json()["vllm_config"]
        assert client.get("/get_world_size").json() == {"world_size": 1}
        assert client.get("/version").json() == {"version": client.get("/info").json()["version"]}
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert min(config["lora_config"].values()) >= 512


@pytest.mark.parametrize(
    ("path", "flag", "replaces"),
    [
        ("/load_lora_adapter", True, True),
        ("/load_lora_adapter", False, False),
        ("/v1/load_lora_adapter", True, False),
        ("/skyrl/v1/load_lora_adapter", False, True),
    ],
)
def test_which_loads_replace_a_name(client_with, engine, tmp_path, path, flag, replaces):
    run = tmp_path / "adapters/run/.vllm_lora"
    folders = [write_adapter(run / f"v{step}", b"%d" % step) for step in (0, 1)]
    with client_with(allow_training_controls=flag) as client:
        loads = [client.post(path, json={"lora_name": "policy@7", "lora_path": str(one)}) for one in folders]
        assert [load.status_code for load in loads] == [200, 200 if replaces else 400]
        client.post(GENERATE, json={"model": "policy@7", "token_ids": [1]}).raise_for_status()
    probe, job = engine.jobs[0], engine.jobs[-1]
    assert (job.adapter.folder / "adapter_model.safetensors").read_bytes() == b"%d" % replaces
    assert probe.is_probe and not job.is_probe


def test_token_ids_in_and_out(client, engine, pirate):
    engine.script = [70, 71, 72]
    params = {"n": 2, "logprobs": 2, "top_k": -1, "min_p": 0.0, "stop_token_ids": [71], "stop": None}
    params |= {"skip_special_tokens": False, "include_stop_str_in_output": True, "output_kind": 2}
    body = {"model": "pirate", "token_ids": [5, 6], "sampling_params": params, "features": None}
    reply = client.post(GENERATE, json=body | {"cache_salt": "3", "priority": -2, "request_id": "r"}).json()
    assert (reply["request_id"], reply["usage"]["total_tokens"]) == ("r", 6)
    for choice in reply["choices"]:
        assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == ([70, 71], "stop", 71)
    first = {"token": "token_id:70", "token_id": 70, "logprob": -0.5, "rank": 1}
    second = {"token": "token_id:71", "token_id": 71, "logprob": -1.5, "rank": 2}
    assert reply["choices"][1]["logprobs"]["content"][0] == first | {"top_logprobs": [first, second]}
    one, other = engine.jobs
    assert (one.prompt, one.cache_salt, one.priority) == ((5, 6), "3", -2) and one.adapter
    assert one.sample_group == other.sample_group != ""


def test_a_stream_has_the_prompts_part_once(client):
    body = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2, "prompt_logprobs": 0}, "stream": True}
    first, second, _ = events(client.post(GENERATE, json=body | {"return_token_ids": True}))
    assert (first["prompt_token_ids"], list(first["prompt_logprobs"][1])) == ([5, 6], ["6"])
    assert not {"prompt_token_ids", "prompt_logprobs"} & second.keys()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [1000]}, "token id 1000"),
        ({"temperature": 0}, "move it into `sampling_params`"),
        ({"sampling_params": {"temprature": 0}}, "temperature"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": {"model": "pirate"}}, "beside `sampling_params`"),
        ({"sampling_params": {"stream": True}}, "beside `sampling_params`"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"lora_request": "pirate"}, "`model`"),
    ],
)
def test_a_bad_field_is_named(client, engine, fields, named):
    refusal = client.post(GENERATE, json={"token_ids": [1]} | fields)
    assert refusal.status_code == 422 and named in refusal.json()["error"]["message"]
    assert engine.jobs == []
