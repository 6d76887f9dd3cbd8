"""Wrapped models: the prefixes of their checkpoints and adapters, and the tensors that no text reaches."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lorikeet_proto.shard_pb2 import InspectRequest
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.startup.inspection import inspect
from tests.support.newer_models import GEMMA_4_E2B, write_config_as_model
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard, settings
from tests.support.tiny_models import Judge, edit_json, edit_tensors, prompt, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TODAY = "model.language_model."
PREFIXES = [TODAY, "language_model.model.", "model."]
MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_config_as_model(tmp_path_factory.mktemp("base"), GEMMA_4_E2B)


@pytest.fixture(scope="module")
def shard(base):
    return Shard(base)


def answer(shard, adapter=None):
    return shard.generate([Request(prompt(12), adapter)], 2)[0]


def copy_with_prefix(folder, to, prefix):
    """A copy as if another class or version of transformers had written it."""
    for path in shutil.copytree(folder, to).iterdir():
        if path.suffix == ".safetensors":
            save_file(
                {name.replace(TODAY, prefix): each.clone() for name, each in load_file(path).items()}, path
            )
        elif path.name == "adapter_config.json":
            path.write_text(path.read_text().replace(TODAY, prefix))
    return to


@pytest.mark.parametrize("use_dora", [False, True], ids=["by the fast path", "by the general path"])
def test_an_adapters_patterns_are_matched_under_its_own_prefix(base, shard, tmp_path, use_dora):
    adapter = write_adapter(
        tmp_path / "adapter",
        base,
        use_dora=use_dora,
        target_modules=f"{TODAY}(layers.*(q|k|up)_proj|per_layer_model_projection)",
        rank_pattern={f"^{TODAY}layers.0.self_attn.q_proj": 2},
        alpha_pattern={f"^{TODAY}layers.1.mlp.up_proj": 40},
    )
    judge = Judge(base, adapter)
    assert answer(shard).distance(judge) > CLEARLY_WRONG
    for prefix in PREFIXES:
        renamed = copy_with_prefix(adapter, tmp_path / prefix, prefix)
        assert answer(shard, renamed).distance(judge) < FLOAT32_TOLERANCE
        assert not shard.loader.check(renamed).warnings


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_decoder_that_was_saved_alone_serves_its_wrappers_adapter(base, tmp_path, prefix):
    alone, adapter = (
        copy_with_prefix(base, tmp_path / "alone", prefix),
        write_adapter(tmp_path / "adapter", base),
    )
    # transformers writes the full layers' head size as `per_layer_config`.
    AutoConfig.from_pretrained(base).text_config.save_pretrained(alone)
    assert "per_layer_config" in json.loads((alone / "config.json").read_text())
    assert answer(Shard(alone), adapter).distance(Judge(base, adapter)) < FLOAT32_TOLERANCE


def test_lora_on_a_tower_is_reported_and_is_refused_if_it_is_all(base, shard, tmp_path):
    both = write_adapter(tmp_path / "both", base, target_modules=["linear", "per_layer_projection"])
    (warning,) = shard.loader.check(both).warnings
    assert "aren't loaded" in warning and "vision_tower" in warning
    with pytest.raises(RefusalError, match=r"vision_tower.*train it on the language model"):
        shard.load(write_adapter(tmp_path / "tower", base, target_modules=["linear"]))


def test_the_keys_of_a_layer_that_reads_anothers_are_passed_over(base, tmp_path):
    served, adapter = shutil.copytree(base, tmp_path / "served"), write_adapter(tmp_path / "adapter", base)
    judge, path = Judge(base, adapter), f"{TODAY}layers.2.self_attn.k_proj"
    edit_tensors(served / MODEL, {f"{path}.weight": torch.ones(16, 32), "mtp.fc.weight": torch.ones(1)})
    dead = {"lora_A": torch.ones(4, 32), "lora_B": torch.ones(16, 4)}
    edit_tensors(adapter / ADAPTER, {f"base_model.model.{path}.{name}.weight": dead[name] for name in dead})
    assert answer(Shard(served), adapter).distance(judge) < FLOAT32_TOLERANCE


def test_neither_towers_nor_per_layer_inputs_count_as_memory(base):
    sizes = {name: each.numel() for name, each in load_file(base / MODEL).items() if TODAY in name}
    found = inspect(settings(base), InspectRequest(with_weights=True))
    assert found.parameters == sum(sizes.values())
    assert found.memory.weight_bytes == 4 * (
        found.parameters - sizes[f"{TODAY}embed_tokens_per_layer.weight"]
    )


def test_per_layer_inputs_survive_a_replaced_file_and_refuse_an_overwritten_one(base, tmp_path, caplog):
    replaced, overwritten = (shutil.copytree(base, tmp_path / name) for name in "ab")
    first, second = Shard(replaced), Shard(overwritten)
    (replaced / MODEL).unlink()
    os.truncate(overwritten / MODEL, 100)
    assert answer(first).distance(Judge(base)) < FLOAT32_TOLERANCE
    assert answer(second).error and "was overwritten" in caplog.text


def test_per_layer_inputs_from_a_pickle(base, tmp_path):
    shutil.copy(base / "config.json", tmp_path)
    torch.save(load_file(base / MODEL), tmp_path / "pytorch_model.bin")
    assert answer(Shard(tmp_path)).distance(Judge(base)) < FLOAT32_TOLERANCE


def test_lora_on_the_per_layer_inputs_is_refused_by_name(base, shard, tmp_path):
    with pytest.raises(RefusalError, match=r"embed_tokens_per_layer.*train it without that module"):
        shard.load(write_adapter(tmp_path, base, target_modules=["embed_tokens_per_layer"]))


def test_added_tokens_have_no_per_layer_inputs(base, shard, tmp_path):
    adapter = write_adapter(tmp_path, base, vocab_size=98, modules_to_save=["lm_head"])
    edit_tensors(
        adapter / ADAPTER, {name: None for name in load_file(adapter / ADAPTER) if "embed_tokens" in name}
    )
    with pytest.raises(RefusalError, match="no per-layer inputs"):
        shard.load(adapter)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 2}, "no full_attention layer.*num_kv_shared_layers"),
        ({"per_layer_config": {"1": {"head_dim": 16}}}, "per_layer_config"),
        ({"per_layer_config": {"0": {"intermediate_size": 16}}}, "per_layer_config"),
        ({"vocab_size_per_layer_input": 90}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "top_k_experts"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "qwen3_5_moe_text", "hidden_act": "gelu_new"}, "hidden_act.*silu, swish$"),
        ({"model_type": "falcon"}, "falcon"),
        (None, "text_config"),
    ],
    ids=str,
)
def test_a_decoder_that_cannot_be_served_is_refused_by_name(base, tmp_path, fields, named):
    config = shutil.copy(base / "config.json", tmp_path / "config.json")
    edit_json(config, text_config=GEMMA_4_E2B["text_config"] | fields if fields else "text")
    with pytest.raises(RefusalError, match=named):
        read_spec(tmp_path)
