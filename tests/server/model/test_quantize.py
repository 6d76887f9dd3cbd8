"""--quantize: whole models under adapters, against transformers and PEFT on the same rounded weights."""

import pytest
import torch

from lorikeet_server.errors import RefusalError
from tests.support.quantized_models import WIDE, QuantizedJudge, assert_matches
from tests.support.shard_rig import KERNELS, Request, Shard
from tests.support.tiny_models import prompt, write_adapter, write_model

BITS = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The head is tied, there are biases, and the MLP's width is no multiple of the rotation's."""
    root = tmp_path_factory.mktemp("quantize")
    sizes = WIDE | {"hidden_size": 64, "intermediate_size": 100}
    base = write_model(root / "base", "qwen2", **sizes, tie_word_embeddings=True)
    return base, [None, write_adapter(root / "lora", base), write_adapter(root / "dora", base, use_dora=True)]


@BITS
@pytest.mark.parametrize(
    "kernels", [pytest.param(each, marks=[pytest.mark.quantized] * (each == "gpu")) for each in KERNELS]
)
def test_adapters_on_rounded_weights_match_peft(files, kernels, bits):
    base, adapters = files
    shard = Shard(base, kernels, quantize=f"int{bits}")
    assert shard.model.info.quantize == f"int{bits}"
    run = 0 if bits == 8 else None if kernels == "gpu" else 64
    assert_matches(shard, {adapter: QuantizedJudge(base, adapter, bits, (run, 0)) for adapter in adapters})


@BITS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_alone_and_in_chunks_among_others(files, bits, dtype):
    base, adapters = files
    shard = Shard(base, dtype=dtype, quantize=f"int{bits}")
    requests = [Request(prompt(5 + 17 * seed, seed), each) for seed, each in enumerate(adapters * 2)]
    for request, together in zip(requests, shard.generate(requests, 5, chunk=13), strict=True):
        assert torch.equal(shard.generate([request], 5)[0].logprobs, together.logprobs)


def test_a_formats_name_needs_a_checkpoint_in_that_format(phi3):
    with pytest.raises(RefusalError, match=r"--quantize awq needs .* not quantised; use --quantize int8"):
        Shard(phi3, quantize="awq")
