"""Cases that compare a back end's linear ops with the reference's, and their tolerances."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from lorikeet_kernels.interface import Activation, Norm
from tests.support.kernel_rig import (
    FLOAT32_ROUNDING,
    assert_within,
    chunk,
    matrix,
    term,
    update,
)

SITE = 2


@dataclass
class Segment:
    rows: int
    adapter: dict | None = None  # site -> update
    outputs: int = 0


class Case:
    """One projection of one step. With `kept`, it follows keep_outputs, as a model's head does."""

    def __init__(self, op, in_features, out_features, segments, biased=(), kept=False):
        self.op, self.segments, self.kept = op, segments, kept
        ends = list(accumulate(segment.rows for segment in segments))
        self.tokens = [range(end - segment.rows, end) for segment, end in zip(segments, ends, strict=True)]
        self.x = torch.randn(ends[-1], in_features) * (0.5 + torch.rand(ends[-1], 1))
        self.residual = torch.randn(ends[-1], out_features[0])
        self.norm = Norm(0.5 + torch.rand(in_features), 0.1)  # an epsilon large enough to be missed
        self.weights = [matrix(count, in_features) for count in out_features]
        self.biases = [
            torch.randn(count) if part in biased else None for part, count in enumerate(out_features)
        ]

    def run(self, rig, op=None, adapted=True):
        op = op or self.op
        projection, norm = rig.projection(self.weights, self.biases, SITE), rig.norm(self.norm)
        adapters = {id(s.adapter): s.adapter for s in self.segments if adapted and s.adapter is not None}
        packed = {key: rig.adapter(adapter) for key, adapter in adapters.items()}
        chunks = [
            chunk(tokens, adapter=packed.get(id(segment.adapter)), outputs=segment.outputs)
            for segment, tokens in zip(self.segments, self.tokens, strict=True)
        ]

        def run_part(part):
            def forward(ops, x, residual):
                if self.kept:
                    x, residual = ops.keep_outputs(x), ops.keep_outputs(residual)
                if op == "onto":
                    return ops.linear_residual(residual, x, projection)
                if op == "gated":
                    return ops.linear_activation(x, norm, projection, Activation("silu"))
                return ops.linear(x, norm, projection)[part]

            return rig.compile(forward, self.x, self.residual)(chunks)

        return torch.cat([run_part(part) for part in range(len(self.weights) if op == "project" else 1)], 1)

    def tolerance(self, native, reference):
        linear = torch.cat([self._linear_tolerance(native, *pair) for pair in self._rows()])
        if native.output_rounding:  # of the base product, then with the bias, then with the update
            op = "project" if self.op == "gated" else self.op
            sizes = 2 * self.run(reference, op, adapted=False).abs() + self.run(reference, op).abs()
            linear += native.output_rounding * sizes
        if self.op != "gated":
            return linear
        gate, up = self.run(reference, "project").chunk(2, dim=1)
        of_gate, of_up = linear.chunk(2, dim=1)
        steepest = 1.1  # of silu
        carried = steepest * of_gate * (up.abs() + of_up) + silu(gate).abs() * of_up
        return carried + (16 * FLOAT32_ROUNDING + native.output_rounding) * (silu(gate) * up).abs()

    def check(self, native, reference):
        expected, tolerance = self.run(reference), self.tolerance(native, reference)
        assert_within(self.run(native), expected, tolerance)
        return expected, tolerance

    def check_adapted(self, native, reference):
        """Also that the check has teeth: without its adapter, each segment is far outside the tolerance."""
        expected, tolerance = self.check(native, reference)
        effects = (expected - self.run(reference, adapted=False)).abs() / tolerance
        split = effects.split([len(rows) for _, rows in self._rows()])
        for segment, effect in zip(self.segments, split, strict=True):
            if self._terms(segment) and len(effect):
                assert effect.max() > 20

    def _rows(self):
        for segment, tokens in zip(self.segments, self.tokens, strict=True):
            yield segment, list(tokens[segment.rows - segment.outputs :] if self.kept else tokens)

    def _terms(self, segment):
        return segment.adapter[SITE].terms if SITE in (segment.adapter or {}) else ()

    def _linear_tolerance(self, native, segment, rows):
        x, terms = self.x[rows], self._terms(segment)
        if self.op != "onto":
            x = rms_norm(x, x.shape[1:], self.norm.weight, self.norm.epsilon)
        squares = [x.square() @ weight.square().T for weight in self.weights]
        for low in terms:
            shrunk = x.square() @ low.a.square().T + (x @ low.a.T).square()  # x is rounded, and so is A x
            for part, b in low.b.items():
                squares[part] += low.scale**2 * shrunk @ b.square().T
        additions = x.shape[1] + sum(len(low.a) for low in terms)
        products = native.tolerance(additions) * torch.cat(squares, dim=1).sqrt()
        pairs = zip(self.weights, self.biases, strict=True)
        added = torch.cat(
            [torch.zeros(len(weight)) if bias is None else bias.abs() for weight, bias in pairs]
        )
        if self.op == "onto":
            added = added + self.residual[rows].abs()
        return products + (2 * (len(terms) + 2) * FLOAT32_ROUNDING + 3 * native.output_rounding) * added


def lora(rank, in_features, out_features, scale=1.5):
    return {SITE: update(term(rank, in_features, out_features, scale=scale))}


OPS = pytest.mark.parametrize(
    ("op", "out_features"),
    [("project", (70, 17, 33)), ("gated", (53, 53)), ("onto", (101,))],
    ids=["project", "gated", "onto"],
)
