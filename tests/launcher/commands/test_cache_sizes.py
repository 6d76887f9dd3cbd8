"""The memory plan for models with windows or recurrent state, at the sizes of real ones."""

import json

import pytest

from lorikeet.commands.inspect import _describe_model
from lorikeet_proto.shard_pb2 import InspectRequest
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.startup.model import LocalModel
from lorikeet_router.startup.shared_memory import share_memory
from lorikeet_server.startup import hardware
from lorikeet_server.startup.inspection import inspect
from tests.support.newer_models import tiny
from tests.support.shard_rig import settings

GIB = 1 << 30
LONG = {
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
GEMMA = tiny("gemma3_text", num_hidden_layers=36, sliding_window=1024, sliding_window_pattern=6, **LONG)
QWEN = tiny("qwen3_5_text", num_hidden_layers=64, linear_num_value_heads=48, **LONG)  # the 27B's caches
QWEN["layer_types"] = ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 16
LFM2 = tiny("lfm2", layer_types=["conv", "full_attention"], **LONG)


@pytest.fixture
def inspected(tmp_path, monkeypatch):
    def run(config, free=10 * GIB, **asked):
        (tmp_path / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(hardware, "free_memory", lambda: free)
        usual = {"dtype": "bfloat16", "batch_size": 256, "cache_tokens": None, "adapter_memory": None}
        return inspect(settings(tmp_path, "reference", **usual | asked), InspectRequest())

    return run


def size(plan):
    window = plan.window_token_bytes
    tokens = plan.block_count * (plan.token_bytes - window) + plan.window_block_count * window
    return 16 * tokens + plan.slot_count * plan.slot_bytes


def share(plan):
    return size(plan) / (plan.free_bytes - plan.weight_bytes)


def test_windows_let_the_same_memory_hold_longer_contexts(inspected):
    plan = inspected(GEMMA).memory
    undivided = size(plan) // (16 * plan.token_bytes)
    assert 0.399 < share(plan) <= 0.4
    assert plan.block_count > 2 * undivided and plan.window_block_count >= 0.74 * undivided

    asked = inspected(GEMMA, total_tokens=131072).memory
    assert 0.399 < share(asked) <= 0.4 and 131072 <= 16 * asked.block_count < 132000


def test_a_small_batch_needs_few_blocks_for_its_windows(inspected):
    plan = inspected(GEMMA, batch_size=4, free=40 * GIB).memory
    assert 0.399 < share(plan) <= 0.4 and plan.window_block_count == plan.block_count // 4


def test_the_asked_tokens_fit_in_any_batch_if_the_memory_allows(inspected):
    plan = inspected(GEMMA, cache_tokens=32768).memory
    assert plan.block_count == plan.window_block_count == 2048
    found = inspected(GEMMA, cache_tokens=131072)
    assert found.memory.block_count == 8192 > found.memory.window_block_count and share(found.memory) < 0.7
    assert "window of 1024" in _describe_model(RuntimeConfig(), found)
    assert "--max-batch-total-tokens" in inspected(GEMMA, cache_tokens=2**20).memory.shortfall


def test_large_state_takes_half_of_the_caches_memory_and_small_state_little(inspected):
    found = inspected(QWEN, free=40 * GIB)
    plan = found.memory
    assert plan.slot_bytes >> 20 in range(144, 152) and 0.399 < share(plan) <= 0.4
    assert 0.48 < plan.slot_count * plan.slot_bytes / size(plan) <= 0.5
    assert f"in {plan.slot_count} slots" in _describe_model(RuntimeConfig(), found)
    assert 16 * inspected(QWEN, free=24 * GIB, total_tokens=131072).memory.block_count >= 131072
    assert "recurrent state" in inspected(QWEN, free=GIB // 2).memory.shortfall

    plan = inspected(LFM2).memory
    assert plan.slot_count > plan.block_count / 2 and plan.slot_count * plan.slot_bytes < size(plan) / 50


@pytest.mark.parametrize(("config", "row"), [(GEMMA, "Windows:"), (QWEN, "State:")], ids=["windows", "state"])
def test_a_model_that_does_not_fit_is_reported_with_all_of_its_caches(inspected, config, row):
    found = inspected(config, free=1 << 20)
    assert found.memory.shortfall and row in _describe_model(RuntimeConfig(), found)


@pytest.mark.parametrize("config", [GEMMA, QWEN], ids=["windows", "state"])
def test_a_restart_gets_the_same_pools_from_other_memory(inspected, config):
    first = inspected(config).model
    kept = {name: getattr(first, name) for name in ("window_block_count", "slot_count", "adapter_memory")}
    assert inspected(config, free=30 * GIB, cache_tokens=16 * first.block_count, **kept).model == first


def test_the_report_says_what_is_rounded_and_counts_the_copy_for_drafts(inspected):
    plain, found = inspected(LFM2), inspected(LFM2, int8_cache=True, self_drafts=True)
    assert found.memory.weight_bytes > 1.2 * plain.memory.weight_bytes
    assert found.memory.block_count > 1.9 * plain.memory.block_count
    for words in ("in bfloat16 with a 4-bit copy", "in int8 for"):
        assert words in _describe_model(RuntimeConfig(), found)
        assert words not in _describe_model(RuntimeConfig(), plain)


def test_one_of_several_models_keeps_its_state_within_its_part(inspected, tmp_path):
    pair = LocalModel(RuntimeConfig(), tmp_path, ""), inspected(QWEN | {"max_position_embeddings": 4096})
    first, _ = share_memory([pair, pair], {}, more_may_come=False)
    assert 4 < first.slot_count < pair[1].memory.slot_count and first.cache_bytes <= 0.4 * 5 * GIB
    plan = pair[1].memory
    promised = {pair[1].model.device: plan.free_bytes - plan.weight_bytes - 5 * plan.slot_bytes}
    assert share_memory([pair], promised, more_may_come=False)[0].slot_count == plan.least_slot_count == 4
