"""The segment tables, which tell the LoRA kernels and the norms each row's adapter.

A segment is a run of rows with one adapter, up to one tile. Chunks of a few tokens (decodes and drafts) are
in the decode table, and longer ones in the prefill table. So a row's kernels don't depend on its neighbours.

    segment: first row, rows, the adapter's address, its site count, share, shares
    owner:   for each row, the address and the site count if its adapter has gains, shifts or experts

While the table has room, a segment is listed `shares` times, which occupies programs that would be idle. Each
of these entries shrinks a share of the rank and, in decode, expands a share of the rows. Zeros are padding.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from lorikeet_kernels.gpu.adapters import PackedAdapter
from lorikeet_kernels.interface import NO_SITE

SEGMENT_FIELDS, OWNER_FIELDS = 6, 2
DECODE_ROWS, PREFILL_ROWS = 16, 64  # in a tile; tensor cores take no fewer than 16
RANK_TILE = 16
# The entries that run side by side. With their splits or their columns, they occupy a large GPU.
CONCURRENT_SEGMENTS = 32
_RANK_SHARES = 8  # at most
# The mean ranks that a graph has room for. A replaced embedding or head has the model's width as its rank.
RANK_PER_SEQUENCE, RANK_PER_ROW = 4096, 1024
EXPERT_RANK = 512  # the highest that a graph has room for, counting the gate and up together


@dataclass(frozen=True)
class Capacity:
    """What the segment tables of one CUDA graph must hold."""

    rows: int
    sequences: int
    adapters: bool
    decode: bool  # whether every chunk is one token
    # The sites that the graph runs on these rows, which its capture fills in. A head runs on few rows.
    sites: set[int] = field(default_factory=set, compare=False)

    def entries(self, tile_rows: int) -> int:
        segments, shared = self.sequences, min(self.rows * _RANK_SHARES, self.sequences * DECODE_ROWS)
        if tile_rows == PREFILL_ROWS:
            chunks = 0 if self.decode else min(self.sequences, self.rows // (DECODE_ROWS + 1))
            segments = chunks and chunks + (self.rows - chunks) // PREFILL_ROWS
            shared = segments * _RANK_SHARES
        return max(segments, min(shared, CONCURRENT_SEGMENTS))

    def shrunk_size(self, tile_rows: int) -> int:
        """The largest sum of rows times rank, at any site."""
        if tile_rows == PREFILL_ROWS:
            return self.rows * max(RANK_PER_ROW, RANK_PER_SEQUENCE * self.sequences // self.rows)
        return max(self.sequences, min(self.rows, DECODE_ROWS)) * RANK_PER_SEQUENCE

    def reserve(self, tile_rows: int, site: int) -> int:
        self.sites.add(site)
        return self.shrunk_size(tile_rows)


@dataclass(frozen=True, eq=False)
class SegmentTable:
    tile_rows: int
    entries: Tensor  # [entries, SEGMENT_FIELDS]
    shrunk_size: Callable[[int], int]  # for a site: at least the sum of rows times rank


@dataclass(frozen=True)
class Segments:
    tables: list[SegmentTable]  # only those that may have entries
    owners: Tensor
    sites: frozenset[int] | None  # the sites that an adapter changes; None if that could be any
    expert_rank: int  # at least the highest at any expert

    def may_change(self, site: int) -> bool:
        return site != NO_SITE and (self.sites is None or site in self.sites)


class _TableBuilder:
    def __init__(self, tile_rows: int) -> None:
        self.tile_rows = tile_rows
        self.rows: Counter[PackedAdapter] = Counter()
        self._segments: list[tuple[int, int, PackedAdapter]] = []  # first row, end, adapter

    def add(self, first: int, end: int, adapter: PackedAdapter) -> None:
        self.rows[adapter] += end - first
        if self._segments and self._segments[-1][1:] == (first, adapter):
            first = self._segments.pop()[0]
        for start in range(first, end, self.tile_rows):
            self._segments.append((start, min(start + self.tile_rows, end), adapter))

    def entries(self) -> "array[int]":
        entries = array("q")
        room = CONCURRENT_SEGMENTS // max(len(self._segments), 1)
        for first, end, adapter in self._segments:
            shares = 1
            if room > 1:
                rank_shares = min(-(-adapter.highest_rank // RANK_TILE), _RANK_SHARES)
                shares = min(room, max(rank_shares, end - first if self.tile_rows == DECODE_ROWS else 1))
            for share in range(shares):
                entries.extend(
                    (first, end - first, adapter.data.data_ptr(), len(adapter.ranks), share, shares)
                )
        return entries

    def shrunk_size(self, site: int) -> int:
        return sum(rows * each.ranks[site] for each, rows in self.rows.items() if site < len(each.ranks))

    def fits(self, capacity: Capacity) -> bool:
        room = capacity.shrunk_size(self.tile_rows)
        if sum(rows * adapter.highest_rank for adapter, rows in self.rows.items()) <= room:
            return True  # the usual case, without a look at each site
        # The interpreter runs nothing at a capture, so a graph has no known sites before its first replay.
        return bool(capacity.sites) and all(self.shrunk_size(site) <= room for site in capacity.sites)


class SegmentBuilder:
    """Builds the segment tables on the host, by grouping consecutive rows that have the same adapter."""

    def __init__(self) -> None:
        self._tables = {"decode": _TableBuilder(DECODE_ROWS), "prefill": _TableBuilder(PREFILL_ROWS)}
        self._rows = 0
        self._owned: list[tuple[int, int, PackedAdapter]] = []
        self._expert_rank = 0
        self.has_adapters = False

    def add(self, count: int, adapter: PackedAdapter | None) -> None:
        if adapter and count:
            self.has_adapters = True
            table = self._tables["decode" if count <= DECODE_ROWS else "prefill"]
            table.add(self._rows, self._rows + count, adapter)
            if adapter.has_vectors or adapter.expert_rank:
                self._expert_rank = max(self._expert_rank, adapter.expert_rank)
                self._owned.append((self._rows, count, adapter))
        self._rows += count

    def tables(self) -> "dict[str, array[int]]":
        owners = array("q", bytes(8 * OWNER_FIELDS * self._rows))
        for first, count, adapter in self._owned:
            entries = array("q", (adapter.data.data_ptr(), len(adapter.ranks))) * count
            owners[first * OWNER_FIELDS : (first + count) * OWNER_FIELDS] = entries
        return {"owners": owners} | {name: table.entries() for name, table in self._tables.items()}

    @staticmethod
    def lengths(capacity: Capacity) -> dict[str, int]:
        """The length of each of `tables` in a graph."""
        return {
            "owners": capacity.rows * OWNER_FIELDS,
            "decode": capacity.entries(DECODE_ROWS) * SEGMENT_FIELDS,
            "prefill": capacity.entries(PREFILL_ROWS) * SEGMENT_FIELDS,
        }

    def fits(self, capacity: Capacity) -> bool:
        """Whether a graph has the kernels and the scratch for these adapters. The caller counts the rows."""
        if not capacity.adapters:
            return not self.has_adapters
        return self._expert_rank <= EXPERT_RANK and all(
            table.fits(capacity) for table in self._tables.values()
        )

    def describe(self, views: Mapping[str, Tensor], capacity: Capacity | None) -> Segments:
        """Describe the device's copy of `tables`. For a graph, the result depends only on its capacity."""
        tables = [
            SegmentTable(
                table.tile_rows,
                views[name].view(-1, SEGMENT_FIELDS),
                partial(capacity.reserve, table.tile_rows) if capacity else table.shrunk_size,
            )
            for name, table in self._tables.items()
            if len(views[name])
        ]
        if capacity and capacity.adapters:
            return Segments(tables, views["owners"], None, EXPERT_RANK)
        adapters = [] if capacity else [each for table in self._tables.values() for each in table.rows]
        sites = frozenset[int]().union(*(each.sites for each in adapters))
        return Segments(tables, views["owners"], sites, self._expert_rank)
