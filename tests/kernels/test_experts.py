import pytest
import torch

from lorikeet_kernels.interface import LowRank
from lorikeet_kernels.mxfp4 import Mxfp4
from tests.support.expert_cases import DOWN, FAMILIES, FORMATS, UP, Mixture
from tests.support.kernel_rig import Rig, assert_same_bits, chunk, matrix, update


def mixed_segments(mixture):
    """Decodes with their own adapters, among prompts with and without one."""
    fused, separate, uneven = mixture.adapters()
    return [(1, fused), (1, separate), (3, None), (9, uneven), (1, fused), (mixture.rows - 15, separate)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_adapters_in_each_layout(native, reference, family):
    mixture = Mixture(40, **FAMILIES[family])
    mixture.check(native, reference, mixed_segments(mixture))


@FORMATS
def test_each_format_of_weights(native, reference, weights):
    mixture = Mixture(30, hidden=608, inner=96, weights=weights, biased=True)
    # A last bit can move an input to the next of 127 levels.
    rounding = 1 / 254 if weights.startswith("int") else 0
    mixture.check(native, reference, mixed_segments(mixture), rounding=rounding)


def test_mxfp4_has_the_bits_of_its_floats(native):
    mixture = Mixture(70, hidden=608, inner=96, weights="mxfp4")
    packed = mixture.run(native, [(70, None)])
    for weights, _ in (mixture.up, mixture.down):
        weights[:] = [weight.floats() for weight in weights]
    assert_same_bits(packed, mixture.run(native, [(70, None)]))


def test_mxfp4_codes_and_scales_mean_what_the_format_says():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 4]).byte()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2)
    floats = Mxfp4(codes, torch.tensor([[127, 124]]).byte()).floats()
    assert torch.equal(floats[0], torch.cat([values, values / 8]))


def test_more_experts_than_one_wave_holds_and_rows_that_are_kept(native, reference):
    mixture = Mixture(40, experts=150, top_k=8)
    fused, separate, _ = mixture.adapters()
    segments = [(1, fused), (2, None)] * 7 + [(19, separate)]
    mixture.check(native, reference, segments)
    mixture.check(native, reference, segments, kept=True)
    assert len(mixture.compile(native, kept=True)([chunk([0])])) == 0


def test_lower_experts_win_ties(native, reference):
    mixture = Mixture(20)
    mixture.logits = mixture.logits.round()
    mixture.check(native, reference, [(20, None)])


@FORMATS
def test_the_bits_depend_on_neither_the_batch_nor_the_threads(variant, dtype, weights):
    mixture = Mixture(400, top_k=3, hidden=96, inner=64, weights=weights, among="all")
    adapters = [None, *mixture.adapters()]
    owners = [0] * 20 + [1] * 300 + [1, 2, 3, 0] * 20

    def run(threads, batches):
        rig = Rig.native(variant, dtype, threads)
        step, packed = mixture.compile(rig), [each and rig.adapter(each) for each in adapters]
        return torch.cat(
            [step([chunk([row], adapter=packed[owners[row]]) for row in rows]) for rows in batches]
        )

    together = run(1, [range(400)])
    assert_same_bits(run(3, [range(400)]), together)
    assert_same_bits(run(2, [range(7), range(7, 390), *([row] for row in range(390, 400))]), together)


def test_nan_stays_in_its_row_and_its_expert(native):
    mixture = Mixture(8)
    mixture.logits[:, 5] = -20
    clean = mixture.run(native, [(8, None)])
    mixture.up[0][0][-mixture.inner :] = torch.nan  # no row chooses this expert
    mixture.logits[2, 1], mixture.x[4, 0] = torch.nan, torch.nan
    mixed, others = mixture.run(native, [(8, None)]), [0, 1, 3, 5, 6, 7]
    assert mixed[[2, 4]].isnan().all()
    assert_same_bits(mixed[others], clean[others])


def test_a_shared_factor_is_stored_once(native):
    mixture = Mixture(1, hidden=64, inner=32)
    for shared, entries in (("", 6 * 64 + 6 * 32), ("a", 64 + 6 * 32), ("b", 6 * 64 + 32)):
        updates = {UP: update(mixture.term(UP, 16, (0,), shared=shared))}
        size = native.backend.adapter_bytes(updates)
        assert size == native.adapter(updates).bytes
        assert size in (2 * 16 * entries, 4 * 16 * entries)


def test_an_adapter_that_does_not_fit_is_refused(native):
    mixture = Mixture(4, experts=2)
    for term, message in [
        (mixture.term(UP, 4, (0,), (0, 2)), "experts don't fit"),
        (LowRank(matrix(4, 40), {0: matrix(24, 4)}, 1.0), "experts don't fit"),
        (mixture.term(DOWN, 4, (0,)), "A doesn't fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            mixture.run(native, [(4, {UP: update(term)})])
