"""Sampling defaults from --generation-config and --override-generation-config."""

import json
import shutil

import pytest

from lorikeet_router.errors import LaunchError
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter

MODELS = {"do_sample": True, "temperature": 0.6, "top_k": 20.0, "top_p": 0.9, "max_new_tokens": 2048}
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture
def start(client_with, tokenizer, tmp_path):
    folder = shutil.copytree(tokenizer.origin.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(MODELS))
    for name, fields in {"own": {"temperature": 0.2, "max_new_tokens": 3}, "bad": {"top_p": 2}}.items():
        (write_adapter(tmp_path / "adapters" / name) / "generation_config.json").write_text(
            json.dumps(fields)
        )
    write_adapter(tmp_path / "adapters" / "plain")
    return lambda **flags: client_with(Tokenizer.load(folder, chat_template="a"), **flags)


def used(client, engine, path="/v1/completions", **body):
    response = client.post(path, json=body if path != "/v1/completions" else {"prompt": [5]} | body)
    assert response.status_code == 200, response.text
    job = engine.jobs[-1]
    return job.sampling.temperature, job.sampling.top_k, job.sampling.top_p, job.max_new_tokens


def test_a_request_wins_over_its_adapter_and_that_over_the_model(start, engine):
    with start(generation_config="auto") as client:
        assert used(client, engine) == used(client, engine, model="plain", top_k=None) == (0.6, 20, 0.9, 63)
        assert used(client, engine, model="own") == (0.2, 20, 0.9, 3)
        assert used(client, engine, model="own", temperature=1, top_k=-1, top_p=1, max_tokens=5) == (
            1,
            0,
            1,
            5,
        )
        for path, body in (
            ("/v1/chat/completions", {"messages": CHAT}),
            ("/v1/responses", {"input": "a"}),
            ("/v1/messages", {"messages": CHAT, "max_tokens": 3}),
        ):
            assert used(client, engine, path, model="own", **body) == (0.2, 20, 0.9, 3)
        assert used(client, engine, "/generate", inputs="a") == (0, 0, 1, 63)  # TGI's default is greedy
        refusal = client.post("/v1/completions", json={"prompt": "a", "model": "bad"})
        assert refusal.status_code == 424 and "generation_config.json has a bad 'top_p'" in refusal.text


def test_the_files_count_only_with_the_flag(start, engine):
    with start() as client:
        assert used(client, engine, model="own") == used(client, engine, model="bad") == (1, 0, 1, 63)


def test_a_folder_and_overrides(start, engine, tmp_path):
    flags = {"generation_config": tmp_path / "adapters/own", "override_generation_config": (("top_k", 7),)}
    with start(**flags) as client:
        assert used(client, engine) == (0.2, 7, 1, 3)
    with pytest.raises(LaunchError, match="'top_q'; it takes temperature"):
        start(override_generation_config=(("top_q", 7),))
