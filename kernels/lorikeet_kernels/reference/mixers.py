"""The ops that mix one chunk's tokens: attention, the convolution and the delta rule."""

import torch
from torch import Tensor

from lorikeet_kernels.interface import Activation, Attention, Chunk, Convolution, DeltaRule
from lorikeet_kernels.kv_cache import BLOCK_SIZE, KvCache, key_rotation
from lorikeet_kernels.quantized import rotate
from lorikeet_kernels.reference.rowwise import activate, positions_of


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    """RoPE on [tokens, heads, size]. Dimension i turns with i + pairs, and those past 2 * pairs stay."""
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, dim=2)
    pairs = cos.shape[2]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def attend(
    chunk: Chunk,
    q: Tensor,
    attention: Attention[KvCache],
    k: Tensor | None,
    v: Tensor | None,
    angles: Tensor | None,
) -> Tensor:
    if not len(q):
        return q
    dropped = len(chunk.tokens) - len(q)  # by keep_outputs
    chunk = chunk._replace(tokens=chunk.tokens[dropped:], position=chunk.position + dropped)
    cache, size = attention.cache, attention.cache.heads.shape[-1]

    def rotated(rows: Tensor) -> Tensor:
        heads = _rotate(rows.view(len(rows), -1, size), angles)
        return heads if cache.scales is None else rotate(heads, key_rotation(size))

    q = rotated(q)
    # Blocks behind the window may have passed to other sequences.
    first = max(0, chunk.position + 1 - attention.window) if attention.window else 0
    seen = torch.arange(first, chunk.position + len(chunk.tokens))
    blocks = chunk.window_blocks if attention.window and chunk.window_blocks else chunk.blocks
    slots = torch.tensor(blocks)[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
    if k is not None and v is not None:
        cache.write(attention.layer, slots[chunk.position - first :], rotated(k), v.view(len(v), -1, size))

    stored = cache.read(attention.layer, slots)
    keys, values = stored.repeat_interleave(q.shape[1] // stored.shape[2], dim=2)
    scores = torch.einsum("qhd,khd->hqk", q, keys) * attention.scale
    if attention.cap:
        scores = activate(scores, Activation("cap", attention.cap))
    distance = positions_of(chunk)[:, None] - seen
    hidden = (distance < 0) | (distance >= (attention.window or len(seen)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    weights = scores.softmax(dim=2)[..., : len(seen)]
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def _first_state(chunk: Chunk, states: Tensor) -> Tensor:
    return states[chunk.state_slot].clone() if chunk.position else states.new_zeros(states.shape[1:])


def convolve(chunk: Chunk, x: Tensor, convolution: Convolution) -> Tensor:
    inputs, taps = torch.cat([_first_state(chunk, convolution.state), x]), convolution.weight.shape[1]
    for count, slot in chunk.state_writes:
        convolution.state[slot] = inputs[count : count + taps - 1]
    y = torch.zeros_like(x) if convolution.bias is None else convolution.bias
    for tap, weight in enumerate(convolution.weight.T):
        y = y + weight * inputs[tap : tap + len(x)]
    return torch.nn.functional.silu(y) if convolution.silu else y


def delta_rule(
    rule: DeltaRule, chunk: Chunk, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    heads = len(rule.log_rate)
    state = _first_state(chunk, rule.state).view(heads, -1, rule.state.shape[2])
    key_size = state.shape[1]

    def unit(rows: Tensor) -> Tensor:
        rows = rows.view(len(rows), -1, key_size)
        rows = rows * torch.rsqrt(rows.square().sum(dim=2, keepdim=True) + 1e-6)
        return rows.repeat_interleave(heads // rows.shape[1], dim=1)[..., None]

    q, k, v = unit(q) * key_size**-0.5, unit(k), v.view(len(v), heads, -1)
    decay, beta = torch.exp(-rule.log_rate.exp() * torch.nn.functional.softplus(a + rule.bias)), b.sigmoid()
    outputs = []
    for token in range(len(v)):
        state = state * decay[token, :, None, None]
        delta = beta[token, :, None] * (v[token] - (k[token] * state).sum(dim=1))
        state = state + k[token] * delta[:, None]
        outputs.append((q[token] * state).sum(dim=1).flatten())
        for count, slot in chunk.state_writes:
            if count == token + 1:
                rule.state[slot] = state.flatten(0, 1)
    return torch.stack(outputs)
