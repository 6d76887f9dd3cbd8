import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, edit_tensors, prompt, write_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path / "sharded", "llama", max_shard_size="40KB")


def distance(folder, judged):
    (answer,) = Shard(folder).generate([Request(prompt(9))])
    return answer.distance(Judge(judged))


@pytest.mark.parametrize("tables", ["both, different", "both, equal", "embedding", "head"])
def test_a_tied_checkpoint_uses_the_tables_that_transformers_uses(folder, tables):
    embedding = load_file(folder / "model.safetensors")[EMBEDDING].clone()
    changes = {"both, equal": {HEAD: embedding}, "embedding": {HEAD: None}, "head": {EMBEDDING: None}}
    edit_tensors(folder / "model.safetensors", changes.get(tables, {}))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert distance(folder, folder) < FLOAT32_TOLERANCE


def test_tensors_beside_the_model_are_reported_and_old_rotary_buffers_are_not(folder, llama, caplog):
    spare = {"v_head.weight": torch.ones(3), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_tensors(folder / "model.safetensors", spare)
    assert distance(folder, llama) < FLOAT32_TOLERANCE
    assert "v_head.weight" in caplog.text and "inv_freq" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({HEAD: None}, f"no tensor {HEAD}"),
        ({f"{UP}.weight": None}, f"no tensor {UP}.weight"),
        ({f"{UP}.weight": torch.ones(32, 48)}, rf"{UP}.weight has the shape \[32, 48\].*\[48, 32\]"),
        ({f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)}, f"{UP}.weight.*I8"),
        ({f"{UP}.bias": torch.ones(48)}, f"{UP}.bias.*no place"),
        ({"lm_head.bias": torch.ones(96)}, "lm_head.bias.*no place"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(folder, changes, reason):
    edit_tensors(folder / "model.safetensors", changes)
    with pytest.raises(RefusalError, match=reason):
        Shard(folder)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"num_hidden_layers": 1}, "model.layers.1.*no place"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"mlp_bias": True}, "no tensor .*bias"),
        ({"vocab_size": 100}, f"{EMBEDDING} has the shape"),
        ({"model_type": "phi3"}, "no tensor .*qkv_proj"),
    ],
)
def test_the_config_of_another_model_is_refused(folder, fields, reason):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(RefusalError, match=reason):
        Shard(folder)


def test_other_formats_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "model.onnx")
    with pytest.raises(RefusalError, match=r"neither model\.safetensors nor"):
        Shard(folder)


@pytest.mark.parametrize("removed", ["model.safetensors", "config.json"])
def test_a_folder_of_gguf_is_recognised(folder, removed):
    (folder / removed).rename(folder / "phi.Q4_K_M.gguf")
    with pytest.raises(RefusalError, match=r"GGUF weights \(phi.Q4_K_M.gguf\).*--quantize"):
        Shard(folder)


def as_pickles(folder, **options):
    for path in folder.glob("model*"):
        target = folder / ("pytorch_" + path.name.replace(".safetensors", ".bin"))
        if path.suffix == ".json":
            target.write_text(
                path.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
            )
        else:
            torch.save(load_file(path), target, **options)
        path.unlink()
    return folder


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_single_or_sharded(folder, sharded, llama, zipped):
    for each in (folder, sharded):
        assert distance(as_pickles(each, _use_new_zipfile_serialization=zipped), llama) < FLOAT32_TOLERANCE


def test_code_in_a_pytorch_file_is_not_run(folder, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({HEAD: Code()}, as_pickles(folder) / "pytorch_model.bin")
    with pytest.raises(RefusalError, match="could run code"):
        Shard(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "not a whole PyTorch file"),
        (lambda path: path.write_bytes(b""), "not a whole PyTorch file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: torch.save({"state_dict": torch.load(path)}, path), "more than tensors"),
        (lambda path: torch.save(torch.load(path) | {HEAD: torch.ones(96, 32).char()}, path), "int8"),
    ],
)
def test_a_bad_pytorch_file_is_explained(folder, damage, reason):
    damage(as_pickles(folder) / "pytorch_model.bin")
    with pytest.raises(RefusalError, match=reason):
        Shard(folder)


def test_a_missing_shard_is_named(sharded):
    missing = sorted(sharded.glob("model-*.safetensors"))[1]
    missing.unlink()
    with pytest.raises(RefusalError, match=f"{missing.name} is missing"):
        Shard(sharded)


@pytest.mark.parametrize("weight_map", [None, [], {HEAD: 1}])
def test_a_broken_index_is_refused(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    with pytest.raises(RefusalError, match="weight_map"):
        Shard(sharded)


def test_a_spare_tensor_is_refused_even_if_the_index_leaves_it_out(sharded):
    shard = json.loads((sharded / INDEX).read_text())["weight_map"][HEAD]
    edit_tensors(sharded / shard, {f"{UP}.bias": torch.ones(48)})
    with pytest.raises(RefusalError, match=f"{UP}.bias.*no place"):
        Shard(sharded)


@pytest.mark.parametrize("spare", ["a.safetensors", "z.safetensors"])
def test_of_a_tensor_in_two_shards_the_one_that_transformers_takes_is_used(sharded, spare):
    weight_map = json.loads((sharded / INDEX).read_text())["weight_map"]
    embedding = load_file(sharded / weight_map[EMBEDDING])[EMBEDDING]
    save_file({HEAD: -embedding, EMBEDDING: embedding}, sharded / spare, metadata={"format": "pt"})
    edit_json(sharded / INDEX, weight_map=weight_map | {EMBEDDING: spare})
    assert distance(sharded, sharded) < FLOAT32_TOLERANCE
