"""Paged attention against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.attention_cases import Case
from tests.support.kernel_rig import Rig, assert_same_bits, chunk

MIXED = [[70, 1, 16, 0], [1, 1, 1, 0], [1, 33, 1, 5], [60, 1, 0, 1], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([[1, 15, 16, 17, 63, 64, 65, 200]], id="prefill"),
        pytest.param([[1, 12, 60, 125]] + [[1, 1, 1, 1]] * 8, id="decode"),
        pytest.param([[7], [9], [16], [31], [2], [64], [50]], id="chunks"),
    ],
)
def test_phases(native, reference, steps):
    Case(steps).check(native, reference)


@pytest.mark.parametrize(
    ("size", "pairs"), [(6, 3), (7, 2), (64, 32), (64, 1), (80, 16), (96, 48), (128, 48), (256, 128)]
)
def test_head_sizes_and_partial_rotary(native, reference, size, pairs):
    Case(MIXED, size=size, pairs=pairs).check(native, reference)


def test_capped_scores(native, reference):
    Case([[20, 1], [1, 3]], kv_heads=1, sharpness=3, cap=2.0).check(native, reference)


def test_sinks(native, reference):
    Case([[20, 1], [1, 3]], sinks=True).check(native, reference)


def test_a_sink_takes_its_share_from_equal_keys(reference):
    case = Case([[5]], kv_heads=1, sinks=True)
    case.k[:], case.v[:] = 0, 1
    keys = torch.arange(1, 6)[:, None]
    expected = (keys / (keys + math.e**case.sink_logits)).repeat_interleave(case.size, dim=1)
    torch.testing.assert_close(case.run(reference), expected)


def test_a_layer_that_shares_a_cache_reads_it_and_writes_nothing(native):
    case = Case([[20, 1], [1, 3]], kv_heads=1)
    writing, case.shared = case.run(native), True
    assert_same_bits(case.run(native), writing)


def test_a_head_of_512(native, reference):
    Case([[18], [1]], size=512, kv_heads=1, group=1).check(native, reference)


def test_a_head_wider_than_a_panel(native, reference):
    Case([[20], [1]], size=1030, kv_heads=1).check(native, reference)


@pytest.mark.parametrize(("kv_heads", "group"), [(1, 1), (5, 1), (3, 3), (2, 7), (1, 50)])
def test_grouped_queries(native, reference, kv_heads, group):
    Case(MIXED, kv_heads=kv_heads, group=group).check(native, reference)


@pytest.mark.parametrize("window", [1, 5, 16, 17, 47, 64, 65, 132, 4096])
def test_windows(native, reference, window):
    Case(MIXED, window=window).check(native, reference)


def test_scores_too_large_for_a_plain_exponential(native, reference):
    Case(MIXED, sharpness=40).check(native, reference)


@settings(max_examples=15)
@given(
    steps=st.lists(st.lists(st.integers(1, 70), min_size=2, max_size=2), min_size=1, max_size=3),
    size=st.integers(8, 70),
    group=st.integers(1, 5),
    window=st.none() | st.integers(1, 100),
)
def test_any_shapes(native, reference, steps, size, group, window):
    torch.manual_seed(0)
    Case(steps, size=size, group=group, window=window).check(native, reference)


@pytest.mark.parametrize("leftover", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize(("window", "quantized"), [(None, False), (5, False), (5, True)])
def test_what_a_reused_block_held_changes_no_bit(native, leftover, window, quantized):
    case = Case(MIXED, size=22, window=window, quantized=quantized)
    cache = case.make_cache(native)
    case.fill(native, cache, leftover)
    assert_same_bits(case.run(native, cache), case.run(native))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [1, 3])
def test_blocks_behind_the_window_may_pass_to_a_poisoned_sequence(native, count):
    case = Case([[52], [count]], size=22, kv_heads=1, group=1, window=21)
    cache, (blocks,) = case.make_cache(native), case.blocks
    clean = case.run(native, cache)
    poison = case.compile(native, cache, *(torch.full_like(x, torch.nan) for x in (case.q, case.k, case.v)))
    poison([chunk(range(32), 0, blocks[:2])])  # the token at 52 sees the keys from 32 on
    step = case.compile(native, cache, case.q, case.k, case.v)
    assert_same_bits(step([chunk(range(52, 52 + count), 52, blocks)]), clean[52:])


def test_only_layers_with_a_window_use_the_window_s_block_table(native):
    for window, other in ((21, "blocks"), (None, "window_blocks")):
        case = Case([[18], [1]], size=22, kv_heads=1, group=1, window=window)
        step, (blocks,) = case.compile(native, case.make_cache(native), case.q, case.k, case.v), case.blocks
        tables = {"blocks": blocks, "window_blocks": blocks, other: [blocks[0]] * 2}
        step([chunk(range(18))._replace(**tables)])
        assert_same_bits(step([chunk([18], 18)._replace(**tables)]), case.run(native)[18:])


@pytest.mark.parametrize("quantized", [False, True])
def test_a_poisoned_sequence_spoils_no_other(native, quantized):
    case = Case(MIXED, size=22, quantized=quantized)
    clean, first = case.run(native), case.lengths[0]
    case.k[3] = case.v[40] = torch.nan
    poisoned = case.run(native)
    assert poisoned[3:first].isnan().all()
    assert_same_bits(poisoned[first:], clean[first:])


@pytest.mark.parametrize("quantized", [False, True])
def test_a_sequence_can_step_back_and_write_again(native, quantized):
    case = Case([[40]], quantized=quantized)
    case.k[:15] *= 9  # the rejected tokens would have set any scale that a block shared
    step = case.compile(native, case.make_cache(native), case.q, case.k, case.v)
    (blocks,) = case.blocks
    step([chunk([*range(21), *range(15)], 0, blocks)])
    assert_same_bits(step([chunk(range(21, 40), 21, blocks)]), case.run(native)[21:])


def test_several_splits(native, reference):
    case = Case([[1030], [1], [3]], size=16, kv_heads=1, sinks=True, sharpness=4)
    case.sink_logits += 9  # to weigh about as much as all the keys
    case.check(native, reference)


@pytest.mark.parametrize(("window", "quantized"), [(None, False), (530, False), (None, True)])
def test_threads_that_split_the_keys_give_the_bits_of_one_prefill(variant, dtype, window, quantized):
    case = Case(
        [[1100]], size=16, kv_heads=1, group=3, window=window, sharpness=6, sinks=True, quantized=quantized
    )
    whole = case.run(Rig.native(variant, dtype, threads=1))
    case.steps = [[511], [1], [1], [490], [16], [7], [1], [60], [1], [12]]
    assert_same_bits(case.run(Rig.native(variant, dtype, threads=3)), whole)


@pytest.mark.parametrize(("group", "size", "window"), [(1, 80, None), (2, 16, 20), (4, 64, None), (5, 22, 9)])
@pytest.mark.parametrize(("quantized", "value_size"), [(False, 1), (False, 1e-37), (True, 1)])
def test_a_decode_has_the_bits_of_a_prefill(native, group, size, window, quantized, value_size):
    """With AMX, up to four query heads bypass the tiles. Tiny values give denormal sums."""
    case = Case([[150]], size=size, pairs=8, kv_heads=1, group=group, window=window, quantized=quantized)
    case.v *= value_size
    whole = case.run(native)
    case.steps = [[1], [1], [14], [1], [15], [1], [94], [1], [1], [18], [2], [1]]
    # A sum that is flushed to zero takes its sign from hidden keys too. Adding 0 drops that sign.
    assert_same_bits(case.run(native) + 0, whole + 0)


@pytest.mark.parametrize(("size", "pairs"), [(22, 11), (80, 16), (96, 48), (128, 64)])
def test_a_quantized_cache(native, reference, size, pairs):
    Case([[37, 1], [1, 3]], size=size, pairs=pairs, window=20, quantized=True, shared=True).check(
        native, reference
    )


def test_a_quantized_cache_spreads_the_outliers_of_keys(native, reference):
    case = Case([[40], [1]], size=128, pairs=1, kv_heads=1)
    case.k[:, 5], case.q[:, 5::128] = 100, 0
    exact = case.run(reference)
    case.quantized = True
    # Unrotated, the keys' steps would be 100 / 127, and this error about 0.2.
    assert 1e-3 < (case.run(native) - exact).norm() / exact.norm() < 0.04
