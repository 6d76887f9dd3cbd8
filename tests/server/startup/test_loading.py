import gc
import re
import weakref

import pytest
from safetensors.torch import load_file

from lorikeet_proto.shard_pb2 import InspectRequest
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.errors import RefusalError
from lorikeet_server.startup import hardware
from lorikeet_server.startup.inspection import inspect
from lorikeet_server.startup.loading import load_model
from tests.support.shard_rig import Request, Shard, settings
from tests.support.tiny_models import write_model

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
    assert (told.model_type, told.vocab_size, told.eos_token_ids) == ("phi3", 96, [2, 7])
    assert (told.context_length, told.attention_span) == (256, span)


def test_a_dropped_model_frees_its_back_end(phi3, kernels):
    shard = Shard(phi3, kernels)
    shard.generate([Request([1, 2])])
    backend = weakref.ref(shard.model.backend)
    del shard
    gc.collect()
    assert backend() is None


def test_a_fraction_is_of_the_memory_before_the_weights_and_yields_to_a_size(phi3, monkeypatch):
    assert info(phi3, monkeypatch, 10 * MIB, adapter_memory_fraction=0.5).adapter_memory == 5 * MIB
    # A restarted shard is given the size that the first one had.
    assert (
        info(phi3, monkeypatch, 10 * MIB, adapter_memory_fraction=0.5, adapter_memory=MIB).adapter_memory
        == MIB
    )


def test_an_inspection_plans_what_a_start_then_allocates(phi3, monkeypatch):
    free = 10 * MIB
    monkeypatch.setattr(hardware, "free_memory", lambda: free)
    asked = settings(phi3, "reference", cache_tokens=None, adapter_memory=None)
    planned = inspect(asked, InspectRequest(with_weights=True))
    size = sum(tensor.nbytes for tensor in load_file(phi3 / "model.safetensors").values())
    assert (planned.memory.weight_bytes, planned.memory.token_bytes) == (size, BLOCK_BYTES // 16)
    monkeypatch.setattr(hardware, "free_memory", iter([free, free - size]).__next__)
    assert load_model(asked).info == planned.model


@pytest.mark.parametrize(
    ("free", "asked", "reason"),
    [
        (0, {"dtype": "bfloat16"}, "0.0 MiB are free.*a smaller model, or fewer bits"),
        (0, {"quantize": "int4"}, "a smaller model$"),
        (0, {"self_drafts": True}, "leave out --draft self$"),
        (
            MIB,
            {"total_tokens": 4096},
            "4096 tokens .* need 1.0 MiB.* leave 0.9 MiB.*lower --max-total-tokens",
        ),
    ],
)
def test_an_inspection_describes_a_model_that_does_not_fit(phi3, monkeypatch, free, asked, reason):
    monkeypatch.setattr(hardware, "free_memory", lambda: free)
    found = inspect(
        settings(phi3, "reference", cache_tokens=None, adapter_memory=None, **asked), InspectRequest()
    )
    assert re.search(reason, found.memory.shortfall) and found.model.model_type == "phi3"
