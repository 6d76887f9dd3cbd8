import gc
import weakref

import pytest
from safetensors.torch import load_file

from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.errors import RefusalError
from lorikeet_server.startup import hardware
from tests.server.rig import Request, Shard
from tests.tiny_models import write_model

MIB = 1 << 20
BLOCK_BYTES = 2 * 2 * 2 * 8 * 16 * 4  # keys and values, layers, heads, dimensions, tokens, float32


def info(folder, monkeypatch, free, **overrides):
    monkeypatch.setattr(hardware, "free_memory", lambda: free)
    return Shard(
        folder, "reference", **({"cache_tokens": None, "adapter_memory": None} | overrides)
    ).model.info


@pytest.mark.parametrize(
    ("asked", "cache_bytes", "pool_bytes"),
    [
        ({}, 4 * MIB, 2 * MIB),
        ({"adapter_memory": 5 * MIB}, 2 * MIB, 5 * MIB),
        ({"adapter_memory": 0}, 4 * MIB, 0),
        ({"cache_tokens": 16 * 5 * MIB // BLOCK_BYTES}, 5 * MIB, MIB),
        ({"cache_tokens": 17, "adapter_memory": 9 * MIB}, 2 * BLOCK_BYTES, 9 * MIB),
    ],
    ids=str,
)
def test_what_is_not_asked_for_is_a_share_of_what_is_left(phi3, monkeypatch, asked, cache_bytes, pool_bytes):
    shared = info(phi3, monkeypatch, 10 * MIB, **asked)
    assert (shared.block_count * BLOCK_BYTES, shared.adapter_memory) == (cache_bytes, pool_bytes)


@pytest.mark.parametrize(
    "asked",
    [
        {"cache_tokens": 2**40},
        {"adapter_memory": 10 * MIB},  # and nothing for the cache
        {"cache_tokens": 16 * 6 * MIB // BLOCK_BYTES, "adapter_memory": 6 * MIB},
    ],
    ids=str,
)
def test_asking_for_more_than_is_free_is_refused(phi3, monkeypatch, asked):
    with pytest.raises(RefusalError, match="--max-batch-total-tokens or --adapter-memory"):
        info(phi3, monkeypatch, 10 * MIB, **asked)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(phi3, monkeypatch):
    size = sum(tensor.nbytes for tensor in load_file(phi3 / "model.safetensors").values())
    assert info(phi3, monkeypatch, size - 1, dtype="bfloat16").dtype == "bfloat16"
    monkeypatch.delattr(SafetensorsFile, "read")
    with pytest.raises(RefusalError, match=r"weights need .* --dtype bfloat16"):
        info(phi3, monkeypatch, size - 1)


@pytest.mark.parametrize(("limit", "most"), [("total", 256), ("input", 255)])
def test_a_limit_past_the_context_is_refused_before_the_weights_are_read(phi3, monkeypatch, limit, most):
    Shard(phi3, "reference", **{f"{limit}_tokens": most})
    stretched = {"rope_scaling": "linear", "rope_factor": 2}
    Shard(phi3, "reference", **{f"{limit}_tokens": most + 1}, **stretched)
    monkeypatch.delattr(SafetensorsFile, "read")
    with pytest.raises(RefusalError, match=f"takes 256 tokens; lower --max-{limit}-tokens from {most + 1}"):
        Shard(phi3, "reference", **{f"{limit}_tokens": most + 1})


@pytest.mark.parametrize(
    ("asked", "chosen"), [("auto", "cpu ("), ("cpu", "cpu ("), ("reference", "reference")]
)
def test_info_names_the_back_end(phi3, asked, chosen):
    assert Shard(phi3, asked).model.info.kernels.startswith(chosen)


@pytest.mark.parametrize(("window", "span"), [(None, 256), (20, 20), (262_144, 256)])
def test_info_tells_the_router_what_the_config_says(tmp_path, window, span):
    told = Shard(write_model(tmp_path, sliding_window=window, eos_token_id=[7, 2])).model.info
    assert (told.model_type, told.vocab_size, told.end_ids) == ("phi3", 96, [2, 7])
    assert (told.context_length, told.attention_span) == (256, span)


def test_a_dropped_model_frees_its_back_end(phi3, kernels):
    shard = Shard(phi3, kernels)
    shard.generate([Request([1, 2])])
    backend = weakref.ref(shard.model.backend)
    del shard
    gc.collect()
    assert backend() is None
