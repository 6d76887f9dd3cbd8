"""The forward pass against transformers."""

import shutil

import pytest
import torch

from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter, write_model

ODD = {
    "vocab_size": 131,
    "hidden_size": 42,
    "intermediate_size": 67,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
}
PHI_3 = {
    "grouped queries": {},
    "a key for each query": {"num_key_value_heads": 4},
    "one key for all queries": {"num_key_value_heads": 1},
    "tied head": {"tie_word_embeddings": True},
    "head_dim": {"head_dim": 20},
    "one block": {"num_hidden_layers": 1},
    "odd sizes": ODD,
    "theta and epsilon": {"rope_theta": 50.0, "rms_norm_eps": 0.05},
    "partial rotary": {"partial_rotary_factor": 0.5},
    "biases, which it ignores": {"attention_bias": True, "mlp_bias": True},
}
MODELS = {
    **{name: ("phi3", config) for name, config in PHI_3.items()},
    "llama, odd sizes": ("llama", ODD),
    "llama, which ignores partial rotary": ("llama", {"partial_rotary_factor": 0.5}),
    "llama, attention bias": ("llama", {"attention_bias": True}),
    "llama, mlp bias": ("llama", {"mlp_bias": True}),
    "sharded": ("llama", {"max_shard_size": "20KB"}),
    "stored as bfloat16": ("phi3", {"stored_as": torch.bfloat16}),
    "stored as float16": ("phi3", {"stored_as": torch.float16}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, config = MODELS[request.param]
    folder = write_model(tmp_path_factory.mktemp("model"), family, **config)
    return folder, Judge(folder)


def test_prefill_and_decode_match_transformers(model, kernels):
    folder, judge = model
    answers = Shard(folder, kernels).generate([Request(prompt(length, length)) for length in (1, 15, 70)])
    for answer in answers:
        assert answer.distance(judge) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("chunk", [1, 7, 16, 33])
def test_chunked_prefill_matches_transformers(phi3, kernels, chunk):
    answers = Shard(phi3, kernels).generate([Request(prompt(5)), Request(prompt(40))], 6, chunk)
    for answer in answers:
        assert answer.distance(Judge(phi3)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("window", [2, 15, 16, 17])
def test_the_window_holds_exactly_the_keys_that_transformers_sees(phi3, tmp_path, kernels, window):
    def with_window(size):
        folder = shutil.copytree(phi3, tmp_path / str(size))
        edit_json(folder / "config.json", sliding_window=size)
        return folder

    folder = with_window(window)
    requests = [Request(prompt(window - 1)), Request(prompt(50))]  # one crosses it while it decodes
    right, *wrong = map(Judge, [folder, with_window(window - 1), with_window(window + 1)])
    for answer in Shard(folder, kernels).generate(requests, 6, chunk=23):
        assert answer.distance(right) < FLOAT32_TOLERANCE
        assert min(map(answer.distance, wrong)) > CLEARLY_WRONG


def test_bfloat16_is_no_further_from_float32_than_transformers_own(tmp_path, kernels):
    base = write_model(tmp_path / "base", stored_as=torch.bfloat16)
    adapter = write_adapter(tmp_path / "adapter", base)
    exact, rounded = Judge(base, adapter), Judge(base, adapter, torch.bfloat16)
    (answer,) = Shard(base, kernels, dtype="bfloat16").generate([Request(prompt(20), adapter)], 30)
    tokens = answer.prompt + answer.tokens[:-1]
    expected, theirs = exact.logprobs(tokens)[-30:], rounded.logprobs(tokens)[-30:]
    assert (answer.logprobs - expected).norm() <= (theirs - expected).norm()
