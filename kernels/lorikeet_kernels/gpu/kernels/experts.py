"""The experts' projections: a grouped matmul, in which each row has its own adapter.

A program takes one tile of one expert's rows (routing.py), so an expert that no row chose isn't read. The
shrink is a launch of its own, and the expand ends the matmul. Both take a tile's adapters one after another,
each at its own rank.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.adapters import EXPERTS_FIELD, PART_FIELDS, SITE_FIELDS
from lorikeet_kernels.gpu.kernels import quantized
from lorikeet_kernels.gpu.kernels.lora import array_at, load_weights
from lorikeet_kernels.gpu.kernels.numerics import dot, rounded
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes, int4_sums, int8_sums
from lorikeet_kernels.gpu.kernels.routing import TILE_FIELDS, Groups
from lorikeet_kernels.gpu.segments import OWNER_FIELDS, RANK_TILE, Segments
from lorikeet_kernels.interface import NO_SITE

_SITE_FIELDS, _PART_FIELDS, _EXPERTS_FIELD, _OWNER_FIELDS, _RANKS, _NO_SITE = map(
    tl.constexpr, (SITE_FIELDS, PART_FIELDS, EXPERTS_FIELD, OWNER_FIELDS, RANK_TILE, NO_SITE)
)
_INPUTS = tl.constexpr(64)  # for each step
_FEW_ROWS, _MANY_ROWS, _COLUMNS = 16, 64, tl.constexpr(64)  # in a tile
_SHRINKS = 4  # the most programs that share a tile's adapters
_COUNTS = ["site", "top_k", "choices_per_input"]


@triton.jit
def _tile(tile: tl.tensor, order: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's expert, its choices as a column, and which of them there are."""
    lane = tl.arange(0, ROWS)[:, None]
    live = lane < tl.load(tile + 2)
    return tl.load(tile), tl.load(order + tl.load(tile + 1) + lane, live, 0).to(tl.int64), live


@triton.jit
def _entries(owner: tl.tensor, live: tl.tensor, site: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Each row's adapter, that adapter's entry for the expert, and whether it has one. See adapters.py."""
    address, known = tl.load(owner, live, 0), site < tl.load(owner + 1, live, 0)
    table = address.to(tl.pointer_type(tl.int64)) + site.to(tl.int64) * _SITE_FIELDS + _EXPERTS_FIELD
    entry = (address + tl.load(table, known, 0)).to(tl.pointer_type(tl.int64)) + expert * _SITE_FIELDS
    return address, entry, expert < tl.load(table + 1, known, 0)


@triton.jit(do_not_specialize=_COUNTS)
def _shrink_experts(
    x: tl.tensor,
    shrunk: tl.tensor,  # [choices, most_rank]
    order: tl.tensor,
    tiles: tl.tensor,
    owners: tl.tensor,
    site: tl.tensor,
    top_k: tl.tensor,
    choices_per_input: tl.tensor,
    most_rank: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    INT8_ADAPTERS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    if tl.load(tile + 2) == 0:
        return
    expert, choice, live = _tile(tile, order, ROWS)
    address, entry, known = _entries(owners + choice // top_k * _OWNER_FIELDS, live, site, expert)
    ranks = tl.load(entry, known, 0).to(tl.int32)
    waiting = tl.where(ranks > 0, address + tl.load(entry + 1, known, 0), 0)  # each row's A
    scales = (address + tl.load(entry + 2, known, 0)).to(tl.pointer_type(tl.float32))
    inputs, current, turn = x + choice // choices_per_input * width, tl.max(waiting), 0
    while current != 0:
        mine = waiting == current
        if turn % tl.num_programs(1) == tl.program_id(1):
            a, rank = array_at(current, x, INT8_ADAPTERS), tl.max(tl.where(mine, ranks, 0))
            for first_rank in range(0, rank, _RANKS):
                r, sums = first_rank + tl.arange(0, _RANKS)[None, :], tl.zeros([ROWS, _RANKS], tl.float32)
                for first in range(0, width, _INPUTS):
                    i = first + tl.arange(0, _INPUTS)
                    block = tl.load(inputs + i[None, :], mine & (i < width)[None, :], 0.0)
                    weights = load_weights(a + r * width + i[:, None], (r < rank) & (i < width)[:, None], x)
                    sums = dot(block, weights, sums)
                sums *= tl.load(scales + r, mine & (r < rank), 0.0)
                tl.store(shrunk + choice * most_rank + r, rounded(sums, shrunk), mine & (r < rank))
        waiting = tl.where(mine, 0, waiting)
        current, turn = tl.max(waiting), turn + 1


@triton.jit
def _expanded(
    sums: tl.tensor,
    shrunk: tl.tensor,  # each row's
    address: tl.tensor,
    line: tl.tensor,
    known: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    INT8: tl.constexpr,
) -> tl.tensor:
    ranks = tl.load(line, known, 0).to(tl.int32)
    waiting = tl.where(ranks > 0, address + tl.load(line + 1, known, 0), 0)  # each row's B
    inputs, current = shrunk + tl.load(line + 2, known, 0), tl.max(waiting)
    while current != 0:
        mine = waiting == current
        b, rank, own = array_at(current, shrunk, INT8), tl.max(tl.where(mine, ranks, 0)), sums
        for first_rank in range(0, rank, _RANKS):
            r = first_rank + tl.arange(0, _RANKS)
            block = tl.load(inputs + r[None, :], mine & (r < rank)[None, :], 0.0)
            weights = load_weights(
                b + r[:, None] * columns + column, (r < rank)[:, None] & (column < columns), shrunk
            )
            own = dot(block, weights, own)
        sums = tl.where(mine, own, sums)  # zeros times an infinity in B would spoil the other rows
        waiting = tl.where(mine, 0, waiting)
        current = tl.max(waiting)
    return sums


@triton.jit(do_not_specialize=[*_COUNTS, "experts", "biased"])
def _multiply_experts(
    x: tl.tensor,  # this and the next two are from `quantized.arranged`
    steps: tl.tensor,
    level_sums: tl.tensor,
    weights: tl.tensor,  # or codes
    words: tl.tensor,
    first_bias: tl.tensor,
    second_bias: tl.tensor,
    shrunk: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    owners: tl.tensor,
    site: tl.tensor,
    top_k: tl.tensor,
    choices_per_input: tl.tensor,
    experts: tl.tensor,
    biased: tl.tensor,  # a bit for each part
    most_rank: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,  # of one part of one expert
    HALF: tl.constexpr,  # of a group of 4-bit codes
    ROWS: tl.constexpr,
    INT8_ADAPTERS: tl.constexpr,
) -> None:
    # The columns come first in the grid, so the programs that run together share a few experts' weights.
    tile = tiles + tl.program_id(2) * TILE_FIELDS
    if tl.load(tile + 2) == 0:
        return
    expert, choice, live = _tile(tile, order, ROWS)
    part, parts = tl.program_id(1), tl.num_programs(1)
    column = (tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    row, inside = choice // choices_per_input, column < columns
    stacked = ((part * experts + expert) * columns + column).to(tl.int64)
    if words is None:
        sums = tl.zeros([ROWS, _COLUMNS], tl.float32)
        for first in range(0, width, _INPUTS):
            i = first + tl.arange(0, _INPUTS)
            block = tl.load(x + row * width + i[None, :], live & (i < width)[None, :], 0.0)
            sums = dot(
                block,
                tl.load(weights + stacked * width + i[:, None], inside & (i < width)[:, None], 0.0),
                sums,
            )
    elif steps is None:
        sums = int4_sums(
            x,
            weights,
            words,
            row,
            live,
            stacked,
            inside,
            width // (2 * HALF),
            parts * experts * columns,
            HALF,
        )
    else:
        sums = int8_sums(x, steps, level_sums, weights, words, row, live, stacked, inside, width)
    if site != _NO_SITE:
        address, entry, known = _entries(owners + choice // top_k * _OWNER_FIELDS, live, site, expert)
        line = entry + (1 + part) * _PART_FIELDS
        sums = _expanded(
            sums, shrunk + choice * most_rank, address, line, known, column, columns, INT8_ADAPTERS
        )
    if biased >> part & 1:
        bias = first_bias if part == 0 else second_bias
        sums += tl.load(bias + expert * columns + column, inside, 0.0)
    tl.store(y + (choice * parts + part) * columns + column, rounded(sums, y), live & inside)


def tile_rows(choices: int, experts: int, dtype: torch.dtype) -> int:
    """Tall tiles once the mean expert overflows a short one. float32 uses no tensor cores."""
    return _MANY_ROWS if choices > _FEW_ROWS * experts and dtype != torch.float32 else _FEW_ROWS


def project(
    x: Tensor,
    weight: Tensor | PackedCodes,
    biases: Sequence[Tensor | None],
    groups: Groups,
    segments: Segments,
    site: int,
    int8_adapters: bool,
) -> Tensor:
    """A row for each choice, with the parts side by side. x has a row for each choice, or for each row."""
    choices, parts, experts = len(groups.order), len(biases), groups.experts
    most_rank = triton.cdiv(segments.expert_rank, RANK_TILE) * RANK_TILE
    site = site if most_rank and segments.may_change(site) else NO_SITE
    routed = groups.order, groups.tiles, segments.owners, site, groups.top_k, choices // len(x)
    shrunk = x if site == NO_SITE else x.new_empty(choices, most_rank)  # x is only a placeholder
    if site != NO_SITE:
        _shrink_experts[(len(groups.tiles), min(_SHRINKS, triton.cdiv(choices, experts)))](
            x, shrunk, *routed, most_rank, x.shape[1], groups.tile_rows, int8_adapters, num_stages=4
        )

    inputs: tuple[Tensor, Tensor | None, Tensor | None]
    stored: tuple[Tensor, Tensor | None]
    if isinstance(weight, Tensor):
        inputs, stored, stacked, half = (x, None, None), (weight, None), len(weight), 0
    else:
        inputs, stored = quantized.arranged(x, weight), (weight.codes, weight.words)
        stacked, half = weight.words.shape[1], weight.half_group
    columns = stacked // (parts * experts)
    y, unused = x.new_empty(choices, parts * columns), groups.order.view(torch.float32)
    first, second = (unused if bias is None else bias for bias in (biases[0], biases[-1]))
    biased = sum(1 << part for part, bias in enumerate(biases) if bias is not None)
    _multiply_experts[(triton.cdiv(columns, _COLUMNS.value), parts, len(groups.tiles))](
        *(*inputs, *stored, first, second, shrunk, y, *routed, experts, biased),
        *(most_rank, inputs[0].shape[1], columns, half, groups.tile_rows, int8_adapters),
    )
    return y
