"""Weights and products for the tests of the quantised kernels."""

import pytest
import torch

from lorikeet_kernels.quantized import BLOCK, Quantized
from tests.support.linear_cases import Case, Segment

BITS = pytest.mark.parametrize("bits", [8, 4])


def random_codes(bits, out_features, in_features, group=64, **fields):
    """Scales are powers of two, so that whole inputs give sums that float32 holds exactly."""
    padded_features = -(-in_features // 64) * 64 if "order" not in fields else len(fields["order"])
    groups = (out_features, 1 if bits == 8 else padded_features // group)
    codes, zeros = (
        torch.randint(2**bits, shape).byte() for shape in ((out_features, padded_features), groups)
    )
    return Quantized(bits, in_features, codes, 2.0 ** torch.randint(-1, 2, groups), zeros, **fields)


def levels(rows, padded_features):
    """Rounding leaves these as they are."""
    values = torch.randint(-127, 128, (rows, padded_features)).float()
    values[:, ::BLOCK] = 127
    return values


def product(rig, weight, x):
    case = Case("onto", x.shape[1], (len(weight.codes),), [Segment(len(x))])
    case.x, case.weights = x, [weight]
    case.residual.zero_()
    return case.run(rig)
