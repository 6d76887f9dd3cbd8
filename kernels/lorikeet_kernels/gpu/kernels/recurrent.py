"""The recurrent ops: the causal convolution and the gated delta rule.

Both find their sequences and slots in two tables of the batch (batch.py), so one CUDA graph serves any slots.
Only the program that reads some columns of a sequence's state writes them, so a slot may be updated in place.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorikeet_kernels.gpu.batch import SEQUENCE_FIELDS, BatchMetadata
from lorikeet_kernels.gpu.kernels.numerics import rounded
from lorikeet_kernels.interface import MOST_TAPS, Convolution, DeltaRule

_FIELDS = tl.constexpr(SEQUENCE_FIELDS)
_TOKENS = tl.constexpr(MOST_TAPS)  # in a tile of the convolution, so that only the first one needs the state
_CHANNELS = tl.constexpr(128)
_PROMPT_PROGRAMS = 8  # that share a sequence's tiles
_VALUES = tl.constexpr(8)  # of a head, for one program: with keys of 128, each thread holds 32 numbers


@triton.jit
def _sequence(entries: tl.tensor) -> tl.tensor:
    entry = entries + tl.program_id(0) * _FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit(do_not_specialize=["taps", "has_bias", "silu"])
def _convolve(
    x: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    entries: tl.tensor,
    writes: tl.tensor,
    stride: tl.tensor,
    slot_stride: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    has_bias: tl.tensor,
    silu: tl.tensor,
) -> None:
    first_row, tokens, slot, first_write, last_write = _sequence(entries)
    if tl.program_id(2) * _TOKENS >= tokens:
        return
    channel = (tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS))[None, :]
    row, inside, past = tl.arange(0, _TOKENS)[:, None], channel < channels, taps - 1
    inputs, history = x + first_row * stride + channel, state + slot * slot_stride + channel
    for first in range(tl.program_id(2) * _TOKENS, tokens, tl.num_programs(2) * _TOKENS):
        token = first + row
        wanted = inside & (token < tokens)
        sums = tl.broadcast_to(tl.load(bias + channel, inside & (has_bias != 0), 0.0), _TOKENS, _CHANNELS)
        for tap in range(taps):
            at = token + tap - past
            new = tl.load(inputs + at * stride, wanted & (at >= 0), 0.0).to(tl.float32)
            old = tl.load(history + (at + past) * channels, wanted & (at < 0) & (slot >= 0), 0.0)
            sums += tl.load(weight + channel * taps + tap, inside, 0.0) * (new + old)
        sums = tl.where(silu != 0, sums / (1 + tl.exp(-sums)), sums)
        tl.store(out + (first_row + token) * channels + channel, rounded(sums, out), wanted)

    if tl.program_id(2) == 0:
        kept = inside & (row < past)
        before = tl.load(history + row * channels, kept & (slot >= 0), 0.0)
        tl.debug_barrier()  # a thread may overwrite what another one reads
        for write in range(first_write, last_write):
            count = tl.load(writes + 2 * write).to(tl.int32)
            index = count + row  # among the earlier inputs and then the chunk's
            latest = tl.load(inputs + (index - past).to(tl.int64) * stride, kept & (index >= past), 0.0)
            earlier = tl.gather(before, tl.broadcast_to(index % _TOKENS, _TOKENS, _CHANNELS), 0)
            target = state + tl.load(writes + 2 * write + 1) * slot_stride + row * channels + channel
            tl.store(target, tl.where(index < past, earlier, latest.to(tl.float32)), kept)


def convolve(x: Tensor, convolution: Convolution, batch: BatchMetadata) -> Tensor:
    state, weight, bias = convolution.state, convolution.weight, convolution.bias
    out, (channels, taps) = x.new_empty(x.shape), weight.shape
    programs = _PROMPT_PROGRAMS if len(batch.prefills) else 1
    _convolve[len(batch.sequences), triton.cdiv(channels, _CHANNELS.value), programs](
        *(x, out, state, weight, weight if bias is None else bias, batch.sequences, batch.state_writes),
        *(x.stride(0), state.stride(0), channels, taps, int(bias is not None), int(convolution.silu)),
    )
    return out


@triton.jit
def _unit(head: tl.tensor) -> tl.tensor:
    values = head.to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values, 1) + 1e-6)[:, None]


@triton.jit
def _token(inputs: tl.tensor, strides: tl.tensor, masks: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A row's q, k, v, a and b, in their own type, since converting them would wait for the loads."""
    q, k, v, a, b = inputs
    return (
        tl.load(q + row * strides[0], masks[0], 0.0),
        tl.load(k + row * strides[0], masks[0], 0.0),
        tl.load(v + row * strides[1], masks[1], 0.0),
        tl.load(a + row * strides[2]),
        tl.load(b + row * strides[2]),
    )


@triton.jit(do_not_specialize=["group", "gate_stride"], do_not_specialize_on_alignment=["a", "b"])
def _delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    log_rates: tl.tensor,
    biases: tl.tensor,
    entries: tl.tensor,
    writes: tl.tensor,
    gate_stride: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.tensor,
    key_size: tl.tensor,
    value_size: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """A head's state is stored as [value size, key size], so a program's part of it is contiguous."""
    first_row, tokens, slot, first_write, last_write = _sequence(entries)
    if tokens == 0:
        return
    head, heads = tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, KEYS)[None, :], (tl.program_id(2) * _VALUES + tl.arange(0, _VALUES))[:, None]
    is_key, is_value = key < key_size, value < value_size
    own = states + (head * value_size + value) * key_size + key
    state = tl.load(own + slot * slot_stride, is_key & is_value & (slot >= 0), 0.0)
    tl.debug_barrier()  # a thread may overwrite what another one reads
    rate, bias, done = tl.exp(tl.load(log_rates + head)), tl.load(biases + head), first_row
    keys, values = head // group * key_size + key, head * value_size + value
    inputs, masks = (q + keys, k + keys, v + values, a + head, b + head), (is_key, is_value)
    strides = heads // group * key_size, heads * value_size, gate_stride
    following = _token(inputs, strides, masks, first_row)
    # Each turn runs up to the next write, and the last one up to the chunk's end.
    for write in range(first_write, last_write + 1):
        end = first_row + tl.where(
            write < last_write, tl.load(writes + 2 * write, write < last_write, 0), tokens
        )
        for row in range(done, end):
            # A prompt has too few warps to hide the wait for memory, so the loads run one token ahead.
            own_q, own_k, own_v, own_a, own_b = following
            following = _token(inputs, strides, masks, tl.minimum(row + 1, first_row + tokens - 1))
            own_q, own_k, gate = _unit(own_q), _unit(own_k), own_a.to(tl.float32) + bias
            beta = 1 / (1 + tl.exp(-own_b.to(tl.float32)))
            state *= tl.exp(-rate * tl.where(gate > 20, gate, tl.log(1 + tl.exp(tl.minimum(gate, 20.0)))))
            state += beta * (own_v.to(tl.float32) - tl.sum(state * own_k, 1)[:, None]) * own_k
            result = tl.sum(state * own_q, 1)[:, None] * scale
            tl.store(out + row * strides[1] + values, rounded(result, out), is_value)
        if write < last_write:
            tl.store(own + tl.load(writes + 2 * write + 1) * slot_stride, state, is_key & is_value)
        done = end


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, batch: BatchMetadata
) -> Tensor:
    """q, k and v are contiguous, and a and b have the same stride."""
    out, heads = v.new_empty(v.shape), len(rule.log_rate)
    key_size, value_size = rule.state.shape[1] // heads, rule.state.shape[2]
    _delta_rule[len(batch.sequences), heads, triton.cdiv(value_size, _VALUES.value)](
        *(q, k, v, a, b, out, rule.state, rule.log_rate, rule.bias, batch.sequences, batch.state_writes),
        *(a.stride(0), rule.state.stride(0), heads * key_size // k.shape[1], key_size, value_size),
        *(key_size**-0.5, triton.next_power_of_2(key_size)),
        num_warps=1,  # more would spread the keys over the warps, with barriers in every token's sums
    )
    return out
