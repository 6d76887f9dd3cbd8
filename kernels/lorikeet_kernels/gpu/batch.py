"""Batch metadata: all that the kernels know of a step, as int64 tables that reach the device in one copy.

    query tile: first row, tokens, position of the first, where its sequence starts in the block table
    segment:    first row, rows, offset and row stride of its shrunk rows, adapter's address, its site count
    owner:      for each row, those last two if its adapter has gains or shifts, which norms look up

An entry of zeros is padding.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.gpu.adapters import PackedAdapter
from lorikeet_kernels.interface import NO_SITE, Chunk

BLOCK_SIZE = 16
QUERY_TILE_FIELDS, QUERY_TILE_TOKENS = 4, 64
SEGMENT_FIELDS, SEGMENT_ROWS = 6, 32
OWNER_FIELDS = 2


@dataclass(frozen=True)
class Segments:
    table: Tensor
    owners: Tensor
    shrunk_size: int  # the sum of rows times rank
    highest_rank: int
    sites: frozenset[int] | None  # the sites that an adapter changes; None if that could be any

    def may_change(self, site: int) -> bool:
        return site != NO_SITE and (self.sites is None or site in self.sites)


@dataclass(frozen=True)
class BatchMetadata:
    tokens: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    slots: Tensor  # -1 for a row of padding
    output_rows: Tensor
    decodes: Tensor  # query tiles of one token
    prefills: Tensor  # query tiles of longer chunks
    segments: Segments
    output_segments: Segments  # for the rows that keep_outputs keeps
    block_table: Tensor
    # flash-attn's cu_seqlens and max_seqlen, if every prefill chunk starts its sequence.
    fresh_prefills: tuple[Tensor, int] | None


@dataclass
class _SegmentBuilder:
    """Builds the segment table, by grouping consecutive rows that have the same adapter."""

    entries: "array[int]" = field(default_factory=lambda: array("q"))
    adapters: set[PackedAdapter] = field(default_factory=set)
    rows: int = 0
    shrunk_size: int = 0
    _last: PackedAdapter | None = None
    _owned: list[tuple[int, int, PackedAdapter]] = field(default_factory=list)

    def owners(self) -> "array[int]":
        owners = array("q", bytes(8 * OWNER_FIELDS * self.rows))
        for first, count, adapter in self._owned:
            entries = array("q", (adapter.data.data_ptr(), adapter.table_length)) * count
            owners[first * OWNER_FIELDS : (first + count) * OWNER_FIELDS] = entries
        return owners

    def add(self, count: int, adapter: PackedAdapter | None) -> None:
        if adapter and adapter.has_vectors:
            self._owned.append((self.rows, count, adapter))
        while count and adapter:
            if adapter is not self._last or self.entries[1 - SEGMENT_FIELDS] == SEGMENT_ROWS:
                place = (
                    self.shrunk_size,
                    adapter.highest_rank,
                    adapter.data.data_ptr(),
                    adapter.table_length,
                )
                self.entries.extend((self.rows, 0, *place))
                self.adapters.add(adapter)
                self._last = adapter
            added = min(count, SEGMENT_ROWS - self.entries[1 - SEGMENT_FIELDS])
            self.entries[1 - SEGMENT_FIELDS] += added
            self.shrunk_size += added * adapter.highest_rank
            self.rows += added
            count -= added
        if count:
            self.rows += count
            self._last = None

    def describe(self, table: Tensor, owners: Tensor) -> Segments:
        return Segments(
            table.view(-1, SEGMENT_FIELDS),
            owners,
            self.shrunk_size,
            max((adapter.highest_rank for adapter in self.adapters), default=0),
            frozenset().union(*(adapter.sites for adapter in self.adapters)),
        )


@dataclass(frozen=True)
class GraphBucket:
    """The fixed sizes of one CUDA graph's metadata. It holds only decode rows."""

    rows: int
    adapters: bool
    shrunk_size: int
    length: int  # of the buffer; the block table takes what the other tables leave


class HostBatch:
    """A batch's metadata on the host. Given a bucket, it is laid out where that bucket's graph reads it."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        names = ("tokens", "positions", "slots", "output_rows", "decodes", "prefills", "starts", "blocks")
        tokens, positions, slots, output_rows, decodes, prefills, starts, blocks = (array("q") for _ in names)
        rotary_lengths = array("q")
        self._segments, self._output_segments = _SegmentBuilder(), _SegmentBuilder()
        self._longest, self._fresh_prefills = 1, True
        for chunk in chunks:
            row, count, first_block = len(tokens), len(chunk.tokens), len(blocks)
            span = range(chunk.position, chunk.position + count)
            tokens.extend(chunk.tokens)
            positions.extend(span)
            rotary_lengths.extend([chunk.rotary_length] * count)
            blocks.extend(chunk.blocks)
            if chunk.blocks:
                slots.extend([chunk.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in span])
            output_rows.extend(range(row + count - chunk.outputs, row + count))
            starts.append(row)
            self._segments.add(count, chunk.adapter)
            self._output_segments.add(chunk.outputs, chunk.adapter)
            if count == 1:
                decodes.extend((row, 1, chunk.position, first_block))
                continue
            self._longest = max(self._longest, count)
            self._fresh_prefills &= chunk.position == 0
            for at in range(0, count, QUERY_TILE_TOKENS):
                prefills.extend(
                    (row + at, min(QUERY_TILE_TOKENS, count - at), chunk.position + at, first_block)
                )
        starts.append(len(tokens))

        self.rows, self.outputs = len(tokens), len(output_rows)
        self.is_decode, self.has_adapters = not prefills, bool(self._segments.adapters)
        self._arrays = {
            "tokens": tokens,
            "positions": positions,
            "rotary_lengths": rotary_lengths,
            "slots": slots,
            "output_rows": output_rows,
            "decodes": decodes,
            "prefills": prefills,
            "starts": starts,
            "segments": self._segments.entries,
            "output_segments": self._output_segments.entries,
            "owners": self._segments.owners(),
            "output_owners": self._output_segments.owners(),
            "blocks": blocks,  # last, since only a graph's other tables have a fixed length
        }

    def fits(self, bucket: GraphBucket) -> bool:
        return (
            self.is_decode
            and self.rows <= bucket.rows
            and self.has_adapters <= bucket.adapters
            and self._segments.shrunk_size <= bucket.shrunk_size
            and self._offsets(bucket)["blocks"].stop <= bucket.length
        )

    def flatten(self, bucket: GraphBucket | None = None) -> NDArray[np.int64]:
        offsets = self._offsets(bucket)
        flat = np.zeros(offsets["blocks"].stop, np.int64)
        flat[offsets["slots"]] = -1
        for name, table in self._arrays.items():
            flat[offsets[name].start : offsets[name].start + len(table)] = np.frombuffer(table, np.int64)
        return flat

    def views(self, flat: Tensor, bucket: GraphBucket | None = None) -> BatchMetadata:
        """Views on the device's copy of `flatten`. Given a bucket, they are the same for every batch."""
        offsets = self._offsets(bucket)
        view = {name: flat[place] for name, place in offsets.items()}

        def segments(builder: _SegmentBuilder, table: Tensor, owners: Tensor) -> Segments:
            if bucket is None:
                return builder.describe(table, owners)
            sites = None if bucket.adapters else frozenset[int]()
            return Segments(
                table.view(-1, SEGMENT_FIELDS), owners, bucket.shrunk_size, bucket.shrunk_size, sites
            )

        return BatchMetadata(
            tokens=view["tokens"],
            positions=view["positions"],
            rotary_lengths=view["rotary_lengths"],
            slots=view["slots"],
            output_rows=view["output_rows"],
            decodes=view["decodes"].view(-1, QUERY_TILE_FIELDS),
            prefills=view["prefills"].view(-1, QUERY_TILE_FIELDS),
            segments=segments(self._segments, view["segments"], view["owners"]),
            output_segments=segments(self._output_segments, view["output_segments"], view["output_owners"]),
            block_table=flat[offsets["blocks"].start :],
            fresh_prefills=(view["starts"], self._longest)
            if self._fresh_prefills and not self.is_decode
            else None,
        )

    def _offsets(self, bucket: GraphBucket | None) -> dict[str, slice]:
        lengths = {name: len(table) for name, table in self._arrays.items()}
        if bucket is not None:
            lengths |= dict.fromkeys(
                ("tokens", "positions", "rotary_lengths", "slots", "output_rows"), bucket.rows
            )
            lengths |= dict.fromkeys(("segments", "output_segments"), bucket.rows * SEGMENT_FIELDS)
            lengths |= dict.fromkeys(("owners", "output_owners"), bucket.rows * OWNER_FIELDS)
            lengths |= {"decodes": bucket.rows * QUERY_TILE_FIELDS, "starts": bucket.rows + 1}
        offsets, start = {}, 0
        for name, length in lengths.items():
            offsets[name] = slice(start, start + length)
            # Triton would compile again for a pointer that isn't 16-byte aligned.
            start += length + length % 2
        return offsets
