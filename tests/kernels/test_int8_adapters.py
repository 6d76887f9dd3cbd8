"""Adapters in int8: how they are rounded, and that they are then multiplied like any others."""

from dataclasses import replace

import pytest
import torch

from lorikeet_kernels.cpu.backend import CpuBackend
from lorikeet_kernels.int8_adapters import rounded_to_int8
from lorikeet_kernels.reference import ReferenceBackend
from tests.support.expert_cases import Mixture
from tests.support.int8_cases import embedding_case, on_levels
from tests.support.kernel_rig import assert_same_bits, term, update
from tests.support.linear_cases import OPS, SITE, Case, Segment, lora


@pytest.fixture
def pairs(native, reference, variant, dtype):
    """Each back end in int8, and as it is."""
    return [
        (replace(native, backend=CpuBackend(dtype, 2, variant, int8_adapters=True)), native),
        (replace(reference, backend=ReferenceBackend(dtype, int8_adapters=True)), reference),
    ]


def test_each_index_of_the_rank_is_rounded_with_its_own_steps():
    low = term(6, 300, [200, 90])
    sizes = torch.tensor([1e-6, 1e-3, 1, 1e3, 0, 1])
    low = replace(low, a=low.a * sizes[:, None], b={part: b * sizes.flip(0) for part, b in low.b.items()})
    (rounded,) = rounded_to_int8({0: update(low)})[0].terms
    for part, b in low.b.items():
        assert rounded.a.dtype == rounded.b[part].dtype == torch.int8
        exact = b.T[:, :, None] * low.a[:, None]
        found = (rounded.b[part] * rounded.rank_scales).T[:, :, None] * rounded.a[:, None]
        assert ((found - exact).norm(dim=(1, 2)) <= 0.015 * exact.norm(dim=(1, 2))).all()


@OPS
@pytest.mark.parametrize("in_features", [75, 290])
def test_values_that_need_no_rounding_give_the_same_bits(pairs, op, out_features, in_features):
    blend = update(term(5, in_features, out_features), term(150, in_features, out_features, [0], scale=-0.75))
    lengths = [1] * 8 + [3, 1, 50]
    adapters = [lora(rank, in_features, out_features) for rank in [16] * 8 + [7, 70]] + [{SITE: blend}]
    case = Case(op, in_features, out_features, [*map(Segment, lengths, map(on_levels, adapters)), Segment(2)])
    for int8, plain in pairs:
        assert_same_bits(case.run(int8), case.run(plain))


def test_embeddings_and_experts_give_the_same_bits_too(pairs):
    embed, mixture = embedding_case(), Mixture(30)
    segments = list(zip([1, 9, 20], map(on_levels, mixture.adapters()), strict=True))
    for int8, plain in pairs:
        assert_same_bits(embed(int8), embed(plain))
        assert_same_bits(mixture.run(int8, segments), mixture.run(plain, segments))


def test_the_pool_holds_twice_as_many(dtype):
    adapter, backend = lora(16, 1000, (600, 70)), CpuBackend(dtype, 1, int8_adapters=True)
    size = backend.pack_adapter(adapter).bytes
    assert (
        size == backend.adapter_bytes(adapter) == CpuBackend(dtype, 1).adapter_bytes(adapter) / dtype.itemsize
    )
    reference = ReferenceBackend(dtype, int8_adapters=True)
    (low,) = reference.pack_adapter(adapter)[SITE].terms
    held = sum(each.nbytes for each in (low.a, *low.b.values(), low.rank_scales))
    assert held == reference.adapter_bytes(adapter) < 1.01 * size
