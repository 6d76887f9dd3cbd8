"""Batch metadata: all that the kernels know of a step, as int64 tables that reach the device in one copy.

A query tile is: first row, tokens, position of the first, and where its sequence starts in the block table.
A sequence, for the recurrent ops, is: first row, tokens, the slot to read or -1, and the range of its state
writes, which are pairs as in Chunk. Zeros are padding in both. segments.py describes the adapters' tables.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.persistent import BlockTables
from lorikeet_kernels.gpu.segments import Capacity, SegmentBuilder, Segments
from lorikeet_kernels.interface import Chunk
from lorikeet_kernels.kv_cache import BLOCK_SIZE

QUERY_TILE_FIELDS, QUERY_TILE_TOKENS = 4, 64
SEQUENCE_FIELDS = 5
_INPUT, _OUTPUT = "input.", "output."  # prefixes for the names of the two sets of segment tables
_WINDOW = "window."  # the prefix for the tables that follow from Chunk.window_blocks


@dataclass(frozen=True)
class BatchMetadata:
    tokens: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    slots: Tensor  # -1 for a row of padding
    output_rows: Tensor
    decodes: Tensor  # query tiles of one token
    prefills: Tensor  # query tiles of longer chunks
    decode_count: Tensor  # one number: how many of the tiles aren't padding
    prefill_count: Tensor
    sequences: Tensor
    state_writes: Tensor
    segments: Segments
    output_segments: Segments  # for the rows that keep_outputs keeps
    block_table: Tensor
    window_tables: Mapping[str, Tensor]  # the slots, decodes and prefills of layers with a sliding window
    # flash-attn's cu_seqlens and max_seqlen, if every prefill chunk starts its sequence. None in a graph.
    fresh_prefills: tuple[Tensor, int] | None

    def for_windows(self) -> "BatchMetadata":
        own = self.window_tables
        return replace(self, slots=own["slots"], decodes=own["decodes"], prefills=own["prefills"])


@dataclass(frozen=True)
class GraphBucket:
    """The fixed sizes of one CUDA graph's metadata."""

    rows: int
    sequences: int  # also the most rows of logits
    adapters: bool
    decode: bool  # whether it lacks the kernels for chunks of several tokens

    @cached_property
    def inputs(self) -> Capacity:
        return Capacity(self.rows, self.sequences, self.adapters, self.decode)

    @cached_property
    def outputs(self) -> Capacity:
        return Capacity(self.sequences, self.sequences, self.adapters, self.decode)

    @cached_property
    def lengths(self) -> dict[str, int]:
        # A chunk's first tile takes at least two rows, and only a full tile is followed by another.
        chunks = 0 if self.decode else min(self.sequences, self.rows // 2)
        prefills = chunks and chunks + (self.rows - chunks) // QUERY_TILE_TOKENS
        paged = {
            "slots": self.rows,
            "decodes": self.sequences * QUERY_TILE_FIELDS,
            "prefills": prefills * QUERY_TILE_FIELDS,
        }
        return {
            **dict.fromkeys(("tokens", "positions", "rotary_lengths"), self.rows),
            "output_rows": self.sequences,
            **{prefix + name: size for prefix in ("", _WINDOW) for name, size in paged.items()},
            "starts": self.sequences + 1,
            "sequences": self.sequences * SEQUENCE_FIELDS,
            "state_writes": 2 * (self.rows + self.sequences),  # one for each draft token, and a snapshot
            **{_INPUT + name: size for name, size in SegmentBuilder.lengths(self.inputs).items()},
            **{_OUTPUT + name: size for name, size in SegmentBuilder.lengths(self.outputs).items()},
        }


class HostBatch:
    """A batch's metadata on the host. Given a bucket, it is laid out where that bucket's graph reads it."""

    def __init__(self, chunks: Sequence[Chunk], block_tables: BlockTables) -> None:
        tokens, positions, rotary_lengths, output_rows, starts = (array("q") for _ in range(5))
        sequences, state_writes = array("q"), array("q")
        block_indices, block_ids, fed_rows, sampled_rows = (array("q") for _ in range(4))
        self._block_tables = block_tables
        self._segments, self._output_segments = SegmentBuilder(), SegmentBuilder()
        longest, fresh = 0, True
        for chunk in chunks:
            row, count = len(tokens), len(chunk.tokens)
            tokens.extend(chunk.tokens)
            if count and chunk.tokens[-1] < 0:
                fed_rows.append(row + count - 1)
                sampled_rows.append(~chunk.tokens[-1])
            positions.extend(range(chunk.position, chunk.position + count))
            rotary_lengths.extend([chunk.rotary_length] * count)
            output_rows.extend(range(row + count - chunk.outputs, row + count))
            starts.append(row)
            slot, written = chunk.state_slot if chunk.position else -1, len(state_writes) // 2
            sequences.extend((row, count, slot, written, written + len(chunk.state_writes)))
            for write in chunk.state_writes:
                state_writes.extend(write)
            self._segments.add(count, chunk.adapter)
            self._output_segments.add(chunk.outputs, chunk.adapter)
            if count != 1:
                longest, fresh = max(longest, count), fresh and chunk.position == 0
        starts.append(len(tokens))
        place = partial(block_tables.place, indices=block_indices, values=block_ids)
        paged = windowed = _paged_tables(chunks, [chunk.blocks for chunk in chunks], place)
        if any(chunk.window_blocks for chunk in chunks):
            windowed = _paged_tables(chunks, [each.window_blocks or each.blocks for each in chunks], place)
        decodes, prefills = paged["decodes"], paged["prefills"]

        self.tokens, self.rows, self.outputs = tokens, len(tokens), len(output_rows)
        self.longest_fresh_prompt = longest if fresh else 0  # 0 if any prompt continues from the cache
        self._sequences, self._is_decode = max(len(chunks), self.outputs), not prefills
        self._tables = {
            "tokens": tokens,
            "positions": positions,
            "rotary_lengths": rotary_lengths,
            "output_rows": output_rows,
            **paged,
            **{_WINDOW + name: table for name, table in windowed.items()},
            "decode_count": array("q", [len(decodes) // QUERY_TILE_FIELDS]),
            "prefill_count": array("q", [len(prefills) // QUERY_TILE_FIELDS]),
            "starts": starts,
            "sequences": sequences,
            "state_writes": state_writes,
            **{_INPUT + name: table for name, table in self._segments.tables().items()},
            **{_OUTPUT + name: table for name, table in self._output_segments.tables().items()},
            # These come last, since their lengths vary even in a bucket. Only `send` reads them.
            "block_indices": block_indices,
            "block_ids": block_ids,
            "fed_rows": fed_rows,
            "sampled_rows": sampled_rows,
        }

    def fits(self, bucket: GraphBucket) -> bool:
        return (
            self.rows <= bucket.rows
            and self._is_decode == bucket.decode
            and self._sequences <= bucket.sequences
            and len(self._tables["state_writes"]) <= bucket.lengths["state_writes"]
            and self._segments.fits(bucket.inputs)
            and self._output_segments.fits(bucket.outputs)
        )

    def length(self, bucket: GraphBucket | None = None) -> int:
        return int(self._offsets(bucket)["sampled_rows"].stop)

    def send(
        self, device: Device, flat: Tensor, bucket: GraphBucket | None = None, sampled: Tensor | None = None
    ) -> None:
        """Enqueue the copy to `flat`, the writes of new blocks, and the filling in of `sampled` tokens."""
        offsets = self._offsets(bucket)
        values = np.zeros(offsets["sampled_rows"].stop, np.int64)
        values[offsets["slots"]] = values[offsets[_WINDOW + "slots"]] = -1
        for name, table in self._tables.items():
            if table:
                values[offsets[name]][: len(table)] = np.frombuffer(table, np.int64)
        device.send(values, flat[: len(values)])
        if self._tables["block_ids"]:
            indices, ids = flat[offsets["block_indices"]], flat[offsets["block_ids"]]
            self._block_tables.tensor.index_copy_(0, indices, ids)
        if self._tables["fed_rows"]:
            assert sampled is not None
            fed = sampled.index_select(0, flat[offsets["sampled_rows"]])
            flat[offsets["tokens"]].index_copy_(0, flat[offsets["fed_rows"]], fed)

    def views(self, flat: Tensor, bucket: GraphBucket | None = None) -> BatchMetadata:
        """Views on what `send` wrote to `flat`. Given a bucket, they are the same for every batch."""
        view = {name: flat[place] for name, place in self._offsets(bucket).items()}
        for name in ("decodes", "prefills", _WINDOW + "decodes", _WINDOW + "prefills"):
            view[name] = view[name].view(-1, QUERY_TILE_FIELDS)
        longest = 0 if bucket else self.longest_fresh_prompt
        inputs, outputs = (bucket.inputs, bucket.outputs) if bucket else (None, None)
        return BatchMetadata(
            tokens=view["tokens"],
            positions=view["positions"],
            rotary_lengths=view["rotary_lengths"],
            slots=view["slots"],
            output_rows=view["output_rows"],
            decodes=view["decodes"],
            prefills=view["prefills"],
            decode_count=view["decode_count"],
            prefill_count=view["prefill_count"],
            sequences=view["sequences"].view(-1, SEQUENCE_FIELDS),
            state_writes=view["state_writes"],
            segments=self._segments.describe(_under(_INPUT, view), inputs),
            output_segments=self._output_segments.describe(_under(_OUTPUT, view), outputs),
            block_table=self._block_tables.tensor,
            window_tables=_under(_WINDOW, view),
            fresh_prefills=(view["starts"], longest) if longest else None,
        )

    def _offsets(self, bucket: GraphBucket | None) -> dict[str, slice]:
        fixed = bucket.lengths if bucket else {}
        offsets, start = {}, 0
        for name, table in self._tables.items():
            length = fixed.get(name, len(table))
            offsets[name] = slice(start, start + length)
            # Triton would compile again for a pointer that isn't 16-byte aligned.
            start += length + length % 2
        return offsets


def _paged_tables(
    chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], place: Callable[[Sequence[int]], int]
) -> dict[str, "array[int]"]:
    """Each token's slot in the KV cache, and the query tiles, given a block table for each chunk."""
    slots, decodes, prefills = (array("q") for _ in range(3))
    row = 0
    for chunk, blocks in zip(chunks, tables, strict=True):
        count, position, first_block = len(chunk.tokens), chunk.position, 0
        if blocks:
            first_block, span = place(blocks), range(position, position + count)
            slots.extend([blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in span])
        if count == 1:
            decodes.extend((row, 1, position, first_block))
        else:
            for at in range(0, count, QUERY_TILE_TOKENS):
                prefills.extend((row + at, min(QUERY_TILE_TOKENS, count - at), position + at, first_block))
        row += count
    return {"slots": slots, "decodes": decodes, "prefills": prefills}


def _under(prefix: str, views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): view for name, view in views.items() if name.startswith(prefix)}
