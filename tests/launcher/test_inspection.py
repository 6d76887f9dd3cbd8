from dataclasses import replace

import pytest

from lorikeet.errors import LaunchError
from lorikeet.inspection import Needs, longest_request
from lorikeet.model_files import has_any_weights

MIB = 2**20
NEEDS = Needs(
    model_type="phi3",
    parameters=300 * MIB,
    context_length=4096,
    dtype="bfloat16",
    device="cpu",
    weight_bytes=600 * MIB,
    token_bytes=MIB,
    free_bytes=1600 * MIB,
    cache_share=0.4,
    adapter_share=0.2,
)


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("", 400),
        ("--max-total-tokens 300", 300),
        ("--max-batch-total-tokens 1000", 1000),
        ("--adapter-memory 500MiB", 200),
        ("--adapter-memory-fraction 0.5", 80),
    ],
)
def test_the_longest_request_follows_the_memory_that_is_left(parse, flags, tokens):
    assert longest_request(parse(*flags.split()), NEEDS) == tokens


@pytest.mark.parametrize(
    ("flags", "changes", "reason"),
    [
        ("", {"free_bytes": 500 * MIB}, "need 600.0 MiB, and 500.0 MiB are free.*a smaller model"),
        ("", {"free_bytes": 0, "device": "cuda"}, "--num-shard"),
        ("", {"free_bytes": 0, "dtype": "float32"}, "--dtype bfloat16"),
        ("--max-batch-total-tokens 1001", {}, "1001.0 MiB.*leave 1000.0 MiB; lower --max-batch-total-tokens"),
        ("--max-total-tokens 401", {}, "raise --max-batch-total-tokens"),
        ("--max-total-tokens 4097", {"token_bytes": 1}, "the model takes 4096 tokens"),
    ],
)
def test_what_does_not_fit_is_refused(parse, flags, changes, reason):
    with pytest.raises(LaunchError, match=reason):
        longest_request(parse(*flags.split()), replace(NEEDS, **changes))


@pytest.mark.parametrize("name", ["phi-2.Q4_K_M.gguf", "model-00001-of-00002.safetensors"])
def test_weights_that_cannot_be_served_are_not_taken_for_none(tmp_path, name):
    (tmp_path / "config.json").touch()
    assert not has_any_weights(tmp_path)
    (tmp_path / name).touch()
    assert has_any_weights(tmp_path)
