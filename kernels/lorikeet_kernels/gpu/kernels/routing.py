"""Chooses each row's experts, and groups the choices by expert, all on the device.

Choice c is turn `c % top_k` of row `c // top_k`. The launches depend only on the number of rows, so a CUDA
graph serves any routing.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.kernels.numerics import rounded
from lorikeet_kernels.interface import Routing

TILE_FIELDS = tl.constexpr(4)  # the expert, the tile's first place in `order`, its rows, and padding
_BLOCK = tl.constexpr(1024)  # elements that a program takes at once
_AMONG = ("all", "chosen", "near")
_CHOSEN, _NEAR = (tl.constexpr(_AMONG.index(name)) for name in ("chosen", "near"))


@dataclass(frozen=True)
class Groups:
    """A step's choices, sorted by expert and cut into tiles. A tile with no rows is padding."""

    experts: int
    top_k: int
    order: Tensor  # int32 [choices]
    tiles: Tensor  # int32 [tiles, TILE_FIELDS]
    tile_rows: int


@triton.jit(do_not_specialize=["rows", "stride", "experts", "top_k", "among"])
def _route(
    logits: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    among: tl.tensor,
    margin: tl.tensor,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    row, expert = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, EXPERTS)[None, :]
    x = tl.load(logits + row * stride + expert, (row < rows) & (expert < experts), 0.0).to(tl.float32)
    # NaN counts as the highest logit. The row's weights are then NaN, which fails its request.
    keys = tl.where(expert < experts, tl.where(x == x, x, float("inf")), -float("inf"))
    turns, shares = tl.full([ROWS, EXPERTS], -1, tl.int32), tl.zeros([ROWS, EXPERTS], tl.float32)
    for turn in range(top_k):
        left = (turns < 0) & (expert < experts)
        own = tl.max(tl.where(left, keys, -float("inf")), 1)[:, None]
        is_next = expert == tl.min(tl.where(left & (keys == own), expert, EXPERTS), 1)[:, None]
        turns = tl.where(is_next, turn, turns)
        if among == _NEAR:
            rivals = left & ~(own - x > margin * tl.maximum(tl.abs(x), own))
            total = tl.sum(tl.exp(tl.where(rivals, x - own, -float("inf"))), 1)[:, None]
            shares = tl.where(is_next, 1 / total, shares)
    if among != _NEAR:
        rivals = (expert < experts) & ((turns >= 0) | (among != _CHOSEN))
        shares = tl.exp(tl.where(rivals, x - tl.max(keys, 1)[:, None], -float("inf")))
        shares /= tl.sum(shares, 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + expert, expert < experts, 0.0)
    choice, wanted = row * top_k + turns, (row < rows) & (turns >= 0)
    tl.store(chosen + choice, tl.broadcast_to(expert, ROWS, EXPERTS), wanted)
    tl.store(weights + choice, shares, wanted)


@triton.jit(do_not_specialize=["choices", "tile_rows"])
def _group(
    chosen: tl.tensor, order: tl.tensor, tiles: tl.tensor, choices: tl.tensor, tile_rows: tl.tensor
) -> None:
    """A stable counting sort. Each expert's program counts for itself, so none waits for another."""
    expert, lane = tl.program_id(0), tl.arange(0, _BLOCK)
    earlier = tl.zeros([_BLOCK], tl.int32)
    for first in range(0, choices, _BLOCK):
        earlier += (tl.load(chosen + first + lane, first + lane < choices, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, choices, _BLOCK):
        mine = (tl.load(chosen + first + lane, first + lane < choices, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, first + lane, mine != 0)
        end += tl.sum(mine)
    # Each earlier expert that has rows may have a tile that isn't full. This bound needs no other's count.
    first_tile = start // tile_rows + tl.minimum(expert, start)
    count = end // tile_rows + tl.minimum(expert + 1, end) - first_tile
    for first in range(0, count, _BLOCK):
        tile, place = tiles + (first_tile + first + lane) * TILE_FIELDS, start + (first + lane) * tile_rows
        tl.store(tile, expert, first + lane < count)
        tl.store(tile + 1, place, first + lane < count)
        tl.store(tile + 2, tl.minimum(tl.maximum(end - place, 0), tile_rows), first + lane < count)


@triton.jit(do_not_specialize=["top_k"])
def _sum_experts(
    y: tl.tensor, weights: tl.tensor, out: tl.tensor, top_k: tl.tensor, width: tl.tensor
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    sums = tl.zeros([_BLOCK], tl.float32)
    for turn in range(top_k):
        choice = row * top_k + turn
        sums += tl.load(weights + choice) * tl.load(y + choice * width + column, column < width, 0.0).to(
            tl.float32
        )
    tl.store(out + row * width + column, rounded(sums, out), column < width)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, top_k]."""
    rows, experts = logits.shape
    chosen, weights = (
        logits.new_empty(rows, routing.top_k, dtype=each) for each in (torch.int32, torch.float32)
    )
    block = max(triton.next_power_of_2(experts), 32)
    together = max(1, _BLOCK.value // block)
    _route[(triton.cdiv(rows, together),)](
        *(logits, routing.scales, chosen, weights, rows, logits.stride(0), experts, routing.top_k),
        *(_AMONG.index(routing.among), float(routing.margin), together, block),
    )
    return chosen, weights


def group(chosen: Tensor, experts: int, tile_rows: int) -> Groups:
    choices = chosen.numel()
    order = chosen.new_empty(choices)
    tiles = chosen.new_empty(choices // tile_rows + min(experts, choices), TILE_FIELDS.value)
    _group[(experts,)](chosen, order, tiles, choices, tile_rows)
    return Groups(experts, chosen.shape[1], order, tiles, tile_rows)


def weighted_sum(y: Tensor, weights: Tensor) -> Tensor:
    """From a row of y for each choice to one for each row of the step."""
    (rows, top_k), width = weights.shape, y.shape[1]
    out = y.new_empty(rows, width)
    _sum_experts[(rows, triton.cdiv(width, _BLOCK.value))](y, weights, out, top_k, width)
    return out
