"""Adapters against PEFT. Each test also shows that the base model's output would fail it."""

import pytest
import torch

from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter, write_as_phi3, write_model

ENDINGS = ["q_proj", "down_proj"]
OPTIONS = {
    "every projection": {},
    "rank 1": {"r": 1},
    "rank 300, wider than the model": {"r": 300, "lora_alpha": 600},
    "fractional alpha": {"lora_alpha": 2.5},
    "negative alpha": {"lora_alpha": -8},
    "rslora": {"r": 16, "use_rslora": True},
    "rank_pattern": {"rank_pattern": {"v_proj": 9, r"layers\.1\.mlp\..*": 2}},
    "alpha_pattern": {"alpha_pattern": {"o_proj": 20, "model.layers.0.mlp.up_proj": 1.5}},
    "rslora with patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 9},
        "alpha_pattern": {"v_proj": 1},
    },
    "a pattern matches whole names only": {"alpha_pattern": {"proj": 50, "self_attn": 50, "^q_proj": 50}},
    "the first pattern wins": {"alpha_pattern": {".*_proj": 3, "q_proj": 30}},
    "one part of a projection": {"target_modules": ["k_proj", "up_proj"]},
    "target regex": {"target_modules": r".*\.1\..*(v|gate)_proj"},
    "layers_to_transform": {"target_modules": ENDINGS, "layers_to_transform": [1]},
    "layers_to_transform 0": {"target_modules": ENDINGS, "layers_to_transform": 0},
    "layers_pattern": {"target_modules": ENDINGS, "layers_to_transform": [0], "layers_pattern": "layers"},
    "a whole path beside layers_to_transform": {
        "target_modules": ["q_proj", "model.layers.0.mlp.up_proj"],
        "layers_to_transform": [1],
    },
    "exclude_modules": {"target_modules": ENDINGS, "exclude_modules": ["0.self_attn.q_proj"]},
    "exclude regex": {"target_modules": ENDINGS, "exclude_modules": r".*\.1\.mlp.*"},
    "default targets": {"target_modules": None},
    "stored as bfloat16": {"stored_as": torch.bfloat16},
    "stored as float16": {"stored_as": torch.float16},
}


def assert_applied(answer, adapted, plain):
    assert answer.distance(adapted) < FLOAT32_TOLERANCE
    assert answer.distance(plain) > CLEARLY_WRONG


@pytest.fixture(scope="module")
def plain(llama):
    return Judge(llama)


@pytest.fixture(scope="module", params=OPTIONS)
def adapter(request, llama, tmp_path_factory):
    folder = write_adapter(tmp_path_factory.mktemp("adapter"), llama, **OPTIONS[request.param])
    return folder, Judge(llama, folder)


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
@pytest.mark.parametrize("kernels", ["reference", "cpu"])  # the options have vanished before any kernel runs
def test_an_option_means_what_it_means_to_peft(llama, adapter, plain, kernels):
    folder, adapted = adapter
    (answer,) = Shard(llama, kernels).generate([Request(prompt(20), folder)])
    assert_applied(answer, adapted, plain)


def test_patterns_are_tried_in_the_order_of_the_file(llama, plain, tmp_path):
    edit_json(
        write_adapter(tmp_path, llama) / "adapter_config.json", alpha_pattern={"q_proj": 30, ".*_proj": 3}
    )
    (answer,) = Shard(llama).generate([Request(prompt(20), tmp_path)])
    assert_applied(answer, Judge(llama, tmp_path), plain)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_mixed_ranks_and_the_base_share_a_batch(tmp_path, family, kernels):
    base = write_model(tmp_path / "base", family, head_dim=14, intermediate_size=67, attention_bias=True)
    adapters = [write_adapter(tmp_path / str(rank), base, r=rank, seed=rank) for rank in (3, 16, 33)]
    judges = {adapter: Judge(base, adapter) for adapter in [None, *adapters]}
    requests = [Request(prompt(3 + 5 * n, n), adapter) for n, adapter in enumerate(2 * [*judges])]
    for request, answer in zip(requests, Shard(base, kernels).generate(requests, chunk=11), strict=True):
        for adapter, judge in judges.items():
            if adapter == request.adapter:
                assert answer.distance(judge) < FLOAT32_TOLERANCE
            else:
                assert answer.distance(judge) > CLEARLY_WRONG


@pytest.mark.parametrize(
    ("trained_on", "options"),
    [
        ("fused", {}),
        ("split", {}),
        ("split", {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"v_proj": 7}}),
    ],
)
def test_an_adapter_serves_on_the_other_layout(llama, plain, tmp_path, kernels, trained_on, options):
    fused = write_as_phi3(tmp_path / "fused", llama)
    own, other = (fused, llama) if trained_on == "fused" else (llama, fused)
    adapter = write_adapter(tmp_path / "adapter", own, **options)
    (answer,) = Shard(other, kernels).generate([Request(prompt(20), adapter)])
    assert_applied(answer, Judge(own, adapter), plain)
