"""The segment tables, which tell the LoRA kernels and the norms each row's adapter.

    segment: first row, rows, offset and row stride of its shrunk rows, adapter's address, its site count
    owner:   for each row, those last two if its adapter has gains or shifts, which norms look up

An entry of zeros is padding.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from lorikeet_kernels.gpu.adapters import PackedAdapter
from lorikeet_kernels.interface import NO_SITE

SEGMENT_FIELDS, SEGMENT_ROWS = 6, 32
OWNER_FIELDS = 2
# The mean ranks that a graph has room for. A replaced embedding or head has the model's width as its rank.
RANK_PER_SEQUENCE, RANK_PER_ROW = 4096, 1024


@dataclass(frozen=True)
class Capacity:
    """What the segment tables of one CUDA graph must hold."""

    rows: int
    sequences: int
    adapters: bool
    decode: bool  # whether every chunk is one token

    @property
    def shrunk_size(self) -> int:
        return max(self.sequences * RANK_PER_SEQUENCE, self.rows * RANK_PER_ROW)


@dataclass(frozen=True)
class Segments:
    table: Tensor
    owners: Tensor
    shrunk_size: int  # the sum of rows times rank
    highest_rank: int
    sites: frozenset[int] | None  # the sites that an adapter changes; None if that could be any

    def may_change(self, site: int) -> bool:
        return site != NO_SITE and (self.sites is None or site in self.sites)


@dataclass
class SegmentBuilder:
    """Builds the segment tables on the host, by grouping consecutive rows that have the same adapter."""

    _entries: "array[int]" = field(default_factory=lambda: array("q"))
    _adapters: set[PackedAdapter] = field(default_factory=set)
    _rows: int = 0
    _shrunk_size: int = 0
    _last: PackedAdapter | None = None
    _owned: list[tuple[int, int, PackedAdapter]] = field(default_factory=list)

    @property
    def has_adapters(self) -> bool:
        return bool(self._adapters)

    def add(self, count: int, adapter: PackedAdapter | None) -> None:
        if adapter and adapter.has_vectors:
            self._owned.append((self._rows, count, adapter))
        while count and adapter:
            if adapter is not self._last or self._entries[1 - SEGMENT_FIELDS] == SEGMENT_ROWS:
                place = (adapter.highest_rank, adapter.data.data_ptr(), adapter.table_length)
                self._entries.extend((self._rows, 0, self._shrunk_size, *place))
                self._adapters.add(adapter)
                self._last = adapter
            added = min(count, SEGMENT_ROWS - self._entries[1 - SEGMENT_FIELDS])
            self._entries[1 - SEGMENT_FIELDS] += added
            self._shrunk_size += added * adapter.highest_rank
            self._rows += added
            count -= added
        if count:
            self._rows += count
            self._last = None

    def tables(self) -> "dict[str, array[int]]":
        owners = array("q", bytes(8 * OWNER_FIELDS * self._rows))
        for first, count, adapter in self._owned:
            entries = array("q", (adapter.data.data_ptr(), adapter.table_length)) * count
            owners[first * OWNER_FIELDS : (first + count) * OWNER_FIELDS] = entries
        return {"segments": self._entries, "owners": owners}

    @staticmethod
    def lengths(capacity: Capacity) -> dict[str, int]:
        """The length of each of `tables` in a graph."""
        segments = capacity.sequences + (capacity.rows - capacity.sequences) // SEGMENT_ROWS
        return {"segments": segments * SEGMENT_FIELDS, "owners": capacity.rows * OWNER_FIELDS}

    def fits(self, capacity: Capacity) -> bool:
        """Whether a graph has the kernels and the scratch for these adapters. The caller counts the rows."""
        return self.has_adapters <= capacity.adapters and self._shrunk_size <= capacity.shrunk_size

    def describe(self, views: Mapping[str, Tensor], capacity: Capacity | None) -> Segments:
        """Describe the device's copy of `tables`. For a graph, the result depends only on its capacity."""
        table, owners = views["segments"].view(-1, SEGMENT_FIELDS), views["owners"]
        if capacity:
            sites = None if capacity.adapters else frozenset[int]()
            return Segments(table, owners, capacity.shrunk_size, capacity.shrunk_size, sites)
        highest_rank = max((adapter.highest_rank for adapter in self._adapters), default=0)
        sites = frozenset[int]().union(*(adapter.sites for adapter in self._adapters))
        return Segments(table, owners, self._shrunk_size, highest_rank, sites)
