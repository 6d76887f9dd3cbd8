"""The same tests as for the other samplers."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

from lorikeet_kernels.gpu.backend import GpuBackend
from tests.kernels.test_sampler import *  # noqa: F403
from tests.kernels.test_sampler import assert_matches_the_reference, problems


@pytest.fixture(scope="module")
def sampler(device):
    backend = GpuBackend(torch.float32, device)
    return SimpleNamespace(
        sample=lambda logits, metadata: backend.sample(logits.to(device.torch_device), metadata),
        most_rows=1000 if torch.cuda.is_available() else 8,
    )


@settings(max_examples=1000 if torch.cuda.is_available() else 40)
@given(problems())
def test_any_choice_matches_the_reference(sampler, problem):
    assert_matches_the_reference(sampler, *problem)
