"""The ops that make and select rows: embed, rotary_angles and keep_outputs."""

import pytest
import torch

from tests.kernels.rig import FLOAT32_ROUNDING, assert_same_bits, assert_within, chunk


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


@pytest.mark.parametrize("pairs", [1, 3, 32, 40])
def test_rotary_angles(native, reference, pairs):
    frequencies = 10000 ** -(torch.arange(pairs) / pairs)
    chunks = [chunk([0] * 20), chunk([0], position=4095), chunk([0] * 3, position=1_000_000)]
    actual, expected = (
        rig.compile(lambda ops: ops.rotary_angles(frequencies))(chunks) for rig in (native, reference)
    )
    assert_within(actual, expected, 4 * FLOAT32_ROUNDING)  # an ulp of 1 for each side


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
