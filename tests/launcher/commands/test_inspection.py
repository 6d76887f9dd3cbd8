import pytest

from lorikeet_proto.shard_pb2 import Inspection
from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.inspection import longest_request
from lorikeet_router.storage.model_files import has_any_weights


def found(blocks, shortfall=""):
    model = {"context_length": 4096, "block_size": 16, "block_count": blocks}
    return Inspection(model=model, memory={"shortfall": shortfall})


@pytest.mark.parametrize(
    ("flags", "blocks", "tokens"),
    [
        ("", 25, 400),
        ("", 1000, 4096),
        ("--max-total-tokens 300", 25, 300),
        ("--max-batch-total-tokens 1000", 63, 1000),
    ],
)
def test_the_longest_request_follows_the_memory_plan(parse, flags, blocks, tokens):
    assert longest_request(parse(*flags.split()), found(blocks)) == tokens


@pytest.mark.parametrize(
    ("flags", "inspection", "reason"),
    [
        ("", found(0, "the weights need more"), "the weights need more"),
        ("--max-total-tokens 401", found(25), "raise --max-batch-total-tokens"),
        ("--max-total-tokens 4097", found(1000), "the model takes 4096 tokens"),
    ],
)
def test_what_does_not_fit_is_refused(parse, flags, inspection, reason):
    with pytest.raises(LaunchError, match=reason):
        longest_request(parse(*flags.split()), inspection)


@pytest.mark.parametrize("name", ["phi-2.Q4_K_M.gguf", "model-00001-of-00002.safetensors"])
def test_weights_that_cannot_be_served_are_not_taken_for_none(tmp_path, name):
    (tmp_path / "config.json").touch()
    assert not has_any_weights(tmp_path)
    (tmp_path / name).touch()
    assert has_any_weights(tmp_path)
