"""LoRA on experts and routers in each layout. PEFT makes the adapters, or judges them in its layout."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from lorikeet.commands.verify.peft_side import ObstacleError, judge
from lorikeet_proto.shard_pb2 import Blend
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.errors import RefusalError
from tests.support.expert_models import assert_serves
from tests.support.shard_rig import Shard
from tests.support.tiny_models import (
    TINY,
    Judge,
    edit_json,
    edit_tensors,
    load,
    train_at_random,
    write_adapter,
    write_model,
)

# Experts' `down_proj` is square, as in the real gpt-oss. Past ten experts, a file's order isn't theirs.
MODELS = {
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 12},
    "gpt_oss": {"intermediate_size": 32},
    "mixtral": {},
}
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
LAYER = "base_model.model.model.layers.1.mlp"
SPLIT = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {each: write_model(tmp_path_factory.mktemp(each), each, **MODELS[each]) for each in MODELS}


def write_fused(folder, base, parameters=FUSED, **options):
    options = {"r": 3, "lora_alpha": 24, "target_modules": [], "target_parameters": parameters} | options
    return write_adapter(folder, base, **options)


def write_tensors(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6} | config))
    return folder


def check(base, adapter, served=None, model=None):
    """`served` is the adapter in another layout. `model` judges an adapter that PEFT can't load."""
    judge = Judge(base, None if model else adapter)
    judge._model = model or judge._model
    shard = Shard(base)
    assert not shard.loader.check(served or adapter).warnings
    assert_serves(shard, served or adapter, judge, base)
    return shard


@pytest.mark.parametrize(
    ("family", "parameters", "options"),
    [
        ("qwen3_moe", FUSED[:1], {}),
        ("qwen3_moe", ["down_proj"], {}),
        ("gpt_oss", FUSED[1:], {}),
        ("gpt_oss", ["0.mlp.experts.gate_up_proj", "down_proj"], {"use_rslora": True}),
        ("gpt_oss", FUSED, {"rank_pattern": {"gate_up_proj": 5}, "alpha_pattern": {r"1\..*down_proj": 7}}),
        ("qwen3_moe", ["mlp.gate.weight"], {"rank_pattern": {"gate.weight": 2, "gate": 5}}),
        ("mixtral", ["q_proj.weight"], {"target_modules": ["v_proj"], "alpha_pattern": {"q_proj": 1}}),
        ("gpt_oss", FUSED, {"modules_to_save": ["router"]}),
    ],
    ids=str,
)
def test_target_parameters(bases, tmp_path, family, parameters, options):
    check(bases[family], write_fused(tmp_path, bases[family], parameters, **options))


def write_exchanged(folder, base, parameters, version):
    """Older releases of PEFT differ from today's only in how they read `is_transposed`."""
    model = load(base)
    experts = [layer.mlp.experts for layer in model.model.layers]

    def flip():
        for each in experts:
            each.is_transposed = not each.is_transposed

    flip()
    model = get_peft_model(
        model, LoraConfig(r=3, lora_alpha=24, target_modules=[], target_parameters=parameters)
    )
    flip()
    train_at_random(model).save_pretrained(folder)
    edit_json(folder / CONFIG, peft_version=version)
    return model


@pytest.mark.parametrize(
    ("family", "parameters", "version"),
    [
        *(("qwen3_moe", FUSED[1:], version) for version in ("0.18.1", "0.18.2.dev0", "0.19.0")),
        ("gpt_oss", FUSED[1:], "0.19.0"),
        # The shapes of `gate_up_proj` speak for `down_proj` too.
        ("qwen3_moe", FUSED, None),
        ("gpt_oss", FUSED, "0.22.0"),
    ],
    ids=str,
)
def test_a_and_b_with_their_roles_exchanged(bases, tmp_path, family, parameters, version):
    check(bases[family], tmp_path, model=write_exchanged(tmp_path, bases[family], parameters, version))


@pytest.mark.parametrize(
    ("family", "served", "refused"),
    [
        ("qwen3_moe", ["0.19.1", "0.19.2.dev0"], [None, "0.19.1.dev0", "main"]),
        ("gpt_oss", [None, "0.18.1", "0.19.1"], ["0.18.2.dev0", "0.19.1.dev0"]),
    ],
)
def test_a_square_matrix_needs_a_version_that_tells(bases, tmp_path, family, served, refused):
    adapter = write_fused(tmp_path, bases[family], FUSED[1:])
    for version in served:
        edit_json(adapter / CONFIG, peft_version=version)
        shard = check(bases[family], adapter)
    for version in refused:
        edit_json(adapter / CONFIG, peft_version=version)
        with pytest.raises(RefusalError, match=r"down_proj is square.*`peft_version`"):
            shard.load(adapter)


def by_parameter(**layouts):
    parameters = {name: {"lora_B_layout": layout} for name, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"lora_A_layout": "grouped_by_expert", "parameters": parameters}}


@pytest.mark.parametrize(
    ("grouped", "record"),
    [
        (".lora_B", {"lora_B_layout": "grouped_by_expert"}),
        (".lora_B", {"auto_mapping": {"unsloth_fixed": True, "lora_B_layout": "grouped_by_expert"}}),
        ("experts.lora_B", by_parameter(gate_up_proj="rank_major", down_proj="grouped_by_expert")),
        ("experts.lora_B", by_parameter(down_proj="grouped_by_expert") | {"lora_B_layout": "rank_major"}),
    ],
)
def test_unsloths_order_of_b(bases, tmp_path, grouped, record):
    base = bases["qwen3_moe"]
    adapter = write_fused(tmp_path / "peft", base)
    own = shutil.copytree(adapter, tmp_path / "unsloth")
    tensors = load_file(own / WEIGHTS).items()
    edit_tensors(
        own / WEIGHTS, {name: b.unflatten(1, (3, -1)).mT.flatten(1) for name, b in tensors if grouped in name}
    )
    edit_json(own / CONFIG, auto_mapping={"unsloth_fixed": True})
    with pytest.raises(RefusalError, match="without `lora_B_layout`"):
        Shard(base).load(own)
    edit_json(own / CONFIG, **record)
    check(base, adapter, own)


def test_rank_one_has_only_one_order(bases, tmp_path):
    adapter = write_fused(tmp_path / "peft", bases["qwen3_moe"], r=1, lora_alpha=8)
    own = shutil.copytree(adapter, tmp_path / "unsloth")
    edit_json(own / CONFIG, auto_mapping={"unsloth_fixed": True})
    check(bases["qwen3_moe"], adapter, own)


def stacks(base, block="mlp", shared=False):
    """Random LoRA in Tinker's layout. If `shared`, the factor on the residual stream's side is."""
    experts, hidden, inner = load(base).model.layers[0].mlp.experts.down_proj.shape
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer in range(2):
        for name, (outputs, inputs) in {
            "w1": (inner, hidden),
            "w3": (inner, hidden),
            "w2": (hidden, inner),
        }.items():
            for factor, shape in {"A": (3, inputs), "B": (outputs, 3)}.items():
                count = 1 if shared and (factor == "B") == (name == "w2") else experts
                path = f"base_model.model.model.layers.{layer}.{block}.experts.{name}.lora_{factor}.weight"
                tensors[path] = torch.randn(count, *shape, generator=generator) / 5
    return tensors, experts


def separate(tensors, experts, names=SPLIT):
    def renamed(name, expert):
        *path, module, factor, kind = name.split(".")
        return ".".join([*path, str(expert), names.get(module, module), factor, kind])

    return {
        renamed(name, at): each[at % len(each)] for name, each in tensors.items() for at in range(experts)
    }


@pytest.mark.parametrize(
    ("family", "block", "names"), [("qwen3_moe", "mlp", SPLIT), ("mixtral", "block_sparse_moe", {})]
)
def test_a_module_for_each_expert(bases, tmp_path, family, block, names):
    targets = [names.get(each, each) for each in SPLIT]
    adapter = write_tensors(tmp_path, separate(*stacks(bases[family], block), names), target_modules=targets)
    assert check(bases[family], adapter).loader._fast.find(adapter), "its experts are views of the file"
    assert judge(str(bases[family]), str(adapter), TINY["vocab_size"], []), "inspect --verify can judge it"


def test_some_experts_with_other_ranks_and_scales(bases, tmp_path):
    """PEFT is given zeros for what is missing, and the scale in B."""
    base, (whole, own) = bases["qwen3_moe"], (separate(*stacks(bases["qwen3_moe"])) for _ in range(2))
    for name in whole:
        if ".experts.2." in name or ".experts.10.up_proj" in name:
            whole[name] = torch.zeros_like(own.pop(name))
        elif ".experts.7." in name:
            own[name] = own[name][:2] if "_A" in name else own[name][:, :2]
            whole[name] = whole[name] * (1 if "_A" in name else torch.tensor([2, 2, 0]))
    patterns = {"rank_pattern": {r"7\.\w+": 2}, "alpha_pattern": {r"7\.\w+": 8}}
    adapter = write_tensors(tmp_path / "whole", whole, target_modules=[*SPLIT.values()])
    check(base, adapter, write_tensors(tmp_path / "own", own, **patterns))


@pytest.mark.parametrize("shared", [False, True])
def test_tinkers_stacks(bases, tmp_path, shared):
    base = bases["qwen3_moe"]
    tensors, experts = stacks(base, shared=shared)
    adapter = write_tensors(tmp_path / "peft", separate(tensors, experts), target_modules=[*SPLIT.values()])
    check(base, adapter, own := write_tensors(tmp_path / "tinker", tensors, target_modules="all-linear"))
    with pytest.raises(ObstacleError):
        judge(str(base), str(own), TINY["vocab_size"], [])


@pytest.mark.parametrize("writer", ["tinker", "unsloth"])
def test_other_names_for_gpt_oss(bases, tmp_path, writer):
    adapter = write_fused(tmp_path / "peft", bases["gpt_oss"], target_modules=["q_proj"])
    tensors = {}
    for name, tensor in load_file(adapter / WEIGHTS).items():
        if ".experts." not in name:
            tensors[name.replace("self_attn", "attn") if writer == "tinker" else name] = tensor
            continue
        is_a, is_down, ending = "_A" in name, "base_layer" not in name, name[name.index(".lora_") :]
        stack = tensor.unflatten(0, (-1, 3)) if is_a else tensor.unflatten(1, (3, -1)).movedim(2, 0)
        if writer == "unsloth":
            modules = {
                f"{'down' if is_down else 'gate_up'}_projs.{at}": each for at, each in enumerate(stack)
            }
        elif is_down:
            modules = {"w2": stack}
        else:
            modules = {each: stack if is_a else stack[:, first::2] for first, each in enumerate(("w1", "w3"))}
        tensors |= {
            f"{name.split('.experts')[0]}.experts.{path}{ending}": each for path, each in modules.items()
        }
    check(bases["gpt_oss"], adapter, write_tensors(tmp_path / writer, tensors, lora_alpha=24))


def test_blends(bases, tmp_path):
    """Each layout twice, with weights that add up to 1."""
    base = bases["qwen3_moe"]
    adapter = write_fused(tmp_path / "fused", base)
    other = write_tensors(tmp_path / "tinker", stacks(base, shared=True)[0])
    shard, folders = Shard(base), map(str, (adapter, other) * 2)
    shard.blends[Path("cat")] = blend = Blend(folders=folders, weights=[1.5, 1, -0.5, -1], strategy="cat")
    assert_serves(shard, Path("cat"), Judge(base, adapter), base)
    assert shard.loader.check(Path("cat"), blend).rank == 12
    blend.strategy = "linear"
    with pytest.raises(RefusalError, match="experts can't be blended by linear; use the merge_strategy cat"):
        shard.load(Path("cat"))


@pytest.fixture(scope="module")
def fused(bases, tmp_path_factory):
    return Shard(bases["qwen3_moe"]), write_fused(tmp_path_factory.mktemp("fused"), bases["qwen3_moe"])


def pair(module, *stack):
    return {
        f"{module}.lora_A.weight": torch.ones(*stack, 3, 32),
        f"{module}.lora_B.weight": torch.ones(*stack, 32, 3),
    }


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, {"r": 4}, r"need \[48, 32\] at the rank of 4"),
        ({}, {"target_parameters": None}, "which `target_parameters` in adapter_config.json omits"),
        ({}, {"target_parameters": FUSED[:1]}, r"experts\.lora_B\.weight has the shape"),
        ({}, {"use_dora": True}, "`use_dora` and adapts experts"),
        ({}, by_parameter(down_proj="mixed"), "doesn't say which layer has which"),
        ({"lora_B.weight": None}, {}, "lacks its other half"),
        ({"0.up_proj.weight": torch.ones(32, 32)}, {}, "only plain LoRA"),
        ({"gate_up_proj": torch.ones(12, 64, 32)}, {}, "only plain LoRA"),
        (pair("3.up_proj"), {}, "which `target_modules` in adapter_config.json omits"),
        (pair("3.up_proj"), {"target_modules": None}, "adapts an expert twice"),
        (pair("12.up_proj"), {"target_modules": None}, "none of the 12 experts"),
        (pair("w2", 2), {"target_modules": None}, r"need \[12, 3, 32\]"),
    ],
)
def test_refusals(fused, tmp_path, tensors, config, message):
    shard, folder = fused[0], shutil.copytree(fused[1], tmp_path / "adapter")
    edit_tensors(folder / WEIGHTS, {f"{LAYER}.experts.{name}": each for name, each in tensors.items()})
    edit_json(folder / CONFIG, **config)
    with pytest.raises(RefusalError, match=message):
        shard.load(folder)


def test_a_parameter_that_is_stored_transposed_is_refused(llama, tmp_path):
    with pytest.raises(RefusalError, match=r"embed_tokens\.weight, which the model stores transposed"):
        Shard(llama).load(write_fused(tmp_path, llama, ["embed_tokens.weight"]))
