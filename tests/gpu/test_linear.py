"""The norm, the gate, and shrink and expand against the reference. The cpu kernels' cases serve here too."""

import pytest
import torch

from lorikeet_kernels.gpu.segments import CONCURRENT_SEGMENTS, DECODE_ROWS, PREFILL_ROWS
from lorikeet_kernels.interface import LowRank
from tests.kernels.test_linear import (  # noqa: F401
    test_a_step_without_outputs,
    test_adapters_follow_their_rows_through_keep_outputs,
    test_an_adapter_with_nothing_for_the_site_changes_no_bit,
    test_base,
    test_terms_have_their_own_scales_and_parts,
)
from tests.support.kernel_rig import assert_same_bits, term, update
from tests.support.linear_cases import OPS, SITE, Case, Segment, lora


@pytest.mark.parametrize("rows", [1, 17], ids=["decode", "prefill"])
def test_many_ranks_in_one_batch(native, reference, rows):
    segments = [Segment(rows, lora(rank, 75, (101,))) for rank in (1, 2, 7, 15, 16, 17, 64, 65, 100, 256)]
    Case("onto", 75, (101,), segments).check_adapted(native, reference)


@OPS
def test_ragged_segments_among_base_rows(native, reference, op, out_features):
    out_features = tuple(3 * count for count in out_features)  # enough for a single row's update to stand out
    one, two, three = (lora(rank, 40, out_features, scale=2) for rank in (3, 20, 33))
    lengths = [3, 1, 31, 2, 32, 65, 1, 1, 1]
    adapters = [None, one, two, two, three, one, None, one, two]
    Case(op, 40, out_features, list(map(Segment, lengths, adapters))).check_adapted(native, reference)


@pytest.mark.parametrize(
    ("op", "in_features", "out_features"),
    [("project", 260, (512, 257, 272, 9)), ("onto", 2101, (16,))],
    ids=["parts", "in_features"],
)
def test_several_programs_share_a_segment(native, reference, op, in_features, out_features):
    segments = [
        Segment(1, lora(20, in_features, out_features)),
        Segment(17, lora(3, in_features, out_features)),
    ]
    Case(op, in_features, out_features, segments).check_adapted(native, reference)


def test_small_integers_come_out_exact(native, reference):
    """Nothing needs rounding, so there is no tolerance to hide in."""

    def signs(*shape):
        return torch.randint(-1, 2, shape).float() * (torch.rand(shape) < 0.3)

    first, second = ({SITE: update(LowRank(signs(20, 300), {0: signs(99, 20)}, 0.5))} for _ in range(2))
    case = Case("onto", 300, (99,), [Segment(40, first), Segment(3), Segment(1, second)])
    case.x, case.residual, case.weights = signs(44, 300), signs(44, 99), [signs(99, 300)]
    assert torch.equal(case.run(native), case.run(reference))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_row_that_overflows_shows_it_and_spoils_no_other(native, poison):
    case = Case("gated", 21, (53, 53), [Segment(5, lora(3, 21, (53, 53))), Segment(2)])
    clean = case.run(native)
    case.x[2, 20] = poison
    poisoned, others = case.run(native), [0, 1, 3, 4, 5, 6]
    assert_same_bits(poisoned[others], clean[others])
    assert poisoned[2].isnan().all()


def test_every_kind_of_segment_in_tables_longer_than_the_grid(native, reference):
    """Programs loop over both tables, and `_resolve` carries its sums between blocks of entries."""
    adapters = [lora(rank, 24, (64,), scale=3) for rank in (4, 17, 1)]
    lengths = [1, DECODE_ROWS + 1] * (CONCURRENT_SEGMENTS + 1) + [DECODE_ROWS, PREFILL_ROWS + 1, 2]
    segments = [Segment(rows, adapters[index % 3]) for index, rows in enumerate(lengths)]
    Case("onto", 24, (64,), segments).check(native, reference)


@pytest.mark.parametrize("sharing", [2, DECODE_ROWS + 1, 2 * CONCURRENT_SEGMENTS + 1])
def test_a_row_gets_the_same_update_alone_and_among_rows_of_its_adapter(native, sharing):
    adapter = lora(40, 136, (72,))
    case = Case("onto", 136, (72,), [Segment(1, adapter) for _ in range(sharing)])
    case.weights = [torch.zeros(72, 136)]  # cuBLAS's own sums depend on the number of rows
    together = case.run(native)
    assert not torch.equal(together, case.residual)
    for row in (0, sharing - 1):
        case.segments, case.tokens = case.segments[:1], [range(row, row + 1)]
        assert_same_bits(case.run(native), together[row : row + 1])


def test_sites_beyond_the_first_resolving_launch(native, reference, monkeypatch):
    monkeypatch.setattr("tests.kernels.test_linear.SITE", 150)
    segments = [Segment(1, lora(5, 24, (64,))), Segment(2, {SITE: update(term(3, 24, (64,)))})]
    Case("onto", 24, (64,), [*segments, Segment(20, lora(9, 24, (64,)))]).check_adapted(native, reference)
