"""One adapter in the files that other tools write, and in files that are damaged at random."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import MLX_WEIGHTS, PICKLED_WEIGHTS, WEIGHTS
from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.support.tiny_models import Judge, edit_json, load, prompt, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RICH = {"use_dora": True, "modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [44]}


@pytest.fixture(scope="module")
def rich(llama, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("rich"), llama, **RICH)


def tensors_of(adapter):
    return {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}


def assert_served_like(shard, served, llama, original):
    (answer,) = shard.generate([Request(prompt(9), served)], 2)
    assert answer.distance(Judge(llama, original)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(llama)) > CLEARLY_WRONG


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.", "module.base_model.model._orig_mod."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        (".lora_A.", ".lora_A.my-run."),
    ],
)
def test_wrappers_and_names(shard, llama, rich, tmp_path, old, new):
    shutil.copy(rich / CONFIG, tmp_path)
    save_file({name.replace(old, new): each for name, each in tensors_of(rich).items()}, tmp_path / WEIGHTS)
    assert_served_like(shard, tmp_path, llama, rich)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_of_the_whole_raw_state_dict_takes_no_more_room(shard, llama, rich, tmp_path, zipped):
    shutil.copy(rich / CONFIG, tmp_path)
    torch.save(
        load(llama, rich).state_dict(), tmp_path / PICKLED_WEIGHTS, _use_new_zipfile_serialization=zipped
    )
    assert_served_like(shard, tmp_path, llama, rich)
    assert shard.loader.check(tmp_path) == shard.loader.check(rich)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_any_float_type(shard, llama, folder, tmp_path, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in tensors_of(folder).items()}
    widened = shutil.copytree(folder, tmp_path / "widened")
    save_file({name: tensor.float() for name, tensor in tensors.items()}, widened / WEIGHTS)
    save_file(tensors, folder / WEIGHTS)
    assert_served_like(shard, folder, llama, widened)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx(shard, llama, tmp_path, kind):
    original = write_adapter(tmp_path / "peft", llama, use_dora=kind == "dora", lora_alpha=12)
    endings, tensors = (
        {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"},
        {},
    )
    for name, tensor in tensors_of(original).items():
        ((old, new),) = (pair for pair in endings.items() if name.endswith(pair[0]))
        tensors[name.removeprefix("base_model.model.").replace(old, new)] = tensor.t().contiguous()
    save_file(tensors, tmp_path / MLX_WEIGHTS)
    config = {"fine_tune_type": kind, "iters": 5, "lora_parameters": {"rank": 4, "alpha": 99, "scale": 3.0}}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    assert_served_like(shard, tmp_path, llama, original)


def load_or_refuse(shard, folder):
    """Any other exception fails the test."""
    try:
        shard.loader.load(folder, shard.loader.check(folder).size_bytes)
    except RefusalError:
        return "refused"
    return "loaded"


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, PICKLED_WEIGHTS])
def test_random_damage_to_a_file(shard, rich, tmp_path, name):
    folder, rng, results = shutil.copytree(rich, tmp_path / "adapter"), random.Random(0), set()
    if name == PICKLED_WEIGHTS:
        torch.save(tensors_of(rich), folder / name)
        (folder / WEIGHTS).unlink()
    clean = (folder / name).read_bytes()
    for _ in range(150):
        damaged = bytearray(clean)
        damaged[rng.randrange(min(len(clean), 6000))] = rng.choice(b'0123456789 "[]{},-.eE\x00\xff')
        (folder / name).write_bytes(damaged[: rng.randrange(len(clean))] if rng.random() < 0.1 else damaged)
        results.add(load_or_refuse(shard, folder))
    assert "refused" in results


def test_random_fields_and_shapes(shard, rich, tmp_path):
    rng, tensors, results = random.Random(0), tensors_of(rich), set()
    fields = list(json.loads((rich / CONFIG).read_text()))
    values = [
        None,
        True,
        0,
        -1,
        10**30,
        0.5,
        "",
        "(",
        "lm_head",
        [],
        [0],
        [10**9],
        ["mlp"],
        [[]],
        {},
        {"": [1]},
        {"(": 2},
    ]
    shapes = [(), (0,), (32,), (96,), (0, 32), (1, 32), (97, 32), (4, 96), (32, 4), (4, 32, 1)]
    for _ in range(300):
        shutil.copy(rich / CONFIG, tmp_path)
        changed = dict(tensors)
        if rng.random() < 0.5:
            edit_json(tmp_path / CONFIG, **{rng.choice(fields): rng.choice(values)})
        else:
            module = rng.choice(["lm_head", "model.embed_tokens", "model.norm", "model.layers.0.mlp.up_proj"])
            ending = rng.choice(
                [
                    "weight",
                    "bias",
                    "lora_A.weight",
                    "lora_b",
                    "m",
                    "lora_embedding_A",
                    "token_adapter.trainable_tokens_delta",
                ]
            )
            changed[f"base_model.model.{module}.{ending}"] = torch.ones(rng.choice(shapes))
        save_file(changed, tmp_path / WEIGHTS)
        results.add(load_or_refuse(shard, tmp_path))
    assert results == {"loaded", "refused"}
