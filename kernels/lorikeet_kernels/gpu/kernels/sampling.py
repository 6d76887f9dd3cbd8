"""The fused sampler: one launch takes each row from its logits to its token and logprobs.

One program samples a row, so its bits don't depend on the batch. It passes over a float32 copy of the row
several times, which stays in the L2 cache. Cut-offs are found by a radix search, and nothing is sorted.
Each pass may read what other threads wrote in the last one, so a barrier follows every pass that stores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.interface import NONE_ALLOWED, NOT_FINITE
from lorikeet_kernels.reference import SCORE_LIMIT

# A row's float32 settings, which are fields of SamplingMetadata.
SETTINGS = (
    "temperature",
    "repetition_penalty",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "green_bias",
    "top_n",
    "processed_logprobs",
)
# A step's data is int32 words. It starts with a header for each row: the draw as a float32, then the start
# and length of the mask, the green list, the biases and the penalties. A start of 0 means that there is none.
# The two sets have a bit for each token. The other two are pairs of an id and a float32.
HEADER_WORDS = 9

_BLOCK, _PAIRS, _WARPS = tl.constexpr(4096), tl.constexpr(512), 16  # no thread shares an element
_DIGIT_BITS, _DIGITS = tl.constexpr(4), tl.constexpr(16)  # each pass finds one digit of a cut-off
_INF, _FIRST = tl.constexpr(float("inf")), tl.constexpr(2**63 - 1)
_SETTINGS, _HEADER_WORDS, _LIMIT, _NOT_FINITE, _NONE_ALLOWED = map(
    tl.constexpr, (len(SETTINGS), HEADER_WORDS, SCORE_LIMIT, NOT_FINITE, NONE_ALLOWED)
)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer that is ordered as the floats are, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _next_best(values: tl.tensor, vocab: tl.tensor, after: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best token whose key is below `after`, and its key. Of equal values, the lower id is the better."""
    best = tl.full([_BLOCK], -_FIRST, tl.int64)
    for first in range(0, vocab, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        value = tl.load(values + ids, ids < vocab, 0.0)
        bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))  # -0 ties with 0
        key = _ordered(bits).to(tl.int64) << 32 | (vocab - 1 - ids).to(tl.int64)
        best = tl.where((ids < vocab) & (key < after), tl.maximum(best, key), best)
    found = tl.max(best)
    return vocab - 1 - found.to(tl.int32), found


@triton.jit
def _members(words: tl.tensor, length: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (tl.load(words + (ids >> 5), ids >> 5 < length, 0) >> (ids & 31) & 1) != 0


@triton.jit
def _edit(scores: tl.tensor, pairs: tl.tensor, length: tl.tensor, divisor: tl.tensor | None) -> None:
    """Add each pair's value to its token's score. With a `divisor`, first apply that repetition penalty."""
    for first in range(0, length, 2 * _PAIRS):
        at = first + 2 * tl.arange(0, _PAIRS)
        place = scores + tl.load(pairs + at, at < length, 0)
        change = tl.load(pairs + at + 1, at < length, 0).to(tl.float32, bitcast=True)
        old = tl.load(place, at < length, 0.0)
        if divisor is None:
            new = old + change
        else:
            new = tl.clamp(tl.where(old < 0, old * divisor, tl.div_rn(old, divisor)), -_LIMIT, _LIMIT)
            new = tl.clamp(new + change, -_LIMIT, _LIMIT)
        tl.store(place, new, (at < length) & (old != -_INF))  # a masked token stays masked
    tl.debug_barrier()


@triton.jit
def _keep_share(scores: tl.tensor, vocab: tl.tensor, wanted: tl.tensor, centre: tl.tensor | None) -> None:
    """Keep the tokens whose scores are nearest `centre`, until they have the `wanted` share of the mass.

    Without a centre, keep the `wanted` number of highest scores. Ties with the last one are kept too.
    """
    digits = tl.arange(0, _DIGITS).to(tl.int64)
    low = tl.full([], -(2**31), tl.int64)  # the cut-off's leading digits, as an ordered integer
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        candidates = _as_float(low + (digits << shift))[:, None]
        kept = tl.full([_DIGITS], 0, tl.float32)
        for first in range(0, vocab, _BLOCK):
            score = tl.load(scores + first + tl.arange(0, _BLOCK)[None, :])
            if centre is None:
                kept += tl.sum(tl.where(score >= candidates, 1.0, 0.0), 1)
            else:
                kept += tl.sum(tl.where(-tl.abs(score - centre) >= candidates, tl.exp(score), 0.0), 1)
        if centre is not None:  # noqa: SIM102 (the first condition is a constant)
            if shift == 32 - _DIGIT_BITS:
                wanted *= tl.max(kept)  # the lowest candidate keeps all of the mass
        low += tl.max(tl.where((kept >= wanted) & (kept > 0), digits, 0)) << shift
    cutoff = _as_float(low)
    for first in range(0, vocab, _BLOCK):
        place = scores + first + tl.arange(0, _BLOCK)
        score = tl.load(place)
        key = score if centre is None else -tl.abs(score - centre)
        tl.store(place, tl.where(key >= cutoff, score, -_INF))
    tl.debug_barrier()


@triton.jit
def _as_float(ordered: tl.tensor) -> tl.tensor:
    """The float with this ordered integer. The NaN patterns beyond the infinities become infinities."""
    within = tl.minimum(tl.maximum(ordered, -0x7F800001), 0x7F800000)
    return _ordered(within.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _scale(
    scores: tl.tensor, vocab: tl.tensor, best: tl.tensor, temperature: tl.tensor, min_p: tl.tensor
) -> None:
    """Make the best score 0, so that e^score is a token's mass, and apply the temperature and min-p."""
    tl.debug_barrier()  # every thread has read `best` by now
    for first in range(0, vocab, _BLOCK):
        place = scores + first + tl.arange(0, _BLOCK)
        score = (tl.load(place) - best) / temperature
        tl.store(place, tl.where(tl.exp(score) >= min_p, score, -_INF))
    tl.debug_barrier()


@triton.jit
def _moments(scores: tl.tensor, vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The total mass, and the mean score."""
    total = tl.full([_BLOCK], 0, tl.float32)
    weighted = total
    for first in range(0, vocab, _BLOCK):
        score = tl.maximum(tl.load(scores + first + tl.arange(0, _BLOCK)), -_LIMIT)
        total += tl.exp(score)
        weighted += tl.exp(score) * score
    mass = tl.sum(total)
    return mass, tl.sum(weighted) / mass


@triton.jit
def _draw(scores: tl.tensor, vocab: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The last kept token whose mass begins at or before `point`, in the order of the ids."""
    token = tl.full([_BLOCK], 0, tl.int32)
    for first in range(0, vocab, _BLOCK):
        if point >= 0:
            ids = first + tl.arange(0, _BLOCK)
            mass = tl.exp(tl.load(scores + ids))
            token = tl.where((mass > 0) & (tl.cumsum(mass, 0) - mass <= point), ids, token)
            point -= tl.sum(mass)
    return tl.max(token)


@triton.jit
def _process(
    scores: tl.tensor,
    vocab: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
    green_list: tl.tensor,
    green_length: tl.tensor,
) -> None:
    """Turn the edited scores into the logits of the distribution that is sampled."""
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 2), tl.load(settings + 3)
    min_p, typical_p, green_bias = tl.load(settings + 4), tl.load(settings + 5), tl.load(settings + 6)
    if temperature > 0:
        if (top_k > 0) & (top_k < vocab):  # it commutes with min-p, and unscaled scores don't tie by rounding
            _keep_share(scores, vocab, top_k, None)
        _scale(scores, vocab, best, temperature, min_p)
        if top_p < 1:
            _keep_share(scores, vocab, top_p, 0.0)
        if typical_p < 1:  # surprise differs from the entropy by as much as the score does from its mean
            _keep_share(scores, vocab, typical_p, _moments(scores, vocab)[1])
    else:
        _scale(scores, vocab, best, 1.0, 0.0)
    if green_length > 0:
        for first in range(0, vocab, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)
            bias = tl.where(_members(green_list, green_length, ids), green_bias, 0.0)
            tl.store(scores + ids, tl.load(scores + ids) + bias)
        tl.debug_barrier()
        _scale(scores, vocab, tl.load(scores + _next_best(scores, vocab, _FIRST)[0]), 1.0, 0.0)


@triton.jit(do_not_specialize=["stride", "vocab", "reported"], do_not_specialize_on_alignment=["logits"])
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    data: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    reported: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings += row * _SETTINGS
    scores += row * ((vocab + _BLOCK - 1) // _BLOCK) * _BLOCK
    results += row * reported * 2
    header = data + row * _HEADER_WORDS
    mask, mask_length = tl.load(header + 1), tl.load(header + 2)
    green_list, biases, penalties = tl.load(header + 3), tl.load(header + 5), tl.load(header + 7)
    greedy, processed = tl.load(settings) <= 0, tl.load(settings + 8) != 0

    token = _next_best(logits, vocab, _FIRST)[0]
    highest, masses = tl.load(logits + token), tl.full([_BLOCK], 0, tl.float32)
    for first in range(0, vocab, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        logit = tl.load(logits + ids, ids < vocab, -_INF)
        masses += tl.exp(logit - highest)
        if mask != 0:
            logit = tl.where(_members(data + mask, mask_length, ids), logit, -_INF)
        tl.store(scores + ids, logit)
    tl.debug_barrier()
    total, best = tl.sum(masses), highest
    if (mask | biases | penalties) != 0:
        _edit(scores, data + biases, tl.load(header + 6), None)
        _edit(scores, data + penalties, tl.load(header + 8), tl.load(settings + 1))
        token = _next_best(scores, vocab, _FIRST)[0]
        best = tl.load(scores + token)
    failure = tl.where(total < _INF, tl.where(best == -_INF, _NONE_ALLOWED, 0), _NOT_FINITE)

    if (failure == 0) & (processed | ~greedy | (green_list != 0)):
        _process(scores, vocab, best, settings, data + green_list, tl.load(header + 4))
        mass = _moments(scores, vocab)[0]
        if greedy:
            token = _next_best(scores, vocab, _FIRST)[0]
        else:
            token = _draw(scores, vocab, tl.load(header).to(tl.float32, bitcast=True) * mass)
        if processed:
            logits, highest, total = scores, tl.zeros_like(highest), mass

    tl.store(tokens + row, tl.where(failure == 0, token, 0))
    tl.store(results, tl.where(failure == 0, token, failure).to(tl.float32))
    tl.store(results + reported, tl.load(logits + token) - highest - tl.log(total))
    key = tl.full([], _FIRST, tl.int64)
    for rank in range(1, tl.minimum(tl.load(settings + 7), reported - 1).to(tl.int32) + 1):
        top, key = _next_best(logits, vocab, key)
        tl.store(results + rank, top.to(tl.float32))
        tl.store(results + reported + rank, tl.load(logits + top) - highest - tl.log(total))


def sample(logits: Tensor, settings: Tensor, data: Tensor, top_n: int) -> tuple[Tensor, Tensor]:
    """Return each row's token, which is 0 if the row has failed, and its results.

    The results are float32 [rows, 2, 1 + top_n]: ids, then their logprobs. The sampled token, or the row's
    failure, comes first. The places past a row's own `top_n` hold garbage.
    """
    rows, vocab = logits.shape
    scores = logits.new_empty(rows, triton.cdiv(vocab, _BLOCK.value) * _BLOCK.value)
    tokens, results = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, 2, 1 + top_n)
    _sample[(rows,)](
        logits, settings, data, scores, tokens, results, logits.stride(0), vocab, 1 + top_n, num_warps=_WARPS
    )
    return tokens, results
