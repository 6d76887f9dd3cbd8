"""Quantised checkpoints under adapters, against transformers and PEFT on the dequantised weights."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.support.quantized_models import QuantizedJudge, assert_matches
from tests.support.shard_rig import FLOAT32_TOLERANCE, KERNELS, Request, Shard
from tests.support.tiny_models import Judge, prompt, write_adapter

from .formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(scope="module")
def adapters(written, tmp_path_factory):
    @cache
    def write(name):
        root, base = tmp_path_factory.mktemp("adapters"), written(name).dequantized
        return [None, write_adapter(root / "lora", base), write_adapter(root / "dora", base, use_dora=True)]

    return write


def requests_for(adapters, length):
    return [Request(prompt(length, seed), adapter) for seed, adapter in enumerate(adapters)]


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "cpu") for name in FORMATS), ("gptq, act-order", "reference")]
)
def test_adapters_match_peft(written, adapters, name, kernels):
    files, shard = written(name), Shard(written(name).folder, kernels)
    assert shard.model.info.quantize == FORMATS[name].held
    runs = (32 if FORMATS[name].held.startswith("int4") else None, None)
    groups = [each for key, each in load_file(files.folder / "model.safetensors").items() if "g_idx" in key]
    orders = {len(each): each.argsort(stable=True) for each in groups}
    judges = {each: QuantizedJudge(files.dequantized, each, None, runs, orders) for each in adapters(name)}
    assert_matches(shard, judges)


@pytest.mark.skipif("gpu" not in KERNELS, reason="needs Triton")
@pytest.mark.parametrize("name", ["gptq, act-order", "gptq, a short last group", "awq"])
def test_the_gpu_kernels_lose_nothing(written, adapters, name):
    answers = Shard(written(name).folder, "gpu").generate(requests_for(adapters(name), 5), 2)
    for answer, adapter in zip(answers, adapters(name), strict=True):
        assert answer.distance(Judge(written(name).dequantized, adapter)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(("name", "bits"), [("fp8", 8), ("nf4", 4), ("awq", 8), ("gptq, 8 bits", 8)])
def test_quantize_rounds_what_is_not_kept(written, adapters, name, bits):
    shard, runs = Shard(written(name).folder, quantize=f"int{bits}"), (0 if bits == 8 else 64, 0)
    assert shard.model.info.quantize == f"int{bits} from {FORMATS[name].held.split()[-1]}"
    base = written(name).dequantized
    assert_matches(shard, {each: QuantizedJudge(base, each, bits, runs) for each in adapters(name)})


def test_act_order_gives_the_same_bits_alone_and_among_others(written, adapters):
    shard = Shard(written("gptq, act-order").folder, dtype="bfloat16")
    requests = requests_for(adapters("gptq, act-order") * 2, 40)
    for request, together in zip(requests, shard.generate(requests, chunk=13), strict=True):
        assert torch.equal(shard.generate([request])[0].logprobs, together.logprobs)
