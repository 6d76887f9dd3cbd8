"""A policy that a training loop reloads, pins and prunes, judged by PEFT."""

import shutil

import pytest

from tests.support.shard_rig import FLOAT32_TOLERANCE
from tests.support.tiny_models import Judge, write_adapter, write_model
from tests.support.tiny_tokenizers import write_tokenizer

from ..support.server import completion, serve, wait_until

PROMPT = [40, 41, 42, 43]


def test_each_reload_is_served_and_the_last_outlives_its_folder_and_the_shard(tmp_path):
    size = write_tokenizer(tmp_path / "base").get_vocab_size()
    base, folder = (
        write_model(tmp_path / "base", "llama", vocab_size=size),
        tmp_path / "root/run/checkpoint-2",
    )
    saved = [write_adapter(tmp_path / str(seed), base, seed=seed) for seed in (1, 2)]
    first, second = (Judge(base, one).logprobs(PROMPT)[-1] for one in saved)
    body = {"lora_name": "policy", "lora_path": str(folder), "load_inplace": True, "pinned": True}

    def assert_serves(expected, other):
        answer = server.complete(completion(PROMPT, "policy", max_tokens=1))
        assert answer.logprobs[0] == pytest.approx(float(expected[answer.ids[0]]), abs=FLOAT32_TOLERANCE)
        assert abs(answer.logprobs[0] - other[answer.ids[0]]) > 10 * FLOAT32_TOLERANCE

    def is_pinned_in_the_pool():
        (card,) = server.get("/adapters").json()["adapters"]
        return card["pinned"] and card["tier"] == "device"

    folder.mkdir(parents=True)
    with serve("--model-id", base, "--dtype", "float32", "--adapter-root", tmp_path / "root") as server:
        for source, expected, other in ((saved[0], first, second), (saved[1], second, first)):
            shutil.copytree(source, folder, dirs_exist_ok=True)
            assert server.post("/v1/load_lora_adapter", body).status_code == 200
            assert_serves(expected, other)
        (folder / "adapter_model.safetensors").write_bytes(b"cut")
        assert server.post("/v1/load_lora_adapter", body).status_code == 500
        assert_serves(second, first)

        shutil.rmtree(folder)
        for child in server.children():
            child.kill()
        server.wait_for("The shard is back")
        wait_until(is_pinned_in_the_pool)
        assert_serves(second, first)
