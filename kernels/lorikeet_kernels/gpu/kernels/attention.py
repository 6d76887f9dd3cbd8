"""Paged flash attention: an online softmax over tiles of keys, with no score matrix.

One source serves both phases. In prefill, a program's queries are one head of many tokens. In decode
they are the heads that share a KV head, and several programs split the keys.

Triton's tiles have sides that are powers of two. So a head is read in two pieces, its front and its tail:
96 dimensions are 64 and 32, and not padded to 128.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.batch import QUERY_TILE_FIELDS, QUERY_TILE_TOKENS
from lorikeet_kernels.gpu.kernels.numerics import capped, dot, rounded
from lorikeet_kernels.gpu.kernels.tiles import Tile
from lorikeet_kernels.interface import Attention
from lorikeet_kernels.kv_cache import BLOCK_SIZE, KvCache

_BLOCK_SIZE, _QUERY_TILE_FIELDS = tl.constexpr(BLOCK_SIZE), tl.constexpr(QUERY_TILE_FIELDS)
_MIN_SPLIT_KEYS = tl.constexpr(256)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2
_MIN_SPLITS, _MAX_SPLITS = 2, 32
# Several for each multiprocessor. A graph's table of tiles is mostly padding, so programs loop over it.
_PROGRAMS = 4096
_MIN_TILE = 16  # tensor cores take nothing narrower
_KEY_TILE_BYTES = 16 << 10  # two stages of keys and values then fit in every GPU's shared memory
_SUMS_PER_PROGRAM = 64 * 128  # more would spill from the registers of 4 warps
_JOINED_HEADS, _JOINED_DIMS = tl.constexpr(16), tl.constexpr(128)


@dataclass(frozen=True)
class Context:
    """What one layer's queries attend to."""

    keys: Tensor  # [slots, KV heads, size]
    values: Tensor
    block_table: Tensor
    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None = None
    scales: Tensor | None = None  # [keys and values, slots, KV heads], if those are in 8 bits

    @classmethod
    def of(cls, attention: Attention[KvCache], block_table: Tensor) -> "Context":
        cache, layer = attention.cache, attention.layer
        keys, values = cache.heads[layer]
        scales = None if cache.scales is None else cache.scales[layer]
        return cls(
            keys,
            values,
            block_table,
            attention.scale,
            attention.window,
            attention.cap,
            attention.sinks,
            scales,
        )


@triton.jit
def _cached(
    heads: tl.tensor,
    scales: tl.tensor,
    stored: tl.tensor,
    written: tl.tensor,
    dims: tl.tensor,
    size: tl.tensor,
    q: tl.tensor,
) -> tl.tensor:
    """A tile of the keys or values with the numbers `stored`, in the type of q."""
    tile = tl.load(heads + stored * size + dims, written & (dims < size), 0)
    if scales is not None:
        tile = rounded(tile.to(tl.float32) * tl.load(scales + stored, written, 0.0), q)
    return tile


@triton.jit
def _keys_of(position: tl.tensor, tokens: tl.tensor, window: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The first key that the tokens see, the end of those keys, and the keys in each split."""
    first, end = tl.maximum(position - window + 1, 0), position + tokens
    return first, end, tl.cdiv(tl.maximum(end - first, 1), splits * _MIN_SPLIT_KEYS) * _MIN_SPLIT_KEYS


@triton.jit(
    do_not_specialize=["window", "kv_heads", "group"],
    repr=lambda source: "attend_decode" if source.constants["TOKENS"] == 1 else "attend_prefill",
)
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    sinks: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    size: tl.tensor,
    FRONT: tl.constexpr,
    TAIL: tl.constexpr,  # 0 if the front holds the whole head
    TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile_count = tl.load(count).to(tl.int32)
    if tl.program_id(0) >= tile_count:
        return
    # In decode, the grid's third axis splits the keys. In prefill it splits a query tile's tokens.
    split = tl.program_id(2) if TOKENS == 1 else 0
    splits = tl.num_programs(2) if TOKENS == 1 else 1
    skipped = 0 if TOKENS == 1 else tl.program_id(2) * TOKENS
    programs_per_head, lane = (group + MEMBERS - 1) // MEMBERS, tl.arange(0, TOKENS * MEMBERS)
    kv_head, token = tl.program_id(1) // programs_per_head, lane // MEMBERS
    member = tl.program_id(1) % programs_per_head * MEMBERS + lane % MEMBERS
    head, heads = kv_head * group + member, kv_heads * group
    front = tl.arange(0, FRONT)[None, :]
    if TAIL:
        tail = FRONT + tl.arange(0, TAIL)[None, :]

    for index in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        tile = tiles + index * _QUERY_TILE_FIELDS
        first_row, tokens = (
            tl.load(tile) + skipped,
            tl.minimum(tl.load(tile + 1).to(tl.int32) - skipped, TOKENS),
        )
        position, pages = tl.load(tile + 2).to(tl.int32) + skipped, block_table + tl.load(tile + 3)
        first, end, split_keys = _keys_of(position, tokens, window, splits)
        first += split * split_keys
        end = tl.minimum(end, first + split_keys)
        if (tokens > 0) & (first < end):
            live, vector = (token < tokens) & (member < group), (first_row + token) * heads + head
            queries = tl.load(q + vector[:, None] * size + front, live[:, None] & (front < size), 0.0)
            sums = tl.zeros([TOKENS * MEMBERS, FRONT], tl.float32)
            if TAIL:
                query_tails = tl.load(q + vector[:, None] * size + tail, live[:, None] & (tail < size), 0.0)
                tail_sums = tl.zeros([TOKENS * MEMBERS, TAIL], tl.float32)
            # The start is finite, so that a tile of hidden keys weighs exp(-inf) and not exp(-inf + inf).
            highest = tl.full([TOKENS * MEMBERS], -3e38, tl.float32)
            total = tl.zeros([TOKENS * MEMBERS], tl.float32)
            if sinks is not None:  # A sink is one more key, which only the first split counts.
                counted = live & (split == 0)
                sink = tl.maximum(tl.load(sinks + head, counted, 0.0) * _LOG2_E, highest)
                highest, total = tl.where(counted, sink, highest), tl.where(counted, 1.0, total)

            for start in range(first, end, KEYS):
                key = start + tl.arange(0, KEYS)
                slot = tl.load(pages + key // _BLOCK_SIZE, key < end, 0) * _BLOCK_SIZE + key % _BLOCK_SIZE
                # Slots past the end may hold an earlier sequence's NaN, which a weight of 0 wouldn't cancel.
                stored, written = (slot * kv_heads + kv_head)[:, None], (key < end)[:, None]
                scores = dot(
                    queries, tl.trans(_cached(keys, key_scales, stored, written, front, size, q)), None
                )
                if TAIL:
                    key_tails = _cached(keys, key_scales, stored, written, tail, size, q)
                    scores = dot(query_tails, tl.trans(key_tails), scores)
                scores *= scale
                if cap is not None:
                    scores = capped(scores, cap)
                distance = (position + token)[:, None] - key[None, :]
                visible = (distance >= 0) & (distance < window) & (key < end)[None, :]
                scores = tl.where(visible, scores, -float("inf"))
                new_highest = tl.maximum(highest, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
                total, highest = total * fade + tl.sum(weights, 1), new_highest
                weights, fade = rounded(weights, q), fade[:, None]
                sums = dot(
                    weights, _cached(values, value_scales, stored, written, front, size, q), sums * fade
                )
                if TAIL:
                    value_tails = _cached(values, value_scales, stored, written, tail, size, q)
                    tail_sums = dot(weights, value_tails, tail_sums * fade)

            total = tl.where(live, total, 1.0)
            if TOKENS == 1:
                vector = ((index * heads + head) * splits + split).to(tl.int64)
                tl.store(log_totals + vector, highest + tl.log2(total), live)
            result, divisor = out + vector[:, None] * size, total[:, None]
            tl.store(result + front, rounded(sums / divisor, out), live[:, None] & (front < size))
            if TAIL:
                tl.store(result + tail, rounded(tail_sums / divisor, out), live[:, None] & (tail < size))


@triton.jit(do_not_specialize=["splits", "window", "heads"])
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
) -> None:
    tile = tiles + tl.program_id(0) * _QUERY_TILE_FIELDS
    row, tokens, position = tl.load(tile), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    if tokens == 0:
        return
    first, end, split_keys = _keys_of(position, tokens, window, splits)
    head = (tl.program_id(1) * _JOINED_HEADS + tl.arange(0, _JOINED_HEADS))[:, None]
    dim = (tl.program_id(2) * _JOINED_DIMS + tl.arange(0, _JOINED_DIMS))[None, :]
    inside = (head < heads) & (dim < size)
    highest = tl.full([_JOINED_HEADS, 1], -3e38, tl.float32)
    total, sums = (
        tl.zeros([_JOINED_HEADS, 1], tl.float32),
        tl.zeros([_JOINED_HEADS, _JOINED_DIMS], tl.float32),
    )
    for split in range(tl.cdiv(end - first, split_keys)):
        vector = (tl.program_id(0) * heads + head) * splits + split
        log_total = tl.load(log_totals + vector, head < heads, 0.0)
        new_highest = tl.maximum(highest, log_total)
        weight, fade = tl.exp2(log_total - new_highest), tl.exp2(highest - new_highest)
        total = total * fade + weight
        sums = sums * fade + weight * tl.load(parts + vector * size + dim, inside, 0.0)
        highest = new_highest
    tl.store(out + (row * heads + head) * size + dim, rounded(sums / total, out), inside)


def attend_prefill(
    q: Tensor, context: Context, tiles: Tensor, count: Tensor, out: Tensor, tile: Tile
) -> None:
    """Attend for the first `count` query tiles, into `out`. Both q and `out` are [rows, heads, size]."""
    tokens = min(QUERY_TILE_TOKENS, _SUMS_PER_PROGRAM // triton.next_power_of_2(q.shape[2]))
    # float32 can't use tensor cores, and needs many more registers.
    tokens = _MIN_TILE if q.dtype == torch.float32 else max(tokens, _MIN_TILE)
    _launch(q, context, tiles, count, out, None, tile, tokens, 1, QUERY_TILE_TOKENS // tokens)


def attend_decode(q: Tensor, context: Context, tiles: Tensor, count: Tensor, out: Tensor, tile: Tile) -> None:
    """Like attend_prefill, for tiles of one token. Programs split the keys, as in flash-decoding."""
    _, heads, size = q.shape
    slots, kv_heads, _ = context.keys.shape
    useful = triton.cdiv(min(slots, _window(context)), _MIN_SPLIT_KEYS.value)  # for the longest context
    splits = min(max(_PROGRAMS // (len(tiles) * kv_heads), _MIN_SPLITS), _MAX_SPLITS, useful)
    parts = q.new_empty(len(tiles), heads, splits, size, dtype=torch.float32)
    log_totals = parts.new_empty(len(tiles), heads, splits)
    _launch(q, context, tiles, count, parts, log_totals, tile, 1, _MIN_TILE, splits)
    grid = (len(tiles), triton.cdiv(heads, _JOINED_HEADS.value), triton.cdiv(size, _JOINED_DIMS.value))
    _join_splits[grid](parts, log_totals, tiles, out, splits, _window(context), heads, size)


def _launch(
    q: Tensor,
    context: Context,
    tiles: Tensor,
    count: Tensor,
    out: Tensor,
    log_totals: Tensor | None,
    tile: Tile,
    tokens: int,
    members: int,
    splits: int,
) -> None:
    _, kv_heads, size = context.keys.shape
    group, (front, tail) = q.shape[1] // kv_heads, head_pieces(size)
    head_programs = kv_heads * triton.cdiv(group, members)
    wide = q.dtype == torch.float32
    keys = min(max(_KEY_TILE_BYTES // (triton.next_power_of_2(size) * 2), _MIN_TILE), tile.width)
    _attend[(min(len(tiles), triton.cdiv(_PROGRAMS, head_programs * splits)), head_programs, splits)](
        *(q, context.keys, context.values, tiles, count, context.block_table, out, log_totals),
        scale=context.scale * _LOG2_E.value,
        window=_window(context),
        cap=context.cap * _LOG2_E.value if context.cap else None,
        sinks=context.sinks,
        key_scales=None if context.scales is None else context.scales[0],
        value_scales=None if context.scales is None else context.scales[1],
        kv_heads=kv_heads,
        group=group,
        size=size,
        FRONT=front,
        TAIL=tail,
        TOKENS=tokens,
        MEMBERS=members,
        KEYS=_MIN_TILE if wide else keys,
        num_stages=1 if wide else tile.stages,
        num_warps=tile.warps,
    )


def head_pieces(size: int) -> tuple[int, int]:
    """The widths of a head's front and tail. There is no tail if it would be as wide as the front."""
    whole = max(_MIN_TILE, int(triton.next_power_of_2(size)))
    tail = max(_MIN_TILE, int(triton.next_power_of_2(size - whole // 2)))
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def _window(context: Context) -> int:
    return context.window or 2**31 - 1
