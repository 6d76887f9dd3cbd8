"""Adapters in int8. float16 is the type that their small scales could underflow."""

import pytest
import torch

from lorikeet_kernels.gpu.backend import GpuBackend
from tests.support.expert_cases import Mixture
from tests.support.int8_cases import embedding_case, on_levels
from tests.support.kernel_rig import Rig, assert_within
from tests.support.linear_cases import Case, Segment, lora

ROUNDING = torch.finfo(torch.float16).eps / 2
REFERENCE = Rig.reference(torch.float16)


@pytest.fixture
def int8(device):
    backend = GpuBackend(torch.float16, device, int8_adapters=True)
    return Rig(backend, GpuBackend(torch.float32, device), ROUNDING, ROUNDING)


def test_a_projection_in_decode_and_prefill(int8):
    segments = [Segment(rows, on_levels(lora(rank, 72, (72, 24)))) for rows, rank in ((1, 20), (18, 5))]
    Case("project", 72, (72, 24), [*segments, Segment(1)]).check_adapted(int8, REFERENCE)


def test_an_embedding(int8):
    embed = embedding_case()
    expected = embed(REFERENCE)
    assert_within(embed(int8), expected, 4 * ROUNDING * expected.abs().max())


def test_experts(int8):
    mixture = Mixture(6, experts=4, hidden=80, inner=48)
    mixture.check(int8, REFERENCE, list(zip([1, 1, 4], map(on_levels, mixture.adapters()), strict=True)))


def test_the_size_is_known_from_the_shapes_and_is_about_half(int8, device):
    adapter = lora(32, 2048, (2048,))
    size = int8.backend.adapter_bytes(adapter)
    assert size == len(int8.backend.pack_adapter(adapter).data)
    assert size < 0.51 * GpuBackend(torch.float16, device).adapter_bytes(adapter)
