"""The same tests as for the other samplers."""

from types import SimpleNamespace

import pytest
import torch

from lorikeet_kernels.gpu.backend import GpuBackend
from tests.kernels.test_sampler import *  # noqa: F403


@pytest.fixture(scope="module")
def sampler(device):
    backend = GpuBackend(torch.float32, device)
    return SimpleNamespace(
        sample=lambda logits, metadata: backend.sample(logits.to(device.torch_device), metadata)
    )
