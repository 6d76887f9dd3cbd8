import torch

from lorikeet_kernels.cpu.backend import CpuBackend
from lorikeet_kernels.interface import SamplingMetadata
from tests.support.sampler_cases import assert_draws_as_the_reference


def test_a_large_vocabulary_in_any_batch_with_any_threads(variant):
    logits = 3 * torch.randn(12, 50_260)[:, :50_257]  # rows with a gap, as a step returns them
    metadata = [
        SamplingMetadata(
            row % 3 * 0.6, row % 2 * 40, 1 - row % 4 / 10, row / 12, 1.2, 0.1, 0.1, range(row * 99), 5, 3
        )
        for row in range(12)
    ]
    serial = CpuBackend(torch.float32, 1, variant)
    alone = [serial.sample(row[None], [params])[0] for row, params in zip(logits, metadata, strict=True)]
    for threads in (1, 2, 5):
        assert CpuBackend(torch.float32, threads, variant).sample(logits, metadata) == alone
    for row, params, output in zip(logits, metadata, alone, strict=True):
        assert_draws_as_the_reference(output.token, row, params)
