"""The same tests as for the other samplers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.kernels.sampling import sample
from lorikeet_kernels.gpu.sampler import GpuSampler, _settings, _step_data
from lorikeet_kernels.interface import SamplingMetadata
from tests.kernels.test_sampler import *  # noqa: F403
from tests.support.sampler_cases import REFERENCE, assert_matches_the_reference, problems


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


def test_steps_overlap_without_a_wait_and_settings_change_in_between(checked):
    logits, sampler = 3 * torch.randn(3, 300), GpuSampler(checked)
    logits[1, 7] = torch.nan
    edited = SamplingMetadata(0.8, 0, 0.9, 0.3, 1.5, history=range(99), top_n=2, mask=b"\x77" * 30)
    steps = [[edited, edited, SamplingMetadata()], [SamplingMetadata(), edited, edited._replace(min_p=0.9)]]
    with checked.current():
        on_device, waits = checked.send(logits.numpy()), getattr(checked, "waits", 0)
        pending = [sampler.enqueue(on_device, metadata) for metadata in steps]
        assert getattr(checked, "waits", 0) == waits
        for samples, metadata in zip(pending, steps, strict=True):
            expected = REFERENCE.sample(logits, metadata)
            assert [each.token for each in samples.read()] == [each.token for each in expected]
            assert samples.tokens.tolist() == [expected[0].token, 0, expected[2].token]


def test_a_graph_of_the_kernel_follows_its_tables(checked):
    logits = 3 * torch.randn(1, 300)
    metadata = [SamplingMetadata(), SamplingMetadata(2.0, top_k=50, draw=0.01)]
    with checked.current():
        hosts = [(logits.numpy(), _settings([each]), _step_data([each])) for each in metadata]
        inputs, tokens = [*map(checked.send, hosts[0])], checked.send(np.zeros(1, np.int64))
        replay = checked.capture(lambda: tokens.copy_(sample(*inputs, 0)[0]))
        for host, tensor in zip(hosts[1], inputs, strict=True):
            checked.send(host, tensor)
        replay()
        greedy, drawn = REFERENCE.sample(logits.expand(2, -1), metadata)
        assert greedy.token != drawn.token == tokens.item()
