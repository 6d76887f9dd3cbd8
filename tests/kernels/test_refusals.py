"""The kernels trust their indices, so a bad one must raise before it reaches them."""

import pytest
import torch

from lorikeet_kernels.cpu.backend import CpuBackend
from lorikeet_kernels.interface import (
    Activation,
    Attention,
    CacheShape,
    LowRank,
    Norm,
    Projection,
    Rotary,
    SamplingMetadata,
    Update,
)
from tests.support.kernel_rig import Rig, assert_same_bits, chunk, matrix, term, update

NORM = Norm(torch.ones(8), 1e-5)


@pytest.fixture
def rig():
    return Rig.native("portable", torch.float32)


@pytest.fixture
def step(rig):
    """A vocabulary of 10, three parts of 8 x 8 at site 0, and a cache of 4 blocks."""
    projection = rig.projection([matrix(8, 8)] * 3)
    attention = Attention(rig.backend.make_cache(CacheShape(1, 1, 8), 4), 0, 1.0, None)

    def forward(ops, x):
        angles = ops.rotary_angles(Rotary(torch.ones(1, 4)))
        return ops.keep_outputs(ops.attend(*ops.linear(x, NORM, projection), angles, attention))

    return rig.compile(forward, torch.randn(10, 8))


GOOD = chunk([0, 9], blocks=[3], outputs=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tokens": [0, 10]}, "vocabulary"),
        ({"tokens": [-1, 0]}, "vocabulary"),
        ({"blocks": [4]}, "outside the cache"),
        ({"blocks": [0, -1]}, "outside the cache"),
        ({"blocks": []}, "too few blocks"),
        ({"position": 15}, "too few blocks"),
        ({"position": 2**31 - 1}, "too few blocks"),
        ({"position": -1}, "out of range"),
        ({"tokens": [], "outputs": 0}, "out of range"),
        ({"outputs": 3}, "out of range"),
        ({"outputs": -1}, "out of range"),
    ],
)
def test_a_bad_chunk(step, change, reason):
    before = step([GOOD])
    with pytest.raises(ValueError, match=reason):
        step([GOOD._replace(blocks=[0]), GOOD._replace(**change)])
    assert_same_bits(step([GOOD]), before)


@pytest.mark.parametrize("change", [{"tokens": [2**32, 0]}, {"blocks": [2**32]}, {"adapter": "name"}])
def test_a_chunk_of_the_wrong_types(step, change):
    with pytest.raises(TypeError):
        step([GOOD._replace(**change)])


@pytest.mark.parametrize(
    ("inputs", "part", "columns", "packed_as"),
    [
        (9, 0, 8, torch.float32),
        (8, 0, 7, torch.float32),
        (8, 3, 8, torch.float32),
        (8, -1, 8, torch.float32),
        (8, 0, 8, torch.bfloat16),
    ],
)
def test_an_adapter_that_does_not_fit_the_model(step, inputs, part, columns, packed_as):
    misfit = LowRank(matrix(2, inputs), {part: matrix(columns, 2)}, 1.0)
    adapter = CpuBackend(packed_as, 1).pack_adapter({0: update(misfit)})
    before = step([GOOD])
    with pytest.raises(ValueError, match="doesn't fit"):
        step([GOOD._replace(adapter=adapter)])
    assert_same_bits(step([GOOD]), before)


def test_an_adapter_that_does_not_fit_itself(rig):
    for updates in (
        {0: update(LowRank(matrix(2, 8), {0: matrix(8, 3)}, 1.0))},
        {0: update(term(2, 8, [8]), term(2, 40, [8]))},
        {-1: update(term(2, 8, [8]))},
    ):
        with pytest.raises(ValueError):
            rig.backend.pack_adapter(updates)


def test_gains_and_positions_that_do_not_fit(rig):
    norm, projection = Norm(torch.ones(8), 1e-5, site=1), rig.projection([matrix(8, 8)])
    table = rig.backend.pack(matrix(4, 8))
    step = rig.backend.compile(
        lambda ops: ops.linear(
            ops.add(ops.embed(table, site=2), ops.embed_positions(table)), norm, projection
        )[0]
    )
    misfits = [{site: Update(gains={0: torch.ones(9)})} for site in range(3)]
    misfits += [
        {0: Update(shifts={1: torch.ones(8)})},
        {1: update(term(2, 8, [8]))},
        {2: update(term(2, 5, [8]))},
    ]
    for misfit in misfits:
        with pytest.raises(ValueError, match="doesn't fit"):
            step([chunk([0], adapter=rig.adapter(misfit))])
    with pytest.raises(ValueError, match="position"):
        step([chunk([0], position=4)])


def test_a_projection_that_does_not_fit(rig):
    square, half = rig.backend.pack(matrix(8, 8)), CpuBackend(torch.bfloat16, 1).pack(matrix(8, 8))
    for norm, weights, biases in [
        (Norm(torch.ones(7), 1e-5), (square, square), (None, None)),
        (NORM, (square, rig.backend.pack(matrix(8, 9))), (None, None)),
        (NORM, (square, rig.backend.pack(matrix(9, 8))), (None, None)),
        (NORM, (square, half), (None, None)),
        (NORM, (square, square), (None, torch.ones(7))),
        (NORM, (square, square), (None,)),
        (NORM, (square,) * 3, (None,) * 3),
        (Norm(torch.ones(8), 1e-5, torch.ones(7)), (square,), (None,)),
    ]:
        args = norm, Projection(0, weights, biases), Activation("silu")
        with pytest.raises(ValueError):
            rig.compile(lambda ops, x, args=args: ops.linear_activation(x, *args), torch.ones(1, 8))


@pytest.mark.parametrize(
    ("widths", "layer", "window"),
    [
        ((12, 8, 8, 8), 0, None),
        ((8, 16, 8, 8), 0, None),
        ((8, 8, 4, 8), 0, None),
        ((8, 8, 8, 10), 0, None),
        ((8, 8, 8, 8), 1, None),
        ((8, 8, 8, 8), -1, None),
        ((8, 8, 8, 8), 0, -1),
    ],
)
def test_attention_that_does_not_fit(rig, widths, layer, window):
    attention = Attention(rig.backend.make_cache(CacheShape(1, 1, 8), 1), layer, 1.0, window)
    with pytest.raises((ValueError, IndexError)):
        rig.compile(lambda ops, *rows: ops.attend(*rows, attention), *(torch.ones(1, n) for n in widths))


@pytest.mark.parametrize(
    "metadata",
    [
        [SamplingMetadata(history=[5])],
        [SamplingMetadata(history=[-1])],
        [SamplingMetadata(counted_from=-1)],
        [],
        [SamplingMetadata()] * 2,
    ],
)
def test_bad_choices(rig, metadata):
    with pytest.raises(ValueError):
        rig.backend.sample(torch.zeros(1, 5), metadata)


def test_a_cache_that_cannot_exist(rig):
    with pytest.raises(ValueError, match="empty"):
        rig.backend.make_cache(CacheShape(1, 1, 8), 0)
    # The second one's size is 2^64 bytes, which would wrap to 0.
    for shape in (CacheShape(1024, 1024, 16), CacheShape(1024, 1024, 128)):
        with pytest.raises(MemoryError):
            rig.backend.make_cache(shape, 2**30)


def test_a_back_end_that_cannot_exist():
    with pytest.raises(ValueError, match="cannot run"):
        CpuBackend(torch.float32, 1, "abacus")
    with pytest.raises(ValueError, match="at least one thread"):
        CpuBackend(torch.float32, 0)
