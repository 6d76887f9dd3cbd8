"""Runs single ops on any back end, and says how far rounding may move their results."""

import math
from dataclasses import dataclass

import torch

from lorikeet_kernels.interface import Backend, Chunk, LowRank, Norm, Projection, Update
from lorikeet_kernels.quantized import Quantized
from lorikeet_kernels.reference import ReferenceBackend

# The largest relative error of one rounding.
FLOAT32_ROUNDING = 2.0**-24
BFLOAT16_ROUNDING = 2.0**-8

# Independent errors, each within its own bound, sum to more than six times the root of the squared bounds
# with a probability under 2e^-18 (Hoeffding). The plain sum of the bounds would be wide enough to hide bugs.
DEVIATIONS = 6


@dataclass
class Rig:
    backend: Backend
    exact: Backend  # packs in float32, so that `embed` can feed any activations to an op
    activation_rounding: float = 0  # of what goes into a product
    output_rounding: float = 0  # of what comes out of an op

    @classmethod
    def native(cls, variant, dtype, threads=2):
        from lorikeet_kernels.cpu.backend import CpuBackend  # the GPU's tests need no native build

        rounds = dtype == torch.bfloat16 and ("bf16" in variant or "amx" in variant)
        rounding = BFLOAT16_ROUNDING if rounds else 0
        return cls(CpuBackend(dtype, threads, variant), CpuBackend(torch.float32, 1, variant), rounding)

    @classmethod
    def reference(cls, dtype):
        return cls(ReferenceBackend(dtype), ReferenceBackend(torch.float32))

    def compile(self, forward, *inputs):
        """A step that calls `forward(ops, *rows)`, where token t stands for row t of each input."""
        tables = [self.exact.pack(rows) for rows in inputs]
        step = self.backend.compile(lambda ops: forward(ops, *map(ops.embed, tables)))
        return lambda chunks: step(chunks).to("cpu", copy=True)

    def projection(self, weights, biases=None, site=0):
        vectors = [None if bias is None else self.backend.pack_vector(bias) for bias in biases or ()]
        pack = self.backend.pack_quantized if isinstance(weights[0], Quantized) else self.backend.pack_parts
        return Projection(site, pack(weights), tuple(vectors or [None] * len(weights)))

    def norm(self, norm):
        bias = None if norm.bias is None else self.backend.pack_vector(norm.bias)
        return Norm(self.backend.pack_vector(norm.weight), norm.epsilon, bias)

    def adapter(self, updates):
        return self.backend.upload_adapter(self.backend.pack_adapter(updates))

    def tolerance(self, additions):
        """For a sum of products, relative to the root of the sum of their squares."""
        # Both sides round each partial sum, and a few times more in a norm, a scale or an exponential.
        return DEVIATIONS * (FLOAT32_ROUNDING * math.sqrt(2 * (additions + 16)) + self.activation_rounding)


def matrix(out_features, in_features):
    """Keeps the size of a vector, roughly."""
    return torch.randn(out_features, in_features) / math.sqrt(in_features)


def term(rank, in_features, out_features, parts=None, scale=1.0):
    parts = range(len(out_features)) if parts is None else parts
    return LowRank(
        matrix(rank, in_features), {part: matrix(out_features[part], rank) for part in parts}, scale
    )


def update(*terms):
    return Update(terms)


def chunk(tokens, position=0, blocks=(), adapter=None, outputs=0):
    return Chunk(list(tokens), position, blocks, adapter, outputs)


def assert_within(actual, expected, tolerance):
    assert actual.shape == expected.shape
    error = (actual - expected).abs()
    wrong = ~(error <= tolerance)  # NaN is wrong too
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are off, by up to {(error / tolerance)[wrong].max():.3g} "
        f"times the tolerance; the first is at {wrong.nonzero()[0].tolist()}"
    )


def assert_same_bits(actual, expected):
    assert actual.isfinite().all()
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))
