"""The ops that make, change and select rows."""

import pytest
import torch
from torch.nn.functional import layer_norm

from lorikeet_kernels.interface import Activation, Norm, Rotary
from lorikeet_kernels.reference import activate
from tests.support.kernel_rig import FLOAT32_ROUNDING, assert_same_bits, assert_within, chunk


@pytest.mark.parametrize(("vocab", "width"), [(1, 1), (16, 16), (37, 21), (259, 130)])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.float16])
def test_embed_is_exact(native, reference, vocab, width, stored_as):
    table = torch.randn(width, vocab).to(stored_as).T  # not contiguous
    chunks = [chunk(torch.randperm(vocab).tolist()), chunk([vocab - 1, 0, 0])]

    def run(backend):
        packed = backend.pack(table)
        return backend.compile(lambda ops: ops.embed(packed))(chunks)

    assert_same_bits(run(native.backend), run(reference.backend))


def test_packing_keeps_no_reference_to_the_weight(native, reference, dtype):
    for backend in (native.backend, reference.backend):
        table = torch.ones(16, 16, dtype=dtype)
        packed = backend.pack(table)
        table.zero_()
        assert backend.compile(lambda ops, packed=packed: ops.embed(packed))([chunk([3])]).eq(1).all()


@pytest.mark.parametrize(("rows", "pairs"), [(1, 1), (1, 40), (2, 3), (9, 32)])
def test_rotary_angles(native, reference, rows, pairs):
    frequencies = 10000 ** -torch.rand(rows, pairs)
    chunks = [chunk([0] * 20), chunk([0], position=4095), chunk([0] * 3, position=1_000_000)]
    chunks.append(chunk([0] * 20)._replace(rotary_length=13))

    def run(rig):
        rotary = Rotary(rig.backend.pack_vector(frequencies), 10, 0.5)
        return rig.compile(lambda ops: ops.rotary_angles(rotary))(chunks).cpu()

    assert_within(run(native), run(reference), 4 * FLOAT32_ROUNDING)


def test_a_scaled_embedding_with_positions(native, reference):
    tokens, positions = torch.randn(37, 21), torch.randn(30, 21)

    def run(backend):
        first, second = backend.pack(tokens), backend.pack(positions)
        step = backend.compile(lambda ops: ops.add(ops.embed(first, 3.0), ops.embed_positions(second)))
        return step([chunk([36, 0, 5]), chunk([1, 1], position=28)]).cpu()

    assert_same_bits(run(native.backend), run(reference.backend))


@pytest.mark.parametrize("biased", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize(("width", "runs"), [(21, 3), (128, 1), (2500, 1)])
def test_normalize(native, reference, biased, width, runs):
    x = torch.randn(5, width * runs) * torch.rand(5, 1) + 0.5
    norm = Norm(0.5 + torch.rand(width), 0.1, torch.randn(width) if biased else None)
    actual, expected = (
        rig.compile(lambda ops, x, rig=rig: ops.normalize(x, rig.norm(norm)), x)([chunk(range(5))])
        for rig in (native, reference)
    )
    assert_within(actual, expected, 32 * FLOAT32_ROUNDING * (1 + expected.abs()))


@pytest.mark.parametrize(
    "activation", [Activation("silu"), Activation("gelu"), Activation("cap", 2.5)], ids=str
)
def test_a_layer_norm_and_each_activation(native, reference, activation):
    """The weights only copy, so that nothing but the norm and the activation rounds."""
    x, norm = torch.randn(7, 43) + 3, Norm(torch.logspace(-2, 2.5, 43), 0.1, torch.randn(43))

    def run(rig):
        arguments = rig.norm(norm), rig.projection([torch.eye(43)]), activation
        return rig.compile(lambda ops, x: ops.linear_activation(x, *arguments), x)([chunk(range(7))])

    normed = layer_norm(x, [43], norm.weight, norm.bias, norm.epsilon)
    steepest, rounding = 1.13, native.activation_rounding + native.output_rounding
    tolerance = steepest * rounding * normed.abs() + 64 * FLOAT32_ROUNDING * (norm.weight + activation.limit)
    assert_within(run(native), activate(normed, activation), tolerance)
    assert_within(run(reference), activate(normed, activation), tolerance)


@pytest.mark.parametrize(
    ("kind", "gates"), [("none", 21), ("silu", 21), ("sigmoid", 21), ("sigmoid", 1), ("sigmoid", 7)]
)
def test_the_element_wise_ops(native, reference, kind, gates):
    x, y, activation = torch.randn(5, 21), 3 * torch.randn(5, 40), Activation(kind)

    def forward(ops, x, y):
        x = ops.multiply(ops.scale(x, 0.3), ops.columns(y, 3, gates), activation)
        return ops.add(x, ops.columns(y, 19, 21))

    expected = (
        0.3 * x * activate(y[:, 3 : 3 + gates], activation).repeat_interleave(21 // gates, 1) + y[:, 19:]
    )
    for rig in (native, reference):
        assert_within(rig.compile(forward, x, y)([chunk(range(5))]), expected, 256 * FLOAT32_ROUNDING)


def test_a_linear_needs_neither_a_norm_nor_a_residual(native, reference):
    x = torch.randn(5, 21).bfloat16().half().float()  # no back end rounds these
    for rig in (native, reference):
        flip, double = (rig.projection([weight]) for weight in (torch.eye(21).flip(0), 2 * torch.eye(21)))

        def forward(ops, x, flip=flip, double=double):
            return ops.linear_residual(None, ops.linear(x, None, flip)[0], double)

        assert torch.equal(rig.compile(forward, x)([chunk(range(5))]).float(), 2 * x.flip(1))


def test_keep_outputs_keeps_each_chunks_last_rows(native, reference):
    x = torch.randn(80, 21)
    for rig in (native, reference):
        step = rig.compile(lambda ops, x: ops.keep_outputs(x), x)
        chunks = [
            chunk(range(5)),
            chunk(range(5, 9), outputs=1),
            chunk([9], outputs=1),
            chunk(range(10, 20), outputs=3),
            chunk(range(20, 79), outputs=59),
            chunk([79]),
        ]
        assert_same_bits(step(chunks), x[[8, 9, 17, 18, 19, *range(20, 79)]])
        assert step([chunk(range(5)), chunk([7])]).shape == (0, 21)
