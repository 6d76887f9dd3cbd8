"""Adapters on LFM2 and Qwen3.5 in each form that trainers write. test_newer.py has plain LoRA."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.errors import RefusalError
from tests.server.adapters.test_fast_load import loader_for, numbers_of
from tests.support.newer_models import LFM2, QWEN_3_5, wrapped, write_config_as_model
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import (
    Judge,
    edit_json,
    edit_tensors,
    load,
    prompt,
    train_at_random,
    write_adapter,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

_QKV = "base_model.model.model.layers.0.linear_attn.in_proj_qkv"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_config_as_model(tmp_path_factory.mktemp("qwen"), QWEN_3_5)


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    return write_config_as_model(tmp_path_factory.mktemp("lfm2"), LFM2)


def check(base, adapter, judged_base, judged_adapter):
    (answer,) = Shard(base).generate([Request(prompt(19), adapter)], 2)
    assert answer.distance(Judge(judged_base, judged_adapter)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(judged_base)) > CLEARLY_WRONG


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen", {"use_dora": True}),
        ("qwen", {"target_modules": ["q_proj", "in_proj_qkv"], "lora_bias": True, "use_rslora": True}),
        (
            "qwen",
            {"target_modules": ["in_proj_a"], "modules_to_save": ["linear_attn.norm", "q_norm", "q_proj"]},
        ),
        ("lfm2", {"use_dora": True, "target_modules": ["in_proj", "out_proj"]}),
    ],
    ids=["DoRA", "biases", "saved modules", "DoRA on LFM2"],
)
def test_variants_match_peft(request, tmp_path, model, options):
    base = request.getfixturevalue(model)
    adapter = write_adapter(tmp_path, base, **options)
    check(base, adapter, base, adapter)


def test_an_adapter_of_the_text_class_fits_the_wrapper_and_back(tmp_path):
    wrapper = write_config_as_model(tmp_path / "wrapper", wrapped("qwen3_5", QWEN_3_5))
    text = load(wrapper, wrapper=False)
    text.save_pretrained(tmp_path / "text")
    config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    train_at_random(get_peft_model(text, config)).save_pretrained(tmp_path / "of text")
    check(wrapper, tmp_path / "of text", tmp_path / "text", tmp_path / "of text")
    adapter = write_adapter(tmp_path / "of wrapper", wrapper)
    check(tmp_path / "text", adapter, wrapper, adapter)


def test_tinkers_three_pairs_equal_one_with_a_block_diagonal_b(qwen, tmp_path):
    fused = write_adapter(tmp_path / "fused", qwen, r=6, lora_alpha=24, target_modules=["in_proj_qkv"])
    tensors, changes = load_file(fused / WEIGHTS), {}
    all_a, all_b = (tensors[f"{_QKV}.lora_{factor}.weight"] for factor in "AB")
    bs = [b[:, :2] for b in all_b.split([24, 24, 40])]
    for part, a, b in zip("qkv", all_a.split(2), bs, strict=True):
        path = _QKV.removesuffix("qkv") + part
        changes |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b.contiguous()}
    apart = shutil.copytree(fused, tmp_path / "apart")
    edit_tensors(fused / WEIGHTS, {f"{_QKV}.lora_B.weight": torch.block_diag(*bs)})
    edit_tensors(apart / WEIGHTS, dict.fromkeys(tensors) | changes)
    targets = [f"in_proj_{part}" for part in "qkv"]
    edit_json(apart / "adapter_config.json", r=2, lora_alpha=8, target_modules=targets)
    check(qwen, apart, qwen, fused)


@pytest.mark.parametrize(
    ("model", "options", "name"),
    [
        ("qwen", {"target_modules": ["conv1d"], "r": 88}, "conv1d.lora_A"),
        ("qwen", {"modules_to_save": ["conv1d"]}, "conv1d.weight"),
        ("lfm2", {"target_modules": ["conv.conv"], "r": 32}, "conv.conv.lora_A"),
    ],
)
def test_a_change_to_a_convolution_is_refused_by_name(request, tmp_path, model, options, name):
    base = request.getfixturevalue(model)
    with pytest.raises(RefusalError, match=f"{name}.*train it without that module, or merge"):
        loader_for(base).check(write_adapter(tmp_path, base, **options))


@pytest.mark.parametrize(
    ("layer", "fault"), [(1, "that block is of another kind"), (2, "the model has 2 blocks")]
)
def test_an_adapter_for_other_layers_is_refused_with_the_cause(qwen, tmp_path, layer, fault):
    adapter = write_adapter(tmp_path, qwen)
    edit_tensors(adapter / WEIGHTS, {f"{_QKV}.lora_A.weight".replace(".0.", f".{layer}."): torch.ones(4, 32)})
    with pytest.raises(RefusalError, match=fault):
        loader_for(qwen).check(adapter)


def test_lora_on_the_draft_head_is_reported_and_left_out(qwen, tmp_path):
    judged = write_adapter(tmp_path / "judged", qwen)
    adapter = shutil.copytree(judged, tmp_path / "served")
    path = "base_model.model.mtp.layers.0.mlp.up_proj"
    edit_tensors(adapter / WEIGHTS, {f"{path}.lora_{factor}.weight": torch.ones(4, 4) for factor in "AB"})
    assert "mtp.layers" in loader_for(qwen).check(adapter).warnings[0]
    check(qwen, adapter, qwen, judged)


def test_the_doubled_q_proj_takes_the_fast_path_on_each_shard(qwen, tmp_path):
    adapter = write_adapter(tmp_path, qwen)
    for loader in [loader_for(qwen), loader_for(qwen, 1, 2)]:
        _, updates, _ = loader._fast.read(adapter)
        assert numbers_of(updates) == numbers_of(loader._read(adapter, None, shapes_only=False)[0])
