"""--num-shard on the CPU, and the gpu kernels under Triton's interpreter, through HTTP."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support.tiny_models import Judge, prompt, write_adapter, write_model

from ..support.server import at_once, completion, launch, serve, wait_until

TOLERANCE = 2e-3
ADAPTERS = {"small": {"r": 3}, "large": {"r": 40, "target_modules": ["qkv_proj", "down_proj"]}}
BODIES = [
    completion(prompt(5 + 13 * index, index), name, max_tokens=4)
    for index, name in enumerate([None, "small", "large", "small"])
]
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def files(toy, tmp_path_factory):
    """A Phi-3 with fused, grouped queries and a window. It has the toy's tokenizer."""
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 512}
    model = write_model(
        tmp_path_factory.mktemp("phi3"), **sizes, sliding_window=30, max_position_embeddings=2**20
    )
    shutil.copy(toy / "tokenizer.json", model)
    root = tmp_path_factory.mktemp("adapters")
    for name, options in ADAPTERS.items():
        write_adapter(root / name, model, **options)
    return model, root


def flags(files, *others):
    return "--model-id", files[0], "--adapter-root", files[1], "--device", "cpu", *others


def assert_matches_peft(files, body, answer):
    model, root = files

    def error(adapter):
        rows = Judge(model, adapter).logprobs(body["prompt"] + answer.ids[:-1])[-len(answer.ids) :]
        return (rows[range(len(rows)), answer.ids] - torch.tensor(answer.logprobs)).abs().max()

    assert error(body["model"] and root / body["model"]) <= TOLERANCE
    assert body["model"] is None or error(None) > 10 * TOLERANCE


def test_two_shards_match_peft_and_refuse_a_bad_adapter_alone(files):
    shutil.copytree(files[1] / "small", files[1] / "cut")
    (files[1] / "cut" / "adapter_model.safetensors").write_bytes(b"cut")
    with serve(*flags(files, "--num-shard", 2, "--dtype", "float32")) as server:
        assert len(server.children()) == 2
        assert "2 shards" in server.get("/info").json()["kernels"]
        with server.crowd([None, *ADAPTERS]):
            assert "cut short" in server.post("/v1/completions", completion("Once", "cut")).text
            answers = at_once(server.complete, BODIES)
        for body, answer in zip(BODIES, answers, strict=True):
            assert_matches_peft(files, body, answer)
        assert all(" INFO " in line for line in server.log.splitlines())
        server.process.kill()
        server.wait_for_exit()


def test_four_shards_give_the_same_bits_alone_and_in_a_batch(files):
    # Shorter than a block, so that the prefix cache can't hand over the first run's numbers.
    bodies = [body | {"prompt": body["prompt"][:15], "max_tokens": 8} for body in BODIES]
    bodies[1] |= SAMPLED
    with serve(*flags(files, "--num-shard", 4)) as server:
        alone = [server.complete(body) for body in bodies]
        with server.crowd([None, *ADAPTERS]):
            together = at_once(server.complete, bodies)
    assert not any(answer.cached_tokens for answer in together)
    assert together == alone


def test_when_one_shard_dies_while_starting_none_waits_for_it(files):
    with launch(*flags(files, "--num-shard", 2)) as server:
        wait_until(lambda: len(server.children()) == 2)
        max(server.children(), key=lambda child: child.pid).kill()
        assert server.wait_for_exit() == 1
        assert server.log.splitlines()[-1].startswith("lorikeet: the shard was killed")


def test_a_count_that_does_not_divide_the_heads(files):
    with launch(*flags(files, "--num-shard", 3)) as server:
        assert server.wait_for_exit() == 1
        (sentence,) = [line for line in server.log.splitlines() if " INFO " not in line]
        assert sentence.endswith("give --num-shard one of 1, 2, 4, 8.")


@pytest.mark.triton
def test_the_gpu_kernels_match_peft_while_adapters_move_between_the_tiers(files):
    pytest.importorskip("triton")
    limits = "--max-batch-size=2", "--cuda-graphs=1", "--adapter-memory=180KiB"
    root = Path(__file__).parents[2]
    env = {"TRITON_INTERPRET": 1, "PYTHONPATH": f"{root}/tests/support/site:{root}"}
    with serve(*flags(files, "--kernels=gpu", "--dtype=float32", *limits), env=env) as server:
        assert server.get("/info").json()["kernels"].startswith("gpu (")
        for body in BODIES[1:]:  # the pool holds either adapter, but not both
            body = body | {"max_tokens": 2}
            assert_matches_peft(files, body, server.complete(body))
        assert server.get("/info").json()["steps_outgrowing_graphs"] == 0
        server.post("/v1/completions", completion([[5], [6]], max_tokens=3)).raise_for_status()
        assert server.get("/info").json()["steps_outgrowing_graphs"] > 0
