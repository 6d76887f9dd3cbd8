"""The segment tables on the host: what they hold, and the room that a graph has for them."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from lorikeet_kernels.gpu.adapters import PackedAdapter
from lorikeet_kernels.gpu.segments import SEGMENT_FIELDS, Capacity, SegmentBuilder


def adapter(*ranks):
    sites = frozenset(site for site, rank in enumerate(ranks) if rank)
    return PackedAdapter(torch.zeros(1), sites, ranks, max(ranks), expert_rank=0, has_vectors=False)


def build(chunks):
    builder = SegmentBuilder()
    for count, each in chunks:
        builder.add(count, each)
    return builder


def describe(builder, capacity):
    lengths = SegmentBuilder.lengths(capacity) if capacity else {}
    views = {name: torch.zeros(lengths.get(name, len(table))) for name, table in builder.tables().items()}
    return builder.describe(views, capacity)


ADAPTERS = [None, adapter(0), adapter(8), adapter(300)]


@given(st.lists(st.tuples(st.sampled_from([1, 1, 2, 16, 17, 65]), st.sampled_from(ADAPTERS)), min_size=1))
def test_any_batch_fits_its_tables_and_each_adapted_row_is_in_one_segment(chunks):
    owners = [each.data.data_ptr() if each else 0 for count, each in chunks for _ in range(count)]
    lengths = SegmentBuilder.lengths(Capacity(len(owners), len(chunks), True, len(owners) == len(chunks)))
    tables, found = build(chunks).tables(), [0] * len(owners)
    assert all(len(table) <= lengths[name] for name, table in tables.items())
    entries = tables["decode"] + tables["prefill"]
    for at in range(0, len(entries), SEGMENT_FIELDS):
        first, rows, address, _, share, _ = entries[at : at + SEGMENT_FIELDS]
        for row in range(first, first + rows * (share == 0)):
            found[row] += address
    assert found == owners


def test_a_replaced_head_enlarges_only_the_scratch_of_its_own_site():
    builder = build([(500, adapter(16, 3072))])
    (table,) = describe(builder, None).tables
    assert [table.shrunk_size(site) for site in range(3)] == [500 * 16, 500 * 3072, 0]

    capacity = Capacity(rows=512, sequences=4, adapters=True, decode=False)
    table = describe(SegmentBuilder(), capacity).tables[-1]
    table.shrunk_size(0)
    assert builder.fits(capacity)
    table.shrunk_size(1)
    assert not builder.fits(capacity)
