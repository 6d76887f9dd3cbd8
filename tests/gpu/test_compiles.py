"""What the interpreter can't show: that the compiler takes the kernels, and what it makes of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_BYTES = 99 << 10  # on sm_86 and sm_89, which have the least; sm_80 has 163 KiB, and sm_90 227
ON_TENSOR_CORES = {"attend_decode", "attend_prefill", "shrink_decode", "shrink_prefill", "expand_prefill"}
KERNELS = ON_TENSOR_CORES | {"expand_decode", "look_up_decode", "look_up_prefill", "_resolve"}
KERNELS |= {"_add_norm", "_activate", "_rotate_and_cache", "_join_splits", "_sample"}


def compile_ahead(folder, config, kernels, *archs, quantize=""):
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", folder, quantize, kernels, *archs]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    config = {"model_type": "phi3", "sliding_window": 2047}  # the defaults are mini's
    return compile_ahead(tmp_path_factory.mktemp("phi-3-mini"), config, ".", "80", "90")


@pytest.mark.parametrize("arch", [80, 90])
def test_phi_3_mini_compiles_without_spills_and_within_shared_memory(report, arch):
    compiled = [each for each in report["compiled"] if each["arch"] == arch]
    assert {each["name"] for each in compiled} == KERNELS
    for each in compiled:
        assert each["spilled"] == 0, each
        assert each["shared"] <= SHARED_BYTES, each
        assert each["tensor_cores"] == (each["name"] in ON_TENSOR_CORES), each


def test_the_decode_kernels_keep_an_h100s_memory_busy(report):
    for each in report["compiled"]:
        if each["arch"] == 90 and each["name"] in ("shrink_decode", "expand_decode"):
            assert each["resident"] >= 4 and each["loads_in_flight"] >= 8 and not each["two_byte_loads"], each
        if each["name"] == "attend_prefill":
            assert each["warps"] == 4, each


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("gemma2", "norm|activate|attend"), ("qwen3", "norm"), ("gpt2", "norm|activate|rotate")],
)
def test_the_other_families_mathematics_compiles(tmp_path, family, kernels):
    report = compile_ahead(tmp_path, {"model_type": family}, kernels, "80")
    assert max(each["shared"] for each in report["compiled"]) <= SHARED_BYTES
    assert report["cold"] == []


def test_gemma_4_compiles_and_all_at_the_start(tmp_path):
    config = {"model_type": "gemma4_text", "vocab_size": 4096, "vocab_size_per_layer_input": 4096}
    report = compile_ahead(tmp_path, config, "activate|rotate", "80")
    assert report["compiled"] and report["cold"] == []


def test_the_recurrent_kernels_compile_without_spills_and_all_at_the_start(tmp_path):
    config = {"model_type": "qwen3_5_text", "full_attention_interval": 2}
    report = compile_ahead(tmp_path, config, "convolve|delta", "90")
    assert sorted(each["name"] for each in report["compiled"]) == ["_convolve", "_delta_rule"]
    assert not any(each["spilled"] for each in report["compiled"])
    assert report["cold"] == []


def test_the_experts_kernels_compile_without_spills_and_all_at_the_start(tmp_path):
    report = compile_ahead(tmp_path, {"model_type": "qwen3_moe"}, "route|group|experts", "90")
    products = {"_shrink_experts", "_multiply_experts"}
    assert {each["name"] for each in report["compiled"]} == products | {"_route", "_group", "_sum_experts"}
    for each in report["compiled"]:
        assert each["spilled"] == 0 and each["tensor_cores"] == (each["name"] in products), each
    assert report["cold"] == []


def test_no_step_needs_a_kernel_that_the_warm_up_left_uncompiled(report):
    assert report["later"] >= len(KERNELS)
    assert report["cold"] == []


@pytest.mark.quantized
def test_quantised_products_compile_without_spills_and_all_at_the_start(tmp_path):
    # The head has 8 bits, so this launches both products.
    report = compile_ahead(tmp_path, {"model_type": "phi3"}, "arrange|multiply", "80", "90", quantize="int4")
    assert {each["name"] for each in report["compiled"]} == {"_arrange", "_multiply_int8", "_multiply_int4"}
    for each in report["compiled"]:
        assert each["spilled"] == 0 and each["shared"] <= SHARED_BYTES and each["tensor_cores"], each
    assert report["cold"] == []


@pytest.mark.quantized
def test_a_checkpoints_own_groups_compile_without_spills(tmp_path):
    compiled = compile_ahead(tmp_path, {}, ".", "80", "90", quantize="gptq")["compiled"]
    assert len(compiled) == 2 * (2 + 4)
    for each in compiled:
        assert each["spilled"] == 0 and each["shared"] <= SHARED_BYTES, each
