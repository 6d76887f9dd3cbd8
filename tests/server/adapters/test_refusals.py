"""An adapter is applied whole, or refused with the reason."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorikeet_server.adapters import fast_load
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import Shard
from tests.support.tiny_models import edit_json, edit_tensors, write_adapter, write_model

PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.1.self_attn.q_proj"
TABLES = "lm_head", "model.embed_tokens"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def assert_refused(shard, folder, reason):
    """Before any room is set aside, and again if the files change after that."""
    with pytest.raises(RefusalError, match=reason):
        shard.loader.check(folder)
    with pytest.raises(RefusalError, match=reason):
        shard.loader.load(folder, 1 << 30)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({A: None}, "q_proj.lora_A.weight is missing"),
        ({B: None}, "q_proj.lora_B.weight is missing"),
        ({A: torch.ones(32, 4)}, rf"{A} has the shape \[32, 4\]"),
        ({B: torch.ones(32, 4, 1)}, f"{B} has the shape"),
        ({A: torch.ones(0)}, f"{A} has the shape"),
        ({A: torch.ones(6, 32), B: torch.ones(32, 6)}, f"{A} has rank 6.*says 4"),
        ({A: torch.ones(4, 32, dtype=torch.int8)}, f"{A}.*I8"),
        ({A.removeprefix(PREFIX): torch.ones(4, 32)}, "twice"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector"),
        ({f"{Q}.lora_B.bias": torch.ones(32)}, "lora_B.bias"),
        ({f"{Q}.base_layer.bias": torch.ones(32)}, "base_layer.bias"),
        ({f"{PREFIX}lm_head.weight": torch.ones(96, 31)}, "lm_head.weight has the shape"),
        ({f"{PREFIX}lm_head.weight": torch.ones(99, 32)}, "99 tokens.*embedding are missing"),
        ({f"{PREFIX}model.embed_tokens.weight": torch.ones(99, 32)}, "99 tokens.*head are missing"),
        ({f"{PREFIX}{table}.weight": torch.ones(105, 32) for table in TABLES}, "--max-added-tokens 9"),
        (
            {f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta": torch.ones(1, 32)},
            "tokens_delta has the",
        ),
        ({f"{PREFIX}model.norm.lora_A.weight": torch.ones(4, 32)}, "for the norm"),
        ({f"{PREFIX}model.norm.bias": torch.ones(32)}, "nothing that.*norm.bias"),
        ({f"{PREFIX}value_head.weight": torch.ones(1, 32)}, "value_head.weight"),
        ({A.replace("q_proj", "Wqkv"): torch.ones(4, 32)}, "Wqkv"),
        ({A.replace("layers.1", "layers.01"): torch.ones(4, 32)}, r"layers\.01"),
    ],
)
def test_a_tensor_without_a_place_is_named(shard, folder, changes, reason):
    edit_tensors(folder / WEIGHTS, changes)
    assert_refused(shard, folder, reason)


def test_another_prefix_is_refused_and_not_ignored(shard, folder):
    tensors = load_file(folder / WEIGHTS)
    renamed = {name.replace(".layers", ".language_model.layers"): each for name, each in tensors.items()}
    save_file(renamed, folder / "renamed")
    (folder / "renamed").replace(folder / WEIGHTS)
    assert_refused(shard, folder, "language_model")


def test_fused_and_split_pairs_for_one_part_are_refused(shard, folder):
    """No base has both modules, so PEFT would drop one pair."""
    fused = {A: torch.ones(4, 32), B: torch.ones(64, 4)}
    edit_tensors(folder / WEIGHTS, {name.replace("q_proj", "qkv_proj"): each for name, each in fused.items()})
    edit_json(folder / CONFIG, target_modules=".*")
    assert_refused(shard, folder, "q_proj and .*qkv_proj")


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [1]},
    ],
    ids=str,
)
def test_what_the_config_promises_and_the_file_lacks_is_refused(shard, folder, fields):
    edit_json(folder / CONFIG, **fields)
    assert_refused(shard, folder, f"(?=.*missing).*`{next(iter(fields))}`")


def test_an_alora_that_would_act_before_its_invocation_is_refused(shard, llama, tmp_path):
    write_adapter(tmp_path, llama, modules_to_save=["norm"], alora_invocation_tokens=[5])
    assert_refused(shard, tmp_path, "aLoRA.*norm.weight")


def test_an_adapter_is_not_measured_against_base_files_that_have_changed(tmp_path):
    base = write_model(tmp_path / "base")
    shard, dora = Shard(base), write_adapter(tmp_path / "dora", base, use_dora=True)
    write_model(base, seed=1)
    with pytest.raises(RefusalError, match="start the server again"):
        shard.load(dora)


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": ["proj"]},
        {"target_modules": "q_proj|v_proj|down_proj"},
        {"exclude_modules": ["v_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1]},
    ],
    ids=str,
)
def test_tensors_that_peft_would_drop_are_refused(shard, folder, fields):
    edit_json(folder / CONFIG, **fields)
    assert_refused(shard, folder, f"`{next(iter(fields))}`.*omits")


@pytest.mark.parametrize(
    "config", [{"num_hidden_layers": 1}, {"hidden_size": 64}, {"num_key_value_heads": 4}], ids=str
)
def test_an_adapter_of_another_base_is_refused(ordinary_adapter, tmp_path, config):
    shard = Shard(write_model(tmp_path, "llama", **config))
    assert_refused(shard, ordinary_adapter, "model.layers.*the model that it was trained on")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.unlink(), f"{WEIGHTS} is missing"),
        (
            lambda path: path.rename(path.with_suffix(".bin")).write_bytes(b"PK"),
            "adapter_model.bin is damaged",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "not a whole safetensors file"),
        (lambda path: save_file({}, path), "no tensors"),
        (lambda path: path.with_name(CONFIG).unlink(), f"{CONFIG} is missing"),
        (lambda path: path.with_name(CONFIG).write_text('{"r": 4'), "not valid JSON"),
    ],
)
def test_damaged_files_are_explained(shard, folder, damage, reason):
    damage(folder / WEIGHTS)
    assert_refused(shard, folder, reason)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("phi3-unsloth-empty-weights-file", "no tensors"), ("phi3-unsloth-lfs-pointer-weights", "git lfs pull")],
)
def test_real_damaged_files_are_explained(shard, corpus, name, reason):
    assert_refused(shard, corpus / "adapters" / name, reason)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_weight_that_is_not_finite_is_found(shard, folder, dtype, value):
    tensor = torch.ones(32, 4, dtype=dtype)
    tensor[17, 1] = value
    edit_tensors(folder / WEIGHTS, {B: tensor})
    with pytest.raises(RefusalError, match=f"{B} holds NaN or infinity"):
        shard.load(folder)


def test_an_adapter_that_has_outgrown_its_room_is_refused(shard, folder):
    with pytest.raises(RefusalError, match="changed"):
        shard.loader.load(folder, shard.loader.check(folder).size_bytes - 1)


@pytest.mark.parametrize("rewritten", [WEIGHTS, CONFIG])
@pytest.mark.parametrize("way", ["short", "long"])
def test_files_that_are_rewritten_during_the_load_are_refused(shard, folder, monkeypatch, rewritten, way):
    owner, name = (fast_load, "_is_finite") if way == "short" else (SafetensorsFile, "read")
    read = getattr(owner, name)
    if way == "long":
        monkeypatch.setattr(fast_load.FastLoader, "read", lambda *_: None)

    def read_and_rewrite(file, *window):
        if rewritten == CONFIG:
            edit_json(folder / CONFIG, lora_alpha=16)
        else:
            with (folder / WEIGHTS).open("ab") as growing:
                growing.write(b" ")
        return read(file, *window)

    monkeypatch.setattr(owner, name, read_and_rewrite)
    with pytest.raises(RefusalError, match="changed"):
        shard.load(folder)
