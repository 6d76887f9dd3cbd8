"""Mixtures of experts against transformers with PEFT: the families, and their checkpoints' layouts."""

import itertools
import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from tests.support.expert_models import assert_serves
from tests.support.newer_models import write_full_adapter
from tests.support.quantized_models import QuantizedJudge, assert_matches
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, KERNELS, Request, Shard
from tests.support.threaded_shards import Exchange, start
from tests.support.tiny_models import Judge, edit_json, edit_tensors, load, prompt, write_model

WEIGHTS = "model.safetensors"
MODELS = {
    # Its second layer is dense. Every input fills whole groups of quantised weights.
    "qwen2_moe": {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9}
    | dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 64)
    | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": {"norm_topk_prob": True},
    "mixtral": {"sliding_window": 9},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "gpt_oss": {"intermediate_size": 96},  # three of MXFP4's blocks, which two shards share unevenly
}


def cases(values, kernels, on_gpu, marks=()):
    """Triton's interpreter is slow, so each test gives it one case. Together they cover each feature."""
    gpu = [pytest.param(on_gpu, "gpu", marks=marks)] * ("gpu" in KERNELS)
    return [*itertools.product(values, kernels), *gpu]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A family's model and an adapter on all of it."""

    @cache
    def write(family):
        base = write_model(tmp_path_factory.mktemp(family), family, **MODELS[family])
        return base, write_full_adapter(tmp_path_factory.mktemp("adapter"), base)

    return write


def assert_two_shards_serve(served, base, adapter, tmp_path, monkeypatch, kernels="cpu"):
    exchange, shards = Exchange(2, monkeypatch), start(served, kernels, 2, tmp_path)
    requests = [Request(prompt(11), adapter), Request(prompt(3))]
    (adapted, plain), _ = exchange.each(lambda rank: shards[rank].generate(requests, new_tokens=1))
    assert adapted.distance(Judge(base, adapter)) < FLOAT32_TOLERANCE
    assert plain.distance(Judge(base)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(("family", "kernels"), cases(MODELS, ["reference", "cpu"], "phimoe"))
def test_a_family_matches_peft(files, kernels, family):
    base, adapter = files(family)
    assert_serves(Shard(base, kernels, self_test=kernels == "cpu"), adapter, Judge(base, adapter), base)


@pytest.mark.parametrize(("family", "kernels"), cases(MODELS, ["cpu"], "qwen2_moe"))
def test_shards_together_match_peft(files, tmp_path, monkeypatch, family, kernels):
    if kernels == "gpu" and torch.cuda.is_available():
        pytest.skip("these shards share one process, and so need the interpreter")
    assert_two_shards_serve(files(family)[0], *files(family), tmp_path, monkeypatch, kernels)


@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int4"}], ids=str
)
@pytest.mark.parametrize("family", MODELS)
def test_the_same_bits_alone_in_a_crowd_in_chunks_and_from_the_cache(files, family, options):
    base, adapter = files(family)
    shard = Shard(base, self_test=True, **options)
    requests = [Request(prompt(19 + 7 * seed, seed), each) for seed, each in enumerate([adapter, None] * 2)]
    for request, together in zip(requests, shard.generate(requests, 3, chunk=13), strict=True):
        (alone,), (cached,) = shard.route([request], 3), shard.route([request], 3)
        assert cached.cached_tokens[0] > alone.cached_tokens[0]
        assert torch.equal(alone.logprobs, together.logprobs) and torch.equal(alone.logprobs, cached.logprobs)


@pytest.mark.parametrize(("bits", "kernels"), cases([8, 4], ["reference", "cpu"], 4, pytest.mark.quantized))
def test_quantize_rounds_the_experts_and_not_the_router(files, kernels, bits):
    base, adapter = files("qwen2_moe")
    run = 0 if bits == 8 else None if kernels == "gpu" else 64
    judges = {each: QuantizedJudge(base, each, bits, (run, 0)) for each in (None, adapter)}
    assert_matches(Shard(base, kernels, quantize=f"int{bits}"), judges)


def test_phi_takes_its_long_factors_and_its_stated_magnitude(tmp_path):
    """transformers 5.27 keeps the short factors at any length, so a copy with the long ones there judges."""
    short, long = [1.0, 1.5, 2.0, 2.5], [2.0, 3.0, 5.0, 9.0]
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"long_factor": long, "short_mscale": 1.4, "long_mscale": 1.4}
    base, stretched = (
        write_model(tmp_path / str(each), "phimoe", rope_parameters=rope | {"short_factor": each})
        for each in (short, long)
    )
    within, beyond = Shard(base).route([Request(prompt(9)), Request(prompt(30))], 2)
    assert max(within.distance(Judge(base)), beyond.distance(Judge(stretched))) < FLOAT32_TOLERANCE
    assert within.distance(Judge(stretched)) > CLEARLY_WRONG
    edit_json(base / "config.json", rope_parameters=rope | {"short_factor": short, "long_mscale": 2})
    with pytest.raises(RefusalError, match="one number for both"):
        read_spec(base)


def rewritten(folder, base, tensors, **config):
    shutil.copytree(base, folder)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / WEIGHTS)
    edit_json(folder / "config.json", **config)
    return folder


def is_fused(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_checkpoints(files, tmp_path, monkeypatch, transposed):
    base, adapter = files("qwen3_moe")
    assert not any(map(is_fused, load_file(base / WEIGHTS))), "the other tests read separate experts"
    weights = load(base).state_dict().items()
    tensors = {name: each.mT if transposed and is_fused(name) else each for name, each in weights}
    assert_two_shards_serve(
        rewritten(tmp_path / "fused", base, tensors), base, adapter, tmp_path, monkeypatch
    )


def test_unsloths_gpt_oss_with_a_module_for_each_expert(files, tmp_path, monkeypatch):
    (base, adapter), tensors = files("gpt_oss"), {}
    for name, tensor in load_file(base / WEIGHTS).items():
        if is_fused(module := name.removesuffix("_bias")):
            kind = "weight" if module == name else "bias"
            tensors |= {f"{module}s.{expert}.{kind}": each.t() for expert, each in enumerate(tensor)}
        else:
            tensors[name.replace("router", "router.linear")] = tensor
    assert_two_shards_serve(rewritten(tmp_path / "own", base, tensors), base, adapter, tmp_path, monkeypatch)


def as_fp8(name, weight):
    """Tiles of 16 by 16, of which the last are cut short."""
    scales = 0.5 + torch.rand(*weight.shape[:-2], -(-weight.shape[-2] // 16), -(-weight.shape[-1] // 16))
    spread = scales.repeat_interleave(16, -1).repeat_interleave(16, -2)
    codes = weight.to(torch.float8_e4m3fn)
    floats = codes.float() * spread[..., : weight.shape[-2], : weight.shape[-1]]
    return {name: codes, f"{name}_scale_inv": scales}, floats


def packed(codes, fields=range(8)):
    """Eight neighbouring columns of 4-bit codes in each word."""
    return sum(codes[:, column::8] << 4 * field for column, field in enumerate(fields)).int()


def as_integers(name, weight, method):
    (outputs, inputs), module = weight.shape, name.removesuffix("weight")
    codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(7, 9, (inputs // 32, outputs))
    scales = ((0.5 + torch.rand(zeros.shape)) / 40).half()
    floats = (codes - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    if method == "gptq":
        words = packed(codes.T).T, packed(zeros - 1)
    else:
        words = [packed(each, [0, 4, 1, 5, 2, 6, 3, 7]) for each in (codes, zeros)]
    return {module + "qweight": words[0], module + "qzeros": words[1], module + "scales": scales}, floats.T


def as_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, floats


def quantized(folder, base, tensors, chosen, encode, **config):
    """A checkpoint with the `chosen` tensors encoded, and one with the same numbers as floats."""
    torch.manual_seed(0)
    stored, floats = {}, dict(tensors)
    for name, tensor in tensors.items():
        codes, floats[name] = encode(name, tensor) if chosen(name) else ({name: tensor}, tensor)
        stored |= codes
    return (
        rewritten(folder / "stored", base, stored, quantization_config=config),
        rewritten(folder / "floats", base, floats),
    )


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_experts(files, tmp_path, monkeypatch, fused):
    base, adapter = files("qwen3_moe")
    tensors = load(base).state_dict() if fused else load_file(base / WEIGHTS)
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    served, judged = quantized(tmp_path, base, tensors, lambda name: ".experts." in name, as_fp8, **config)
    if fused:  # as Qwen3-VL has them
        stored = load_file(served / WEIGHTS).items()
        edit_tensors(
            served / WEIGHTS, {name: each.mT.contiguous() for name, each in stored if each.dim() == 3}
        )
    assert_two_shards_serve(served, judged, adapter, tmp_path, monkeypatch)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_experts_keep_their_4_bit_codes(files, tmp_path, method):
    base, adapter = files("qwen2_moe")
    served, judged = quantized(
        tmp_path,
        base,
        load_file(base / WEIGHTS),
        lambda name: name.endswith("_proj.weight"),
        lambda *each: as_integers(*each, method),
        quant_method=method,
        bits=4,
        group_size=32,
    )
    shard = Shard(served)
    assert shard.model.info.quantize == f"int4 from {method}"
    assert_matches(shard, {each: QuantizedJudge(judged, each, runs=(32, None)) for each in (None, adapter)})


@pytest.fixture(scope="module")
def mxfp4(files, tmp_path_factory):
    (base, adapter), folder = files("gpt_oss"), tmp_path_factory.mktemp("mxfp4")
    return *quantized(
        folder, base, load_file(base / WEIGHTS), is_fused, as_mxfp4, quant_method="mxfp4"
    ), adapter


def test_mxfp4(mxfp4, kernels):
    served, judged, adapter = mxfp4
    shard = Shard(served, kernels, self_test=kernels == "cpu")
    assert shard.model.info.quantize == "mxfp4"
    assert_serves(shard, adapter, Judge(judged, adapter), judged)


def test_mxfp4_on_shards_and_beside_quantize(mxfp4, tmp_path, monkeypatch):
    served, judged, adapter = mxfp4
    shard = Shard(served, quantize="int8")
    assert shard.model.info.quantize == "int8 with mxfp4 experts"
    assert_matches(shard, {each: QuantizedJudge(judged, each, 8, (0, 0)) for each in (None, adapter)})
    assert_two_shards_serve(*mxfp4, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"4.up_proj.weight": None}, r"no tensor .*experts\.4\.up_proj\.weight"),
        ("qwen3_moe", {"5.up_proj.weight": torch.ones(24, 32)}, r"experts\.5\.up_proj.* no place"),
        ("gpt_oss", {"down_proj": None}, "neither the tensor .*down_proj nor a module for each expert"),
        ("gpt_oss", {"down_proj": torch.ones(6, 32, 96)}, r"implies \[6, 96, 32\]"),
    ],
)
def test_experts_that_config_json_doesnt_describe_are_refused(files, tmp_path, family, changes, message):
    folder = shutil.copytree(files(family)[0], tmp_path / "model")
    edit_tensors(
        folder / WEIGHTS, {f"model.layers.1.mlp.experts.{name}": each for name, each in changes.items()}
    )
    with pytest.raises(RefusalError, match=message):
        Shard(folder)


def test_the_size_and_the_cost_of_gpt_oss_20b(tmp_path):
    """OpenAI gives 20.9 billion parameters, 3.6 billion active with the head, and files of 12.8 GiB."""
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    spec = read_spec(tmp_path)
    precision = choose_precision(Partition(spec), "", None)
    size, read = precision.weight_bytes(2), precision.bytes_read(64, 2)
    figures = spec.parameters / 1e9, (spec.active_parameters + spec.head.size) / 1e9, size / 2**30
    assert [round(each, 1) for each in figures] == [20.9, 3.6, 12.8]
    # A row reads 4 of the 32 experts, which are in 4.25 bits. A second row shares an eighth of those.
    experts = 24 * 4 * 3 * 2880**2 * 4.25 / 8
    assert read[1] - read[0] == pytest.approx(7 / 8 * experts, rel=0.01)
    assert read[-1] == pytest.approx(size - 2 * spec.embedding.size, rel=0.01)
