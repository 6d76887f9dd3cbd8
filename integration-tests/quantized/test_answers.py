"""Quantised checkpoints under adapters, against transformers and PEFT on the dequantised weights."""

from functools import cache

import pytest
import torch

from tests.quantized_models import ROUNDING_TOLERANCE, QuantizedJudge, assert_like_the_judge
from tests.server.rig import FLOAT32_TOLERANCE, KERNELS, Request, Shard
from tests.tiny_models import Judge, prompt, write_adapter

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


@pytest.mark.parametrize("name", FORMATS)
def test_on_the_cpu_kernels(written, adapters, name):
    files, shard = written(name), Shard(written(name).folder)
    assert shard.model.info.quantize == FORMATS[name].held
    answers = shard.generate(requests_for(adapters(name), 20))
    # Only the integer kernels round their inputs.
    tolerance = ROUNDING_TOLERANCE if FORMATS[name].held.startswith("int4") else FLOAT32_TOLERANCE
    for answer, adapter in zip(answers, adapters(name), strict=True):
        assert answer.distance(Judge(files.dequantized, adapter)) < tolerance
        assert adapter is None or answer.distance(Judge(files.dequantized)) > 5 * ROUNDING_TOLERANCE


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["gptq, a short last group", "awq"])
def test_the_rounding_of_inputs_is_all_that_differs(written, adapters, name, kernels):
    judges = [QuantizedJudge(written(name).dequantized, each, runs=(32, None)) for each in adapters(name)]
    answers = Shard(written(name).folder, kernels).generate(requests_for(adapters(name) * 2, 2), 2)
    assert_like_the_judge(answers, judges * 2, judges[0])


@pytest.mark.skipif("gpu" not in KERNELS, reason="needs Triton")
@pytest.mark.parametrize("name", ["gptq, act-order", "gptq, a short last group", "awq"])
def test_the_gpu_kernels_lose_nothing(written, adapters, name):
    answers = Shard(written(name).folder, "gpu").generate(requests_for(adapters(name), 5), 2)
    for answer, adapter in zip(answers, adapters(name), strict=True):
        assert answer.distance(Judge(written(name).dequantized, adapter)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(("name", "bits"), [("fp8", 8), ("nf4", 4), ("awq", 8), ("gptq, 8 bits", 8)])
def test_quantize_rounds_what_is_not_kept(written, adapters, name, bits):
    shard, runs = Shard(written(name).folder, quantize=f"int{bits}"), (0 if bits == 8 else 32, 0)
    assert shard.model.info.quantize == f"int{bits} from {FORMATS[name].held.split()[-1]}"
    judges = [QuantizedJudge(written(name).dequantized, each, bits, runs) for each in adapters(name)]
    assert_like_the_judge(shard.generate(requests_for(adapters(name) * 2, 2), 2), judges * 2, judges[0])


def test_act_order_gives_the_same_bits_alone_and_among_others(written, adapters):
    shard = Shard(written("gptq, act-order").folder, dtype="bfloat16")
    requests = requests_for(adapters("gptq, act-order") * 2, 40)
    for request, together in zip(requests, shard.generate(requests, chunk=13), strict=True):
        assert torch.equal(shard.generate([request])[0].logprobs, together.logprobs)
