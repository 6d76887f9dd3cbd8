"""Rotary, the KV write and paged attention against the reference."""

import pytest
import torch

from lorikeet_kernels.gpu.kernels import attention
from tests.kernels.test_attention import (  # noqa: F401
    test_a_head_of_512,
    test_a_layer_that_shares_a_cache_reads_it_and_writes_nothing,
    test_a_quantized_cache_spreads_the_outliers_of_keys,
    test_blocks_behind_the_window_may_pass_to_a_poisoned_sequence,
    test_capped_scores,
    test_only_layers_with_a_window_use_the_window_s_block_table,
)
from tests.support.attention_cases import Case
from tests.support.kernel_rig import assert_same_bits

# Prompts of one and of two pieces, a chunk after earlier ones, and single tokens beside each.
MIXED = [[70, 1, 16], [1, 20, 1]]


@pytest.mark.parametrize(("size", "pairs"), [(7, 2), (64, 32), (80, 16), (96, 48), (128, 48), (256, 128)])
def test_head_sizes_and_partial_rotary(native, reference, size, pairs):
    Case(MIXED, size=size, pairs=pairs, kv_heads=1, group=1).check(native, reference)


@pytest.mark.parametrize(("kv_heads", "group"), [(3, 1), (2, 3), (1, 17)])
def test_grouped_queries(native, reference, kv_heads, group):
    Case([[18, 1], [1, 0]], kv_heads=kv_heads, group=group).check(native, reference)


@pytest.mark.parametrize("window", [1, 5, 17, 64])
def test_windows(native, reference, window):
    Case(MIXED, window=window, kv_heads=1, group=1).check(native, reference)


@pytest.mark.parametrize("window", [None, 300])
def test_a_long_context_is_split_along_the_keys(native, reference, window):
    Case([[511, 2], [1, 0], [1, 1]], size=16, kv_heads=1, group=1, window=window).check(native, reference)


def test_a_sink_counts_once_among_the_splits(native, reference):
    case = Case([[257], [1]], size=16, kv_heads=1, sinks=True)
    case.sink_logits += 3  # to weigh about as much as all the keys
    case.check(native, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16], scope="module")
def test_a_quantized_cache(native, reference):
    Case([[18, 1], [1, 0]], size=96, pairs=32, quantized=True, shared=True).check(native, reference)


def test_scores_too_large_for_a_plain_exponential(native, reference):
    Case([[257], [1]], size=16, kv_heads=1, group=1, sharpness=40).check(native, reference)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("quantized", [False, True])
def test_nan_in_a_reused_block_or_in_a_neighbour_changes_no_bit(native, quantized):
    case = Case([[20, 1], [1, 7]], size=22, kv_heads=1, group=1, quantized=quantized)
    clean, cache, first = case.run(native), case.make_cache(native), case.lengths[0]
    (cache.scales if quantized else cache.heads).fill_(torch.nan)
    assert_same_bits(case.run(native, cache), clean)
    case.k[3] = torch.nan
    poisoned = case.run(native)
    assert poisoned[3:first].isnan().all()
    assert_same_bits(poisoned[first:], clean[first:])


def test_more_query_tiles_than_the_grid_has_programs(native, reference, monkeypatch):
    monkeypatch.setattr(attention, "_PROGRAMS", 2)
    Case([[3, 1, 70, 1, 2, 1], [1] * 6], size=16, kv_heads=1, group=1).check(native, reference)


def test_a_head_is_padded_no_further_than_its_two_pieces_need():
    pieces = {size: attention.head_pieces(size) for size in (7, 32, 48, 80, 96, 112, 128, 192)}
    assert pieces == {
        7: (16, 0),
        32: (32, 0),
        48: (32, 16),
        80: (64, 16),
        96: (64, 32),
        112: (128, 0),
        128: (128, 0),
        192: (128, 64),
    }
