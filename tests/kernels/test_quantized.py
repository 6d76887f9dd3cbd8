"""Quantised weights: how they are made, and the integer kernels against plain arithmetic."""

from dataclasses import replace

import pytest
import torch

from lorikeet_kernels.quantized import importance_of, quantize, quantize_parts, rotate, storable
from tests.support.kernel_rig import Rig, assert_same_bits, assert_within, matrix
from tests.support.linear_cases import OPS, Case, Segment, lora
from tests.support.quantized_cases import BITS, levels, product, random_codes


def quantized_case(bits, *arguments, **options):
    case = Case(*arguments, **options)
    case.weights = [quantize(weight, bits) for weight in case.weights]
    return case


@pytest.mark.parametrize(("bits", "deviations"), [(8, 10), (4, 5)])
def test_an_outlier_does_not_make_the_steps_coarser(bits, deviations):
    """The codes of a column, or of a group, should span about as many deviations as without it."""
    error = deviations / (2**bits - 1) / 12**0.5
    weight = matrix(300, 1000)
    weight[:, 7] *= 30
    quantized = quantize(weight.bfloat16(), bits)
    restored = rotate(quantized.floats())
    assert (restored - torch.nn.functional.pad(weight, (0, 24))).norm() < error * weight.norm()
    assert int(quantized.codes.max()) < 2**bits
    assert torch.equal(storable(quantized.scales), quantized.scales)


def test_inputs_with_small_weights_get_fine_steps_in_every_part():
    parts = [matrix(40, 250), matrix(7, 250)]
    for part in parts:
        part[:, ::3] /= 50
    for part, quantized in zip(parts, quantize_parts(parts, 4), strict=True):
        errors = (quantized.floats() @ quantized.arrange(torch.eye(250)).T - part).norm(dim=0)
        assert errors.norm() < 0.1 * part.norm()
        # Equal inputs are best served by errors that go with the square root of the weights' size.
        assert errors[::3].median() < 1.2 * 50**-0.5 * errors[1::3].median()


def test_large_inputs_get_fine_steps():
    weight, x = matrix(40, 250), torch.randn(100, 250)
    x[:, ::50] *= 100

    def error(importance):
        (quantized,) = quantize_parts([weight], 4, importance)
        return (quantized.arrange(x[50:]) @ quantized.floats().T - x[50:] @ weight.T).norm()

    assert error(importance_of(x[:50])) < 0.3 * error(None)


@pytest.mark.parametrize("bits", [4, 8])
def test_input_scales_reach_the_kernels(native, bits):
    weight, x = quantize(matrix(40, 250), bits, 2 ** torch.randn(250)), torch.randn(5, 250)
    expected = weight.product(x)
    assert (product(native, weight, x) - expected).norm() < 2e-3 * expected.norm()
    assert (replace(weight, input_scales=None).product(x) - expected).norm() > 0.3 * expected.norm()


@BITS
def test_a_column_of_zeros_stays_zeros(bits):
    assert not quantize(torch.zeros(2, 70), bits).floats().any()


@pytest.mark.parametrize(("bits", "group"), [(8, 0), (4, 32), (4, 64), (4, 128)])
def test_every_tile_shape_is_exact(native, bits, group):
    for rows, out_features in [(rows, 112) for rows in range(1, 14)] + [
        (1, 16),
        (1, 20),
        (2, 33),
        (3, 192),
        (17, 33),
        (41, 70),
        (230, 7),
    ]:
        weight, x = random_codes(bits, out_features, 250, group), levels(rows, 250)
        assert torch.equal(product(native, weight, x), x @ weight.floats()[:, :250].T)


@pytest.mark.parametrize(
    ("bits", "group", "rotated"),
    [(8, 0, False), (4, 32, False), (4, 96, False), (4, 64, True), (4, 192, True)],
)
def test_wide_inputs_are_exact_and_scaled_alike_for_any_number_of_rows(native, bits, group, rotated):
    width = 1344 if rotated else 1248  # the second is an odd number of blocks
    weight = random_codes(bits, 40, width, group, order=torch.arange(width).int(), rotated=rotated)
    x = levels(35, width)
    assert torch.equal(product(native, weight, rotate(x) if rotated else x), x @ weight.floats().T)
    weight.scales.copy_(storable(torch.rand_like(weight.scales)))
    x *= torch.rand(35, width)
    assert_same_bits(product(native, weight, x[:1]), product(native, weight, x)[:1])


@BITS
@pytest.mark.parametrize("level", [127, -127])
def test_the_largest_products_do_not_saturate(native, bits, level):
    weight = random_codes(bits, 16, 256)
    weight.codes.fill_(2**bits - 1), weight.zeros.zero_(), weight.scales.fill_(1)
    assert (product(native, weight, torch.full((2, 256), float(level))) == 256 * level * (2**bits - 1)).all()


def test_every_pair_of_neighbouring_levels_is_exact_beside_the_largest_codes(native):
    x = torch.cartesian_prod(*[torch.arange(-127.0, 128)] * 2).reshape(255, 510)
    x = torch.cat([x, torch.full((255, 2), 127.0)], dim=1)  # so that rounding leaves them as they are
    weight = random_codes(8, 16, 512)
    weight.codes[:8] = 255
    weight.codes[1, ::2] = weight.codes[2, 1::2] = 0
    weight.zeros.fill_(128), weight.scales.fill_(1)
    assert torch.equal(product(native, weight, x), x @ weight.floats().T)


@BITS
def test_inputs_are_rotated(native, reference, bits):
    weight, wanted = random_codes(bits, 40, 192, rotated=True), levels(9, 192)
    for rig in (native, reference):
        assert torch.equal(product(rig, weight, rotate(wanted)), wanted @ weight.floats().T)


def test_inputs_are_put_in_order(native, reference):
    order = torch.cat([torch.randperm(70), torch.full((26,), -1)]).int()
    weight, wanted = random_codes(4, 40, 70, 32, order=order), levels(9, 96) * (order >= 0)
    x = wanted[:, order[:70].argsort()]
    for rig in (native, reference):
        assert torch.equal(product(rig, weight, x), wanted @ weight.floats().T)


@BITS
@OPS
def test_like_the_reference_but_for_inputs_that_round_the_other_way(
    native, reference, bits, op, out_features
):
    case = quantized_case(bits, op, 150, out_features, [Segment(60)], biased=(0,))
    errors = (case.run(native) - case.run(reference)).abs().amax(1)
    assert (errors < 1e-5).sum() >= 58
    assert errors.max() < 0.03  # one level of one input


@BITS
def test_adapters_get_unrounded_inputs(native, reference, bits):
    segments = [Segment(3, lora(20, 150, (70, 17))), Segment(2), Segment(60, lora(5, 150, (70, 17)))]
    case = Case("project", 150, (70, 17), segments)
    case.weights = [torch.zeros_like(weight) for weight in case.weights]
    expected, tolerance = case.run(reference), case.tolerance(native, reference)
    case.weights = [quantize(matrix(*weight.shape), bits) for weight in case.weights]
    base = case.run(native, adapted=False)
    assert_within(case.run(native) - base, expected, tolerance + 2**-20 * base.abs())


@BITS
@OPS
def test_the_same_bits_with_any_neighbours_and_threads(native, variant, dtype, bits, op, out_features):
    case = quantized_case(bits, op, 150, out_features, [Segment(2, lora(8, 150, out_features)), Segment(200)])
    together = case.run(native)
    assert_same_bits(case.run(Rig.native(variant, dtype, threads=7)), together)
    case.segments, case.tokens = case.segments[:1], case.tokens[:1]
    assert_same_bits(case.run(native), together[:2])


@BITS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_overflows_shows_it_and_spoils_no_other(native, bits, poison):
    weight, x = quantize(matrix(20, 100), bits), torch.randn(3, 100)
    clean = product(native, weight, x)
    x[1, 99], x[2] = poison, 0
    first, spoiled, zeros = product(native, weight, x)
    assert torch.equal(first, clean[0]) and spoiled.isnan().all() and not zeros.any()


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 3},
        {"bits": 8},
        {"in_features": 129},
        {"order": torch.arange(1, 129).int()},
        {"order": torch.arange(5).int()},
        {"zeros": torch.zeros(5, 3).byte()},
        {"zeros": torch.full((5, 2), 129).byte()},
        {"scales": torch.ones(5, 8), "zeros": torch.zeros(5, 8).byte()},
    ],
)
def test_codes_that_do_not_fit_are_refused(variant, change):
    with pytest.raises(ValueError, match="don't fit"):
        Rig.native(variant, torch.float32).projection([replace(random_codes(4, 5, 128), **change)])


def test_parts_that_read_their_inputs_differently_are_refused(native):
    case = Case("project", 64, (5, 5), [Segment(1)])
    case.weights = [random_codes(4, 5, 64), random_codes(4, 5, 64, rotated=True)]
    with pytest.raises(ValueError, match="differ"):
        case.run(native)
