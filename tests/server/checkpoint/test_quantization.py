"""What no library writes on demand: the oddities and faults of checkpoints that come quantised."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.quantization.config import read_quantization_config
from lorikeet_server.checkpoint.reader import open_checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from tests.support.tiny_models import edit_json, edit_tensors

Q, K = (f"model.layers.0.self_attn.{part}_proj" for part in "qk")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def words(shape, value):
    return torch.full(shape, value).int()


@pytest.fixture
def folder(llama, tmp_path):
    """GPTQ, with every code 9, every zero point 8 and every scale 0.5."""
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    changes = {}
    for name, weight in load_file(llama / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            module, (out_features, in_features) = name.removesuffix("weight"), weight.shape
            changes[name] = None
            changes[module + "qweight"] = words((in_features // 8, out_features), 0x99999999)
            changes[module + "qzeros"] = words((in_features // 16, out_features // 8), 0x77777777)
            changes[module + "scales"] = torch.full((in_features // 16, out_features), 0.5).half()
    change(tmp_path, changes)
    return tmp_path


def change(folder, tensors=None, **config):
    edit_tensors(folder / "model.safetensors", tensors or {})
    edit_json(folder / "config.json", quantization_config=GPTQ | config)


def read(folder, quantize=""):
    """The first block's q, and how the weights would be held."""
    partition = Partition(read_spec(folder))
    with open_checkpoint(folder, partition.spec) as checkpoint:
        return checkpoint.read(partition.spec.linears[0, "q"], "weight", partition), choose_precision(
            partition, quantize, checkpoint
        )


@pytest.mark.parametrize(("layout", "word"), [("gptq", 0x88888808 - 0x11111111), ("gptq_v2", 0x88888808)])
def test_a_zero_point_of_0_leaves_its_neighbours_alone(folder, layout, word):
    change(folder, {f"{Q}.qzeros": words((2, 4), word)}, checkpoint_format=layout)
    assert read(folder)[0][:8, 0].tolist() == [0.5, 4.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]


def test_the_second_format_under_the_firsts_name_is_refused(folder):
    change(folder, {f"{Q}.qzeros": words((2, 4), 0x88888888)}, sym=True)
    with pytest.raises(RefusalError, match='set `checkpoint_format` to "gptq_v2"'):
        read(folder)


def test_a_pickle_with_its_config_beside_it(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", without=["quantization_config"])
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 16}))
    weight, precision = read(folder)
    assert (weight == 0.5).all() and precision.describe("bfloat16") == "int4 from gptq"


def test_parts_whose_groups_differ_are_dequantised(folder):
    change(folder, {f"{K}.g_idx": torch.arange(32).int() % 2})
    kept = read(folder)[1].kept
    assert read_spec(folder).projections[0, "qkv"] not in kept and len(kept) == 7


def test_a_config_that_outlived_its_quantised_weights(llama, tmp_path):
    change(shutil.copytree(llama, tmp_path, dirs_exist_ok=True))
    assert read(tmp_path)[1].describe("bfloat16") == ""


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"scales": None}, "scales is missing"),
        ({"scales": words((2, 32), 1)}, "scales has the type int32"),
        ({"scales": torch.ones(4, 32), "qzeros": words((4, 4), 0)}, "none of the config's group sizes"),
        ({"qweight": words((3, 32), 0)}, r"qweight has the shape \[3, 32\] instead of \[4, 32\]"),
        ({"g_idx": words((32,), 2)}, "groups outside the 2"),
        ({"bias": torch.ones(32)}, "bias.*no place"),
        ({"weight": torch.ones(32, 32)}, "weight.*no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(folder, tensors, message):
    change(folder, {f"{Q}.{name}": tensor for name, tensor in tensors.items()})
    with pytest.raises(RefusalError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "qweight has the shape"),
        ({"quant_method": "fp8"}, "no tensor"),
        (None, "no tensor .*_proj.weight"),
    ],
)
def test_a_config_of_another_format_is_refused(folder, config, message):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(RefusalError, match=message):
        read(folder)


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8"}, GPTQ])
def test_fp8_weights_are_never_read_without_their_scales(llama, tmp_path, config):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    tensors = {f"{Q}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)}
    change(tmp_path, tensors if config else tensors | {f"{Q}.weight_scale": torch.tensor(2.0)})
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(RefusalError, match="weight_scale"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | {"bits": 3}, "3 for `bits`"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}}}, "num_bits"),
        *(({"quant_method": method}, method) for method in ("exl2", "hqq", "aqlm", "modelopt")),
        ("gptq", "gptq"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, named):
    with pytest.raises(RefusalError, match=f"{named}.*use the original checkpoint"):
        read_quantization_config(tmp_path, {"quantization_config": config})


def test_memory_is_counted_as_the_weights_are_held(folder):
    spec = read_spec(folder)
    blocks, table = spec.layer_parameters, spec.vocab_size * spec.hidden_size
    # Groups of 16 are padded to 32 places, which take 16 bytes and a word.
    assert read(folder)[1].weight_bytes(2) == blocks * 20 / 16 + (spec.parameters - blocks) * 2
    assert read(folder, "int8")[1].weight_bytes(2) == blocks + table * 3
