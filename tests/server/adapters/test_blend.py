"""Blends. PEFT judges `cat`, and serves what its own merge functions make of LoRAX's recipe."""

import shutil
from pathlib import Path

import pytest
import torch
from peft.utils import merge_utils
from safetensors.torch import load_file, save_file

from lorikeet_proto.shard_pb2 import Blend
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, load, prompt, write_adapter

NAME = Path("blend")
WEIGHTS_GIVEN = [1.2, -0.7, 0.9]


@pytest.fixture(scope="module")
def three(llama, tmp_path_factory):
    """The first has every module, and the others other scales and fewer modules."""
    options = [{}, {"lora_alpha": 20}, {"lora_alpha": 1, "target_modules": ["q_proj", "down_proj"]}]
    return [
        write_adapter(tmp_path_factory.mktemp("part"), llama, seed=seed, **each)
        for seed, each in enumerate(options)
    ]


def blend_of(folders, strategy, weights=WEIGHTS_GIVEN, density=0.6, sign_method="total"):
    return Blend(
        folders=map(str, folders),
        weights=weights[: len(folders)],
        strategy=strategy,
        density=density,
        sign_method=sign_method,
    )


def answer_of(shard, blend):
    shard.blends[NAME] = blend
    return shard.generate([Request(prompt(9), NAME)], 2)[0]


def test_cat_is_the_weighted_sum_for_any_ranks(llama, three, tmp_path, kernels):
    folders = [three[0], write_adapter(tmp_path / "wide", llama, r=19, seed=5), three[2]]
    model = load(llama, folders[0])
    for index in (1, 2):
        model.load_adapter(folders[index], str(index))
    model.add_weighted_adapter(["default", "1", "2"], WEIGHTS_GIVEN, "sum", combination_type="cat")
    model.save_pretrained(tmp_path, selected_adapters=["sum"])
    answer = answer_of(Shard(llama, kernels), blend_of(folders, "cat"))
    assert answer.distance(Judge(llama, tmp_path / "sum")) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(llama, folders[0])) > CLEARLY_WRONG


@pytest.mark.parametrize(
    ("strategy", "density", "sign_method"),
    [
        ("linear", 0, "total"),
        ("ties", 0.6, "total"),
        ("ties", 0.9, "frequency"),
        ("dare_linear", 1, "total"),
        ("dare_ties", 1, "total"),
    ],
)
def test_lorax_merges_a_and_b_apart_under_the_first_scale(
    shard, llama, three, tmp_path, strategy, density, sign_method
):
    files, merged = [load_file(folder / WEIGHTS) for folder in three], {}
    for name in files[0]:
        tensors, weights = zip(
            *[
                (file[name], weight)
                for file, weight in zip(files, WEIGHTS_GIVEN, strict=True)
                if name in file
            ],
            strict=True,
        )
        if strategy.endswith("ties"):
            merged[name] = merge_utils.ties(list(tensors), torch.tensor(weights), density, sign_method)
        else:
            merged[name] = merge_utils.task_arithmetic(list(tensors), torch.tensor(weights))
    shutil.copy(three[0] / CONFIG, tmp_path)
    save_file(merged, tmp_path / WEIGHTS)
    answer = answer_of(shard, blend_of(three, strategy, density=density, sign_method=sign_method))
    assert answer.distance(Judge(llama, tmp_path)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(llama, three[0])) > CLEARLY_WRONG


def test_dare_keeps_its_share_of_the_entries_unscaled_and_always_the_same(llama, three, tmp_path):
    def a_matrices(folders):
        loaded = Shard(llama, "reference").loader.load(
            NAME, 1 << 30, blend_of(folders, "dare_linear", [1, 0])
        )
        return torch.cat(
            [term.a.flatten() for update in loaded.packed.values() for term in update.terms]
        ), loaded.digest

    whole = Shard(llama, "reference").loader.load(three[0], 1 << 30).packed
    whole = torch.cat([term.a.flatten() for update in whole.values() for term in update.terms])
    pruned, digest = a_matrices(three[:2])
    kept = pruned != 0
    assert pruned[kept].equal(whole[kept]) and 0.55 < kept.float().mean() < 0.65
    elsewhere = a_matrices([shutil.copytree(folder, tmp_path / folder.name) for folder in three[:2]])
    assert pruned.equal(elsewhere[0]) and digest == elsewhere[1]


def test_one_adapter_keeps_its_weight_only_under_cat(shard, llama, three, tmp_path):
    edit_json(shutil.copytree(three[0], tmp_path / "half") / CONFIG, lora_alpha=4)
    for strategy, expected in (("linear", three[0]), ("cat", tmp_path / "half")):
        assert (
            answer_of(shard, blend_of(three[:1], strategy, [0.5])).distance(Judge(llama, expected))
            < FLOAT32_TOLERANCE
        )


def test_the_digest_follows_the_recipe(shard, three):
    blends = [
        blend_of(three, "ties"),
        blend_of(three[::-1], "ties"),
        blend_of(three, "cat"),
        blend_of(three, "ties", [1, 1, 1]),
    ]
    blends += [blend_of(three, "ties", density=0.5), blend_of(three, "ties", sign_method="frequency")]
    assert len({shard.loader.load(NAME, 1 << 30, blend).digest for blend in blends}) == len(blends)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"r": 5}, "ranks differ.*cat"),
        ({"use_dora": True}, "adapter 2.*magnitude"),
        ({"alora_invocation_tokens": [1]}, "alora"),
    ],
)
def test_what_cannot_be_blended_is_refused(shard, llama, three, tmp_path, options, reason):
    with pytest.raises(RefusalError, match=reason):
        shard.loader.check(NAME, blend_of([three[0], write_adapter(tmp_path, llama, **options)], "linear"))
