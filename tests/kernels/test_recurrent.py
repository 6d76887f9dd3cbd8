"""The convolution and the gated delta rule against the reference, and their use of the state pool."""

import pytest
import torch

from tests.support.kernel_rig import Rig, assert_same_bits
from tests.support.recurrent_cases import SLOTS, ConvolutionCase, DeltaCase, piece


@pytest.fixture(scope="module")
def dtype():
    return torch.float32  # the model's type has no bearing on these ops


@pytest.mark.parametrize(
    ("channels", "taps", "bias", "silu"), [(7, 2, True, False), (300, 4, False, True), (16, 16, True, True)]
)
def test_convolution(native, reference, channels, taps, bias, silu):
    ConvolutionCase(channels, taps, bias, silu).check(native, reference)


@pytest.mark.parametrize("sizes", [(1, 1, 128, 128), (2, 6, 21, 70), (2, 2, 4, 3)], ids=str)
def test_delta_rule(native, reference, sizes):
    DeltaCase(*sizes).check(native, reference)


@pytest.mark.parametrize("make", [ConvolutionCase, lambda: DeltaCase(value_size=70)], ids=["conv", "delta"])
def test_the_bits_depend_on_neither_chunks_nor_neighbours_nor_threads(variant, make):
    case = make()
    whole = case.run(Rig.native(variant, torch.float32, threads=1), [[piece(range(40))]])
    for rows in case.inputs:
        rows[50] = torch.nan
    for size in (1, 2, 17):
        step, _ = case.compile(Rig.native(variant, torch.float32, threads=3))
        parts = []
        for first in range(0, 40, size):
            tokens, slot = range(40)[first : first + size], first % 3
            own = piece(tokens, first, slot, [(len(tokens), (first + size) % 3)])
            parts.append(step([piece([50, 51], first, 3, [(2, 3)]), own])[2:])
        assert_same_bits(torch.cat(parts), whole)


@pytest.mark.parametrize("make", [ConvolutionCase, DeltaCase])
@pytest.mark.parametrize(
    ("slot", "writes"),
    [
        (SLOTS, []),
        (-1, []),
        (0, [(1, SLOTS)]),
        (0, [(1, -1)]),
        (0, [(0, 0)]),
        (0, [(3, 0)]),
        (0, [(2, 0), (1, 1)]),
    ],
)
def test_a_slot_or_a_count_out_of_range_is_refused(native, make, slot, writes):
    step, _ = make().compile(native)
    with pytest.raises(ValueError, match="state"):
        step([piece([1, 2], 5, slot, writes)])
