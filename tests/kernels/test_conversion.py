"""The native conversion of float16 weights, against torch's."""

import pytest
import torch

from lorikeet_kernels.conversion import as_type


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_float16_rounds_as_in_torch(shuffled):
    bits = torch.arange(-(2**15), 2**15 + 7)  # the last values fill no whole run
    if shuffled:
        bits = bits[torch.randperm(len(bits), generator=torch.Generator().manual_seed(0))]
    values = bits.to(torch.int16).view(torch.float16)
    expected, found = values.to(torch.bfloat16), as_type(values.clone(), torch.bfloat16)
    is_number = ~expected.isnan()
    assert torch.equal(~found.isnan(), is_number)
    assert torch.equal(found[is_number].view(torch.int16), expected[is_number].view(torch.int16))


def test_a_transposed_weight_keeps_its_order():
    weight = torch.randn(5, 70).half().T
    assert torch.equal(weight.to(torch.bfloat16), as_type(weight, torch.bfloat16))
