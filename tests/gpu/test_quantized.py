"""The products with quantised weights against plain arithmetic. The cpu kernels' cases serve here too."""

import pytest
import torch

from lorikeet_kernels.quantized import quantize, rotate
from tests.kernels.test_quantized import (  # noqa: F401
    test_parts_that_read_their_inputs_differently_are_refused,
)
from tests.support.kernel_rig import DEVIATIONS, assert_within, matrix
from tests.support.linear_cases import Case, Segment, lora
from tests.support.quantized_cases import BITS, levels, product, random_codes


def assert_exact(native, dtype, weight, x):
    """The sums are whole numbers, which only the model's type rounds. The inputs keep them within float16."""
    x = x / 64
    assert torch.equal(product(native, weight, x), (weight.arrange(x) @ weight.floats().T).to(dtype).float())


@pytest.mark.parametrize(("bits", "group"), [(8, 0), (4, 32), (4, 64), (4, 128)])
def test_both_tiles_are_exact(native, dtype, bits, group):
    for rows, out_features, in_features in [(1, 7, 256), (18, 33, 250), (65, 130, 100)]:
        assert_exact(
            native, dtype, random_codes(bits, out_features, in_features, group), levels(rows, in_features)
        )


@BITS
def test_inputs_are_rotated(native, dtype, bits):
    # Two inputs of each 64, so that every type holds them and their rotation exactly.
    x = torch.zeros(2, 1100)
    x[:, 5::64], x[:, 40::64] = 127 * 4, torch.tensor([[127.0], [-127.0]]) * 4
    x[1] = x[1].roll(3)
    assert set(rotate(x[:, :1088]).unique().tolist()) == {-127, 0, 127}
    x[:, 1088:] = 0
    assert_exact(native, dtype, random_codes(bits, 20, 1100, rotated=True), x)


def test_inputs_are_put_in_order(native, dtype):
    order = torch.cat([torch.randperm(70), torch.full((26,), -1)])[torch.randperm(96)].int()
    assert_exact(native, dtype, random_codes(4, 40, 70, 32, order=order), levels(3, 70))


def test_int8_rounds_its_inputs_as_the_reference_does(native, reference, dtype):
    weight, x = quantize(matrix(30, 150), 8), torch.randn(12, 150).to(dtype).float()
    expected = product(reference, weight, x)
    errors = (product(native, weight, x) - expected).abs() - native.output_rounding * expected.abs()
    assert (errors.amax(1) < 1e-5).sum() >= 11  # an input may lie halfway between two levels
    assert errors.max() < 0.03  # one level of one input


def test_int4_leaves_its_inputs_unrounded(native, dtype):
    weight, x = (
        quantize(matrix(30, 150), 4, 2.0 ** torch.randint(-2, 3, (150,))),
        torch.randn(5, 150).to(dtype).float(),
    )
    arranged, floats = weight.arrange(x), weight.floats()
    sizes, expected = (arranged.square() @ floats.square().T).sqrt(), arranged @ floats.T
    tolerance = native.tolerance(192 + 64) * sizes * 2**0.5  # both sides are rounded to the model's type
    assert_within(product(native, weight, x), expected, tolerance + native.output_rounding * expected.abs())


@BITS
def test_adapters_get_unrounded_inputs_and_parts_keep_their_columns(native, reference, bits):
    case = Case("project", 150, (70, 17), [Segment(3, lora(20, 150, (70, 17))), Segment(1)], biased=(1,))
    floats, case.weights = case.weights, [quantize(weight, bits) for weight in case.weights]
    base, adapted = case.run(native, adapted=False), case.run(native)
    assert (base - case.run(reference, adapted=False)).abs().max() < 0.1  # the reference rounds its inputs
    case.weights, case.biases = [torch.zeros_like(weight) for weight in floats], [None, None]
    rounding = DEVIATIONS * (native.output_rounding + 2**-24) * (base.abs() + 1)
    assert_within(adapted - base, case.run(reference), case.tolerance(native, reference) + rounding)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@BITS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_overflows_shows_it_and_spoils_no_other(native, bits, poison):
    weight, x = quantize(matrix(20, 100), bits), torch.randn(3, 100)
    clean = product(native, weight, x)
    x[1, 99], x[2] = poison, 0
    first, spoiled, zeros = product(native, weight, x)
    assert torch.equal(first, clean[0]) and not spoiled.isfinite().any() and not zeros.any()
