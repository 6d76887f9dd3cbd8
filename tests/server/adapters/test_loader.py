import shutil

import pytest
import torch
from safetensors.torch import load_file

from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from tests.server.rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.tiny_models import Judge, edit_json, edit_tensors, prompt, write_adapter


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
