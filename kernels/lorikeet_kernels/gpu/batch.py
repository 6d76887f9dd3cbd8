"""A step as tables of int64, which reach the device in one copy and are all that the kernels know of it.

    piece:    first row, tokens, position of the first, where its sequence's blocks start in `blocks`
    segment:  first row, rows, offset and row stride of its shrunk rows, adapter's address, its table's length
    owner:    for each row, those last two if its adapter has gains or shifts; norms look there

Entries of zeros are padding.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.gpu.adapters import Adapter
from lorikeet_kernels.interface import NO_SITE, Chunk

BLOCK_SIZE = 16
PIECE_FIELDS, PIECE_TOKENS = 4, 64
SEGMENT_FIELDS, SEGMENT_ROWS = 6, 32
OWNER_FIELDS = 2


@dataclass(frozen=True)
class Segments:
    table: Tensor
    owners: Tensor
    shrunk_size: int  # the sum of rows times rank
    highest_rank: int
    sites: frozenset[int] | None  # those that an adapter changes; None if that could be any

    def may_change(self, site: int) -> bool:
        return site != NO_SITE and (self.sites is None or site in self.sites)


@dataclass(frozen=True)
class Tables:
    tokens: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    slots: Tensor  # -1 for a row of padding
    output_rows: Tensor
    singles: Tensor  # pieces of one token
    prompts: Tensor  # pieces of longer chunks
    segments: Segments
    output_segments: Segments  # for the rows that keep_outputs keeps
    blocks: Tensor
    # If every longer chunk starts its sequence: each chunk's first row and the end, and the longest chunk.
    whole_prompts: tuple[Tensor, int] | None


@dataclass
class _Runs:
    """Cuts rows into segments as they come."""

    entries: "array[int]" = field(default_factory=lambda: array("q"))
    adapters: set[Adapter] = field(default_factory=set)
    rows: int = 0
    shrunk_size: int = 0
    _last: Adapter | None = None
    _owned: list[tuple[int, int, Adapter]] = field(default_factory=list)

    def owners(self) -> "array[int]":
        owners = array("q", bytes(8 * OWNER_FIELDS * self.rows))
        for first, count, adapter in self._owned:
            entries = array("q", (adapter.data.data_ptr(), adapter.table_length)) * count
            owners[first * OWNER_FIELDS : (first + count) * OWNER_FIELDS] = entries
        return owners

    def add(self, count: int, adapter: Adapter | None) -> None:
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
class Room:
    """The fixed sizes that a graph's tables have, whatever step they hold. Every chunk is one token."""

    rows: int
    adapters: bool
    shrunk_size: int
    length: int  # of the buffer; the blocks take what the other tables leave


class Plan:
    """The tables on the host. With a `room`, they lie where its graph looks for them."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        names = ("tokens", "positions", "slots", "output_rows", "singles", "prompts", "starts", "blocks")
        tokens, positions, slots, output_rows, singles, prompts, starts, blocks = (array("q") for _ in names)
        rotary_lengths = array("q")
        self._runs, self._output_runs = _Runs(), _Runs()
        self._longest, self._whole_prompts = 1, True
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
            self._runs.add(count, chunk.adapter)
            self._output_runs.add(chunk.outputs, chunk.adapter)
            if count == 1:
                singles.extend((row, 1, chunk.position, first_block))
                continue
            self._longest = max(self._longest, count)
            self._whole_prompts &= chunk.position == 0
            for at in range(0, count, PIECE_TOKENS):
                prompts.extend((row + at, min(PIECE_TOKENS, count - at), chunk.position + at, first_block))
        starts.append(len(tokens))

        self.rows, self.outputs = len(tokens), len(output_rows)
        self.is_decode, self.has_adapters = not prompts, bool(self._runs.adapters)
        self._tables = {
            "tokens": tokens,
            "positions": positions,
            "rotary_lengths": rotary_lengths,
            "slots": slots,
            "output_rows": output_rows,
            "singles": singles,
            "prompts": prompts,
            "starts": starts,
            "segments": self._runs.entries,
            "output_segments": self._output_runs.entries,
            "owners": self._runs.owners(),
            "output_owners": self._output_runs.owners(),
            "blocks": blocks,  # last, since only a graph's other tables have a fixed length
        }

    def fits(self, room: Room) -> bool:
        return (
            self.is_decode
            and self.rows <= room.rows
            and self.has_adapters <= room.adapters
            and self._runs.shrunk_size <= room.shrunk_size
            and self._places(room)["blocks"].stop <= room.length
        )

    def flatten(self, room: Room | None = None) -> NDArray[np.int64]:
        places = self._places(room)
        flat = np.zeros(places["blocks"].stop, np.int64)
        flat[places["slots"]] = -1
        for name, table in self._tables.items():
            flat[places[name].start : places[name].start + len(table)] = np.frombuffer(table, np.int64)
        return flat

    def views(self, flat: Tensor, room: Room | None = None) -> Tables:
        """The tables in the device's copy of `flatten`. With a `room`, they depend on nothing else."""
        places = self._places(room)
        view = {name: flat[place] for name, place in places.items()}

        def segments(runs: _Runs, table: Tensor, owners: Tensor) -> Segments:
            if room is None:
                return runs.describe(table, owners)
            sites = None if room.adapters else frozenset[int]()
            return Segments(table.view(-1, SEGMENT_FIELDS), owners, room.shrunk_size, room.shrunk_size, sites)

        return Tables(
            tokens=view["tokens"],
            positions=view["positions"],
            rotary_lengths=view["rotary_lengths"],
            slots=view["slots"],
            output_rows=view["output_rows"],
            singles=view["singles"].view(-1, PIECE_FIELDS),
            prompts=view["prompts"].view(-1, PIECE_FIELDS),
            segments=segments(self._runs, view["segments"], view["owners"]),
            output_segments=segments(self._output_runs, view["output_segments"], view["output_owners"]),
            blocks=flat[places["blocks"].start :],
            whole_prompts=(view["starts"], self._longest)
            if self._whole_prompts and not self.is_decode
            else None,
        )

    def _places(self, room: Room | None) -> dict[str, slice]:
        lengths = {name: len(table) for name, table in self._tables.items()}
        if room is not None:
            lengths |= dict.fromkeys(
                ("tokens", "positions", "rotary_lengths", "slots", "output_rows"), room.rows
            )
            lengths |= dict.fromkeys(("segments", "output_segments"), room.rows * SEGMENT_FIELDS)
            lengths |= dict.fromkeys(("owners", "output_owners"), room.rows * OWNER_FIELDS)
            lengths |= {"singles": room.rows * PIECE_FIELDS, "starts": room.rows + 1}
        places, start = {}, 0
        for name, length in lengths.items():
            places[name] = slice(start, start + length)
            # Triton would compile again for a pointer that isn't 16-byte aligned.
            start += length + length % 2
        return places
