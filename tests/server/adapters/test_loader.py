import shutil
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from lorikeet_proto.shard_pb2 import Blend
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, edit_tensors, load, prompt, write_adapter


def digest(shard, folder):
    return shard.loader.load(folder, 1 << 30).digest


def rename_tensors(folder, old, new):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    edit_tensors(folder / WEIGHTS, dict.fromkeys(tensors) | renamed)


def test_the_digest_ignores_what_cannot_change_the_answer(shard, ordinary_adapter, folder):
    edit_json(folder / CONFIG, lora_dropout=0.3, lora_alpha=4, use_rslora=True)  # the scale is still 2
    rename_tensors(folder, "base_model.model.", "")
    assert digest(shard, folder) == digest(shard, ordinary_adapter)


@pytest.mark.parametrize(
    "fields", [{"lora_alpha": 8.000001}, {"use_rslora": True}, {"alpha_pattern": {"1.mlp.down_proj": 9}}]
)
def test_the_digest_follows_every_scale(shard, folder, fields):
    before = digest(shard, folder)
    edit_json(folder / CONFIG, **fields)
    assert digest(shard, folder) != before


def test_the_digest_follows_every_tensor(shard, folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    digests = {digest(shard, folder)}
    for name, tensor in tensors.items():
        tensor[-1, -1] += 1e-3
        edit_tensors(folder / WEIGHTS, {name: tensor})
        digests.add(digest(shard, folder))
    assert len(digests) == 1 + len(tensors)


def test_the_digest_follows_the_place(shard, llama, tmp_path):
    before = digest(shard, write_adapter(tmp_path, llama, target_modules=["k_proj"]))
    rename_tensors(tmp_path, "k_proj", "v_proj")
    edit_json(tmp_path / CONFIG, target_modules=["v_proj"])
    assert digest(shard, tmp_path) != before


def test_a_check_reads_no_weights_and_counts_the_true_rank(llama, tmp_path, monkeypatch):
    patterns = {"target_modules": ["q_proj", "down_proj"], "rank_pattern": {"1.mlp.down_proj": 50}}
    tensors = load_file(write_adapter(tmp_path, llama, **patterns) / WEIGHTS)
    shard = Shard(llama, "reference", dtype="bfloat16")
    monkeypatch.delattr(SafetensorsFile, "read")
    assert shard.loader.check(tmp_path).size_bytes == sum(map(torch.numel, tensors.values())) * 2


def test_a_loaded_adapter_needs_its_files_no_longer(llama, ordinary_adapter, folder, kernels, monkeypatch):
    shard = Shard(llama, kernels)
    number = shard.load(folder)
    (folder / WEIGHTS).write_bytes(b"")
    shutil.rmtree(folder)
    monkeypatch.setattr(shard, "load", lambda _: number)
    (answer,) = shard.generate([Request(prompt(9), folder)])
    assert answer.distance(Judge(llama, ordinary_adapter)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(llama)) > CLEARLY_WRONG


def test_targets_that_the_base_lacked_in_training_are_reported(phi3, tmp_path, caplog):
    write_adapter(tmp_path, phi3, target_modules=["q_proj", "Wqkv", "o_proj"])
    (answer,) = Shard(phi3).generate([Request(prompt(9), tmp_path)])
    assert answer.distance(Judge(phi3, tmp_path)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(phi3)) > CLEARLY_WRONG
    assert 'no tensors for its targets ["Wqkv", "q_proj"]' in caplog.text


def test_an_ordinary_adapter_logs_nothing(shard, folder, caplog):
    shard.load(folder)
    assert not caplog.records


def zero(folder, matrix):
    tensors = load_file(folder / WEIGHTS)
    edit_tensors(folder / WEIGHTS, {name: 0 * each for name, each in tensors.items() if matrix in name})


def untrained(folder, base, **options):
    get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", **options)).save_pretrained(folder)


NO_OPS = {
    "alpha 0": (lambda folder, _: edit_json(folder / CONFIG, lora_alpha=0), "scale is 0"),
    "alpha 0 in float32": (lambda folder, _: edit_json(folder / CONFIG, lora_alpha=1e-60), "scale is 0"),
    "a pattern of 0": (lambda folder, _: edit_json(folder / CONFIG, alpha_pattern={".*": 0}), "scale is 0"),
    "A is 0": (lambda folder, _: zero(folder, "lora_A"), "before any training"),
    "untrained": (untrained, "before any training"),
    "untrained DoRA": (partial(untrained, use_dora=True), "before any training"),
    "untrained copies": (partial(untrained, modules_to_save=["lm_head", "norm"]), "before any training"),
    "never invoked": (
        lambda folder, _: edit_json(folder / CONFIG, alora_invocation_tokens=[96]),
        "vocabulary",
    ),
}


@pytest.mark.parametrize(("change", "cause"), NO_OPS.values(), ids=NO_OPS)
def test_an_adapter_that_changes_nothing_is_served_with_one_warning(
    shard, llama, folder, caplog, change, cause
):
    change(folder, llama)
    shard.load(folder)
    (answer,) = shard.route([Request(prompt(9), folder)], 1)
    assert answer.distance(Judge(llama)) < FLOAT32_TOLERANCE
    (warning,) = caplog.messages
    assert "gives the base model's answers" in warning and cause in warning


def test_a_blend_with_weights_of_0_is_reported(shard, folder, caplog):
    shard.blends[folder] = Blend(folders=[str(folder)] * 2, weights=[0, 0], strategy="linear")
    shard.load(folder)
    assert "blended from" in caplog.text and "gives the base model's answers" in caplog.text


def test_an_adapter_that_is_idle_only_in_part_is_not_reported(shard, llama, folder, tmp_path, caplog):
    zero(folder, "layers.0")
    edit_json(folder / CONFIG, alpha_pattern={"q_proj": 0})
    shard.load(folder)
    for name, options in {"dora": {"use_dora": True}, "norm": {"modules_to_save": ["norm"]}}.items():
        shard.load(write_adapter(tmp_path / name, llama, lora_alpha=0, **options))
    assert not caplog.records
