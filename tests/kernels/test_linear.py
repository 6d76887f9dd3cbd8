"""project, linear_activation and linear_residual against the reference, with and without adapters."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorikeet_kernels.interface import LowRank
from tests.support.kernel_rig import (
    FLOAT32_ROUNDING,
    assert_same_bits,
    assert_within,
    term,
    update,
)
from tests.support.linear_cases import OPS, SITE, Case, Segment, lora


@pytest.mark.parametrize(
    ("op", "in_features", "out_features", "biased"),
    [
        ("project", 1, (1,), ()),
        ("project", 64, (96, 48), (1,)),
        ("project", 37, (49, 15, 130), (0, 1, 2)),
        ("project", 2051, (50, 16), (0,)),
        ("gated", 45, (83, 83), ()),
        ("gated", 1025, (48, 48), (0, 1)),
        ("onto", 7, (3,), (0,)),
        ("onto", 1024, (67,), ()),
    ],
)
def test_base(native, reference, op, in_features, out_features, biased):
    Case(op, in_features, out_features, [Segment(29)], biased).check(native, reference)


def test_every_tile_shape(native, reference):
    for rows in range(1, 14):
        Case("project", 33, (64, 80, 96), [Segment(rows)]).check(native, reference)


@OPS
def test_many_ranks_in_one_batch(native, reference, op, out_features):
    ranks = [1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 48, 49, 64, 100, 128, 301]
    segments = [Segment(1 + index % 3, lora(rank, 75, out_features)) for index, rank in enumerate(ranks)]
    Case(op, 75, out_features, segments, biased=(0,)).check_adapted(native, reference)


@OPS
def test_many_single_rows_each_with_its_own_adapter(native, reference, op, out_features):
    """Runs of them are shrunk together, unless a longer segment or another rank is among them."""
    out_features = [5 * count for count in out_features]  # so that each single row shows its adapter
    ranks = [16, 9, 6, 12] * 2 + [70] * 8 + [16, 16, 17, 16] + [16] * 7
    segments = [
        Segment(3 if index == 21 else 1, lora(rank, 75, out_features, scale=1 + index / 8))
        for index, rank in enumerate(ranks)
    ]
    segments.insert(2, Segment(1))
    case = Case(op, 75, out_features, segments)
    case.check_adapted(native, reference)
    together = case.run(native)
    case.segments, case.tokens = segments[::4], case.tokens[::4]
    assert_same_bits(case.run(native), together[[row for rows in case.tokens for row in rows]])


@OPS
def test_ragged_segments_among_base_rows(native, reference, op, out_features):
    """450 rows make three bands, and segments straddle their edges."""
    one, two, three = (lora(rank, 40, out_features) for rank in (8, 20, 64))
    lengths = [3, 1, 47, 2, 49, 97, 1, 1, 200, 48, 1]
    adapters = [None, one, two, two, three, one, None, one, two, None, three]
    Case(op, 40, out_features, list(map(Segment, lengths, adapters))).check_adapted(native, reference)


@OPS
def test_single_rows_on_both_sides_of_a_long_prompt(native, reference, op, out_features):
    out_features = [5 * count for count in out_features]
    segments = [Segment(rows, lora(16, 40, out_features)) for rows in [*[1] * 5, 270, *[1] * 5]]
    Case(op, 40, out_features, segments).check_adapted(native, reference)


@OPS
def test_inputs_and_ranks_wider_than_a_panel(native, reference, op, out_features):
    """Rows this wide also make the bands shorter."""
    segments = [
        Segment(60, lora(50, 2101, out_features)),
        Segment(5),
        Segment(70, lora(3, 2101, out_features)),
    ]
    Case(op, 2101, out_features, segments).check_adapted(native, reference)
    Case(op, 20, out_features, [Segment(3, lora(1030, 20, out_features))]).check_adapted(native, reference)


@OPS
def test_terms_have_their_own_scales_and_parts(native, reference, op, out_features):
    last = len(out_features) - 1
    blend = update(
        term(5, 50, out_features, scale=2.0),
        term(40, 50, out_features, [last], scale=-0.75),
        term(16, 50, out_features, sorted({0, last}, reverse=True), scale=1.25),
    )
    split = update(
        *(term(4 + part, 50, out_features, [part], scale=part + 3) for part in range(len(out_features)))
    )
    last_only = update(term(8, 50, out_features, [last], scale=4.0))
    segments = [Segment(9, {SITE: each}) for each in (blend, split, last_only)]
    Case(op, 50, out_features, segments).check_adapted(native, reference)


@OPS
def test_an_adapter_with_nothing_for_the_site_changes_no_bit(native, reference, op, out_features):
    other = update(term(8, 30, out_features))
    pruned = LowRank(torch.zeros(0, 30), {0: torch.zeros(out_features[0], 0)}, 1.0)
    adapters = [
        {},
        {SITE - 1: other},
        {SITE + 1: other},
        {SITE: update()},
        {SITE: update(pruned)},
        {SITE: update(term(8, 30, out_features, parts=[]))},
    ]
    case = Case(op, 30, out_features, [Segment(2, adapter) for adapter in adapters])
    for rig in (native, reference):
        assert_same_bits(case.run(rig), case.run(rig, adapted=False))


@OPS
def test_adapters_follow_their_rows_through_keep_outputs(native, reference, op, out_features):
    one, two = lora(8, 40, out_features), lora(24, 40, out_features)
    segments = [
        Segment(5, one, outputs=0),
        Segment(7, two, outputs=1),
        Segment(4, one, outputs=0),
        Segment(3, two, outputs=2),
        Segment(6, None, outputs=1),
        Segment(2, two, outputs=1),
        Segment(70, one, outputs=60),
    ]
    Case(op, 40, out_features, segments, kept=True).check_adapted(native, reference)


@OPS
def test_a_step_without_outputs(native, reference, op, out_features):
    Case(op, 40, out_features, [Segment(5, lora(8, 40, out_features)), Segment(1)], kept=True).check(
        native, reference
    )


@settings(max_examples=25)
@given(st.data())
def test_any_shapes(native, reference, data):
    torch.manual_seed(0)
    op, in_features = data.draw(st.sampled_from(["project", "gated", "onto"])), data.draw(st.integers(1, 100))
    out_features = data.draw(st.lists(st.integers(1, 110), min_size=1, max_size=3))
    out_features = {"project": out_features, "gated": out_features[:1] * 2, "onto": out_features[:1]}[op]
    parts = st.sets(st.integers(0, len(out_features) - 1))
    terms = st.lists(st.tuples(st.integers(1, 70), parts), max_size=3)
    segments = []
    for rows, drawn in data.draw(st.lists(st.tuples(st.integers(1, 60), terms), min_size=1, max_size=5)):
        low_ranks = [
            term(rank, in_features, out_features, touched, scale=8 / rank) for rank, touched in drawn
        ]
        adapter = {SITE: update(*low_ranks)} if drawn else None
        segments.append(Segment(rows, adapter, data.draw(st.integers(0, rows))))
    Case(op, in_features, out_features, segments, data.draw(parts), data.draw(st.booleans())).check(
        native, reference
    )


def test_small_integers_come_out_exact(native, reference):
    """Nothing needs rounding, so here even the bfloat16 dot product has no tolerance to hide in."""

    def signs(*shape):
        return torch.randint(-1, 2, shape).float()

    adapter = {SITE: update(LowRank(signs(70, 1101), {0: signs(99, 70)}, 0.5))}
    case = Case("onto", 1101, (99,), [Segment(50, adapter), Segment(3)])
    case.x, case.residual, case.weights = signs(53, 1101), signs(53, 99), [signs(99, 1101)]
    assert torch.equal(case.run(native), case.run(reference))


def test_activations_round_to_the_nearest_even_or_not_at_all(native):
    case = Case("onto", 32, (32,), [Segment(8)])
    case.x[0] = 1 + torch.arange(32) / 256  # every other one is a tie
    case.residual, case.weights = torch.zeros(8, 32), [torch.eye(32)]
    assert_same_bits(case.run(native), case.x.bfloat16().float() if native.activation_rounding else case.x)


def test_the_gate_saturates(native, reference):
    gates = torch.tensor([-3e38, -1e30, -1e4, -100, -88, -87, -20, -1e-20, 0, 20, 63, 65, 100, 1e4, 1e30])
    case = Case("gated", 4, (15, 15), [Segment(1)])
    case.weights, case.biases = [torch.zeros(15, 4)] * 2, [gates, torch.ones(15)]
    expected = case.run(reference)
    assert_within(case.run(native), expected, 8 * FLOAT32_ROUNDING * expected.abs() + 1e-30)


@OPS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_row_that_overflows_shows_it_and_spoils_no_other(native, reference, op, out_features, poison):
    case = Case(op, 21, out_features, [Segment(5, lora(3, 21, out_features)), Segment(2)])
    clean = case.run(native)
    case.x[2, 20] = poison
    poisoned, others = case.run(native), [0, 1, 3, 4, 5, 6]
    assert_same_bits(poisoned[others], clean[others])
    assert torch.equal(poisoned.isfinite(), case.run(reference).isfinite())


@pytest.mark.parametrize("in_features", [64, 75, 1100])
@pytest.mark.parametrize("size", [1, 1e-19])
def test_a_row_has_the_same_bits_among_any_number_of_rows(native, in_features, size):
    """AMX's tiles hold 16 rows, and a single row's adapter bypasses them. Tiny sums are denormal."""
    low = term(40, in_features, (70,))
    adapter = {SITE: update(LowRank(low.a * size, {0: low.b[0] * size}, 1.0))}
    case = Case("project", in_features, (70,), [Segment(70, adapter)])
    case.weights[0] *= size**2
    together = case.run(native)
    for rows in (1, 2, 15, 16, 17, 31, 32, 33, 49):
        case.segments, case.tokens = [Segment(rows, adapter)], [range(rows)]
        assert_same_bits(case.run(native), together[:rows])
    case.segments, case.tokens = [Segment(1, dict(adapter)) for _ in range(8)], [[row] for row in range(8)]
    assert_same_bits(case.run(native), together[:8])
