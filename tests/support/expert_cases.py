"""Cases that compare a back end's experts with the reference's."""

from dataclasses import dataclass, field
from itertools import accumulate

import pytest
import torch

from lorikeet_kernels.interface import Activation, ClampedSwiglu, Experts, LowRank, Norm, Projection, Routing
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import quantize_parts
from tests.support.kernel_rig import assert_within, chunk, matrix, update

UP, DOWN = 3, 4  # sites

# Each has one family's routing, activation and biases. The limit is low enough to be reached.
FAMILIES = {
    "qwen": {"among": "all"},
    "gemma": {"scaled": True, "activation": Activation("gelu")},
    "gpt_oss": {"biased": True, "activation": ClampedSwiglu(1.5, 1.702)},
    "phi": {"among": "near"},
}
FORMATS = pytest.mark.parametrize("weights", ["floats", "int8", "int4", "mxfp4"])


def random_mxfp4(out_features, in_features):
    codes = torch.randint(256, (out_features, in_features // 2)).byte()
    scales = torch.randint(121, 124, (out_features, in_features // 32)).byte()
    scales[0, 0] = 0  # as a block of zeros may have
    return Mxfp4(codes, scales)


@dataclass
class Mixture:
    rows: int
    experts: int = 6
    top_k: int = 2
    hidden: int = 40
    inner: int = 24
    weights: str = "floats"
    among: str = "chosen"
    scaled: bool = False
    biased: bool = False
    activation: object = field(default_factory=lambda: Activation("silu"))

    def __post_init__(self):
        self.x = torch.randn(self.rows, self.hidden) * (0.5 + torch.rand(self.rows, 1))
        self.logits = torch.randn(self.rows, self.experts)
        self.norm = Norm(0.5 + torch.rand(self.hidden), 0.1)
        self.scales = 0.5 + torch.rand(self.experts) if self.scaled else None
        self.up, self.down = self._parts(2, self.inner, self.hidden), self._parts(1, self.hidden, self.inner)

    def _parts(self, count, out_features, in_features):
        make = random_mxfp4 if self.weights == "mxfp4" else matrix
        weights = [make(self.experts * out_features, in_features) for _ in range(count)]
        if self.weights.startswith("int"):
            weights = quantize_parts(weights, int(self.weights[3:]))
        return weights, [torch.randn(self.experts, out_features) if self.biased else None for _ in weights]

    def term(self, site, rank, parts, experts=None, shared=""):
        experts = tuple(range(self.experts)) if experts is None else experts
        out_features, in_features = (self.inner, self.hidden) if site == UP else (self.hidden, self.inner)

        def stack(name, *shape):
            return torch.stack([matrix(*shape) for _ in range(1 if name == shared else len(experts))])

        b = {part: stack("b", out_features, rank) for part in parts}
        return LowRank(stack("a", rank, in_features), b, 0.75, experts)

    def adapters(self):
        """One in each layout: fused, separate with shared factors, and uneven among the experts."""
        term, odd = self.term, tuple(range(1, self.experts, 2))[::-1]
        return [
            {UP: update(term(UP, 16, (0, 1))), DOWN: update(term(DOWN, 8, (0,)))},
            {
                UP: update(term(UP, 4, (0,), shared="a"), term(UP, 20, (1,), shared="a")),
                DOWN: update(term(DOWN, 33, (0,), shared="b")),
            },
            {UP: update(term(UP, 3, (1,), odd), term(UP, 5, (0, 1), (0, 1), "a"), term(UP, 0, (0,)))},
        ]

    def pack(self, rig):
        def vector(values):
            return None if values is None else rig.backend.pack_vector(values)

        def projection(site, weights, biases):
            return Projection(
                site, rig.backend.pack_experts(weights, self.experts), tuple(map(vector, biases))
            )

        routing = Routing(self.top_k, self.among, 0.6, vector(self.scales))
        return Experts(routing, projection(UP, *self.up), projection(DOWN, *self.down), self.activation)

    def compile(self, rig, kept=False):
        experts, norm = self.pack(rig), rig.norm(self.norm)

        def forward(ops, x, logits):
            if kept:
                x, logits = ops.keep_outputs(x), ops.keep_outputs(logits)
            return ops.mix_experts(x, norm, logits, experts)

        return rig.compile(forward, self.x, self.logits)

    def run(self, rig, segments, kept=False):
        """`segments` has the rows and the adapter of each chunk. With `kept`, only its last row is mixed."""
        ends = accumulate(rows for rows, _ in segments)
        chunks = [
            chunk(range(end - rows, end), adapter=adapter and rig.adapter(adapter), outputs=int(kept))
            for end, (rows, adapter) in zip(ends, segments, strict=True)
        ]
        return self.compile(rig, kept)(chunks).float()

    def check(self, native, reference, segments, kept=False, rounding=0.0):
        """Also that the check has teeth: without its adapter, each segment is far outside the tolerance.

        `rounding` is any relative error that the back end adds to those of its rig.
        """
        expected = self.run(reference, segments, kept)
        # Errors of two products, each relative to the size of a row.
        relative = 2 * native.tolerance(self.hidden + self.inner) + 6 * (native.output_rounding + rounding)
        tolerance = relative * expected.square().mean(1, keepdim=True).sqrt()
        assert_within(self.run(native, segments, kept), expected, tolerance)
        plain = self.run(reference, [(rows, None) for rows, _ in segments], kept)
        effects = ((expected - plain).abs() / tolerance).split([1 if kept else rows for rows, _ in segments])
        for (_, adapter), effect in zip(segments, effects, strict=True):
            assert adapter is None or effect.max() > 5
