"""Phi-3's 128k releases, over small random weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.shrunk import write_shrunk
from tests.support.tiny_models import Judge, prompt, write_adapter, write_model

from ..support.server import completion, serve

LAUNCH_LINE = (
    "--num-shard 2 --max-input-length 57344 --max-total-tokens 65536 --max-batch-prefill-tokens 57344 "
    "--max-batch-total-tokens 65536 --cuda-memory-fraction 0.99 --trust-remote-code"
)
SWITCH = 4096


@pytest.fixture(scope="module")
def long_model(toy, tmp_path_factory):
    model = write_model(
        tmp_path_factory.mktemp("128k"),
        vocab_size=512,
        num_attention_heads=2,
        max_position_embeddings=131072,
        rope_scaling={"type": "su", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8},
    )
    shutil.copy(toy / "tokenizer.json", model)
    return model


@pytest.mark.parametrize("config", ["generated", "phi-3-mini-128k-su", "phi-3-mini-128k-longrope"])
def test_the_launch_line_of_lorax_and_tgi_serves_a_stream_across_the_switch(request, toy, tmp_path, config):
    if config == "generated":
        model = request.getfixturevalue("long_model")
    else:
        model, _ = write_shrunk(
            tmp_path / "model", request.getfixturevalue("corpus") / "configs" / config, 512
        )
        shutil.copy(toy / "tokenizer.json", model)
    adapter, tokens = write_adapter(tmp_path / "tuned", model), prompt(SWITCH - 1)
    flags = "--model-id", model, "--adapter-root", tmp_path, "--device", "cpu", "--dtype", "float32"
    with serve(*flags, *LAUNCH_LINE.split()) as server:
        assert server.get("/info").json()["max_total_tokens"] == 65536
        with server.stream(completion(tokens, "tuned", max_tokens=4)) as events:
            choices = [event["choices"][0] for event in events]
    ids = [choice["token_ids"][0] for choice in choices]
    judge = Judge(model, adapter)
    expected = torch.cat([judge.logprobs(tokens + ids[:count])[-2:] for count in (1, 3)])[range(4), ids]
    ours = torch.tensor([choice["logprobs"]["token_logprobs"][0] for choice in choices])
    assert (ours - expected).abs().max() <= 2e-3


def test_a_prompt_of_57344_tokens_takes_little_more_than_its_cache_and_stops_no_stream(long_model):
    length, cache_bytes_per_token = 57344, 2 * 2 * 32 * 2  # blocks, keys and values, width, bfloat16
    with serve("--model-id", long_model, "--device", "cpu") as server, ThreadPoolExecutor(1) as pool:
        (shard,) = server.children()
        server.complete(completion(prompt(1000, seed=1)))
        before, peak, short_answers = shard.memory_info().rss, 0, 0
        long = pool.submit(server.complete, completion(prompt(length), max_tokens=2))
        while not long.done():
            with server.stream(completion("Once", max_tokens=4)) as events:
                assert len(list(events)) == 4
            peak, short_answers = max(peak, shard.memory_info().rss), short_answers + 1
        assert len(long.result().ids) == 2
    # Even one chunk's scores over all the keys would take 230 MB.
    assert peak - before < length * cache_bytes_per_token + (32 << 20)
    assert short_answers > 5, "the prompt takes over 100 steps, and a short request only a few"
