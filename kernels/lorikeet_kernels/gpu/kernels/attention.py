"""Paged flash attention: an online softmax over tiles of keys, with no score matrix.

One kernel serves both phases. In prefill, a program's queries are one head of many tokens. In decode
they are the heads that split_keys a KV head, and several programs split the keys.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.batch import BLOCK_SIZE, QUERY_TILE_FIELDS, QUERY_TILE_TOKENS
from lorikeet_kernels.gpu.kernels.numerics import capped, dot, rounded

_BLOCK_SIZE, _QUERY_TILE_FIELDS = tl.constexpr(BLOCK_SIZE), tl.constexpr(QUERY_TILE_FIELDS)
_MIN_SPLIT_KEYS = tl.constexpr(256)
_MIN_SPLITS, _MAX_SPLITS = 2, 32
# Several programs for each multiprocessor. A graph fixes their number, and those without keys return at once.
_DECODE_PROGRAMS = 4096
_MIN_TILE = 16  # tensor cores take nothing narrower
_KEY_TILE_BYTES = 16 << 10  # two stages of keys and values then fit in every GPU's shared memory


@dataclass(frozen=True)
class Context:
    """What one layer's queries attend to."""

    keys: Tensor  # [slots, KV heads, size]
    values: Tensor
    block_table: Tensor
    scale: float
    window: int | None
    cap: float | None


@triton.jit
def _keys_of(position: tl.tensor, tokens: tl.tensor, window: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The first key that the tokens see, the end of those keys, and the keys in each split."""
    first, end = tl.maximum(position - window + 1, 0), position + tokens
    return first, end, tl.cdiv(end - first, splits * _MIN_SPLIT_KEYS) * _MIN_SPLIT_KEYS


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _QUERY_TILE_FIELDS
    first_row, tokens = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    position, pages = tl.load(tile + 2).to(tl.int32), block_table + tl.load(tile + 3)
    first, end, split_keys = _keys_of(position, tokens, window, tl.num_programs(2))
    first += tl.program_id(2) * split_keys
    end = tl.minimum(end, first + split_keys)
    if (tokens == 0) | (first >= end):
        return

    programs_per_head: tl.constexpr = (GROUP + MEMBERS - 1) // MEMBERS
    kv_head, lane = tl.program_id(1) // programs_per_head, tl.arange(0, TOKENS * MEMBERS)
    token, member = lane // MEMBERS, tl.program_id(1) % programs_per_head * MEMBERS + lane % MEMBERS
    head, live = kv_head * GROUP + member, (token < tokens) & (member < GROUP)
    dim = tl.arange(0, DIMS)[None, :]
    vector = (first_row + token) * (KV_HEADS * GROUP) + head
    queries = tl.load(q + vector[:, None] * SIZE + dim, live[:, None] & (dim < SIZE), 0.0)

    # The start is finite, so that a tile of hidden keys weighs exp(-inf) and not exp(-inf + inf).
    highest = tl.full([TOKENS * MEMBERS], -3e38, tl.float32)
    total = tl.zeros([TOKENS * MEMBERS], tl.float32)
    sums = tl.zeros([TOKENS * MEMBERS, DIMS], tl.float32)
    for start in range(first, end, KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.load(pages + key // _BLOCK_SIZE, key < end, 0) * _BLOCK_SIZE + key % _BLOCK_SIZE
        # Slots past the end may hold a NaN of the block's last user, which a weight of 0 wouldn't cancel.
        at, written = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + dim, (key < end)[:, None] & (dim < SIZE)
        scores = dot(queries, tl.trans(tl.load(keys + at, written, 0.0)), None) * scale
        if cap is not None:
            scores = capped(scores, cap)
        distance = (position + token)[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window) & (key < end)[None, :], scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total = total * fade + tl.sum(weights, 1)
        sums = dot(rounded(weights, values), tl.load(values + at, written, 0.0), sums * fade[:, None])
        highest = new_highest

    total = tl.where(live, total, 1.0)
    if log_totals is not None:
        vector = (tl.program_id(0) * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_totals + vector, highest + tl.log2(total), live)
    result = rounded(sums / total[:, None], out)
    tl.store(out + vector[:, None] * SIZE + dim, result, live[:, None] & (dim < SIZE))


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _QUERY_TILE_FIELDS
    row, tokens, position = tl.load(tile), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    if tokens == 0:
        return
    first, end, split_keys = _keys_of(position, tokens, window, splits)
    head, dim = (tl.program_id(1) * MEMBERS + tl.arange(0, MEMBERS))[:, None], tl.arange(0, DIMS)[None, :]
    inside = (head < HEADS) & (dim < SIZE)
    highest = tl.full([MEMBERS, 1], -3e38, tl.float32)
    total, sums = tl.zeros([MEMBERS, 1], tl.float32), tl.zeros([MEMBERS, DIMS], tl.float32)
    for split in range(tl.cdiv(end - first, split_keys)):
        vector = (tl.program_id(0) * HEADS + head) * splits + split
        log_total = tl.load(log_totals + vector, head < HEADS, 0.0)
        new_highest = tl.maximum(highest, log_total)
        weight, fade = tl.exp2(log_total - new_highest), tl.exp2(highest - new_highest)
        total = total * fade + weight
        sums = sums * fade + weight * tl.load(parts + vector * SIZE + dim, inside, 0.0)
        highest = new_highest
    tl.store(out + (row * HEADS + head) * SIZE + dim, rounded(sums / total, out), inside)


def attend_prefill(q: Tensor, context: Context, tiles: Tensor, out: Tensor) -> None:
    """Attend for the query tiles' rows, into `out`. Both q and `out` are [rows, heads, size]."""
    _launch(q, context, tiles, out, None, tokens=QUERY_TILE_TOKENS, members=1)


def attend_decode(q: Tensor, context: Context, tiles: Tensor, out: Tensor) -> None:
    """Like attend_prefill, for tiles of one token. Programs split the keys, as in flash-decoding."""
    _, heads, size = q.shape
    slots, kv_heads, _ = context.keys.shape
    useful = triton.cdiv(min(slots, _window(context)), _MIN_SPLIT_KEYS.value)  # for the longest context
    splits = min(max(_DECODE_PROGRAMS // (len(tiles) * kv_heads), _MIN_SPLITS), _MAX_SPLITS, useful)
    parts = q.new_empty(len(tiles), heads, splits, size, dtype=torch.float32)
    log_totals = parts.new_empty(len(tiles), heads, splits)
    _launch(q, context, tiles, parts, log_totals, tokens=1, members=_MIN_TILE)
    _join_splits[(len(tiles), triton.cdiv(heads, _MIN_TILE))](
        parts, log_totals, tiles, out, splits, _window(context), heads, size, _dims(size), _MIN_TILE
    )


def _launch(
    q: Tensor,
    context: Context,
    tiles: Tensor,
    out: Tensor,
    log_totals: Tensor | None,
    tokens: int,
    members: int,
) -> None:
    _, kv_heads, size = context.keys.shape
    group, splits = q.shape[1] // kv_heads, 1 if log_totals is None else log_totals.shape[2]
    wide = q.dtype == torch.float32
    _attend[(len(tiles), kv_heads * triton.cdiv(group, members), splits)](
        *(q, context.keys, context.values, tiles, context.block_table, out, log_totals),
        scale=context.scale * math.log2(math.e),
        window=_window(context),
        cap=context.cap * math.log2(math.e) if context.cap else None,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        DIMS=_dims(size),
        TOKENS=tokens,
        MEMBERS=members,
        # float32 can't use tensor cores, and needs many more registers.
        KEYS=_MIN_TILE if wide else min(max(_KEY_TILE_BYTES // (_dims(size) * 2), _MIN_TILE), 64),
        num_stages=1 if wide else 2,
        num_warps=4 if tokens == 1 else 8,
    )


def _window(context: Context) -> int:
    return context.window or 2**31 - 1


def _dims(size: int) -> int:
    return max(_MIN_TILE, int(triton.next_power_of_2(size)))
