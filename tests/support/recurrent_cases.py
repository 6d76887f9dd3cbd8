"""Cases for the recurrent ops, on any back end."""

import math

import torch

from lorikeet_kernels.interface import Chunk, Convolution, DeltaRule, StateShape
from tests.support.kernel_rig import assert_within

TOKENS, SLOTS = 64, 9


def piece(tokens, position=0, slot=0, writes=()):
    return Chunk(list(tokens), position, (), None, 0, state_slot=slot, state_writes=writes)


# Prompts and single tokens, in place and between slots, with two chunks that start from one snapshot.
MIXED = [
    [piece(range(19), writes=[(2, 0), (16, 1), (19, 2), (19, 3)]), piece([20], writes=[(1, 8)])],
    [piece([21], 1, 8, [(1, 8)]), piece([22, 23], 2, 0, [(1, 4), (2, 5)]), piece([24], 2, 0)],
    [piece([25, 26], 16, 1, [(1, 1), (2, 6)]), piece([27], 19, 2, [(1, 2), (1, 7)])],
    [piece([28 + slot], 5, slot) for slot in range(SLOTS)],
]


class Case:
    def compile(self, rig):
        """A step, and its pool. That starts as NaN, and has another op's state on either side."""
        pool = rig.backend.make_states([StateShape(1, 3), self.shape, StateShape(1, 3)], SLOTS)
        for state in pool:
            state.fill_(torch.nan)
        return rig.compile(self.forward(rig.backend.pack_vector, pool[1]), *self.inputs), pool

    def run(self, rig, steps=MIXED):
        step, pool = self.compile(rig)
        out = torch.cat([step(chunks) for chunks in steps])
        assert pool[0].isnan().all() and pool[2].isnan().all()
        return out

    def check(self, native, reference):
        expected = self.run(reference)
        size = expected.square().mean(dim=1, keepdim=True).sqrt() + expected.abs()
        assert_within(self.run(native), expected, native.tolerance(math.prod(self.shape)) * size)


class ConvolutionCase(Case):
    def __init__(self, channels=40, taps=4, bias=False, silu=True):
        self.shape, self.silu = StateShape(taps - 1, channels), silu
        self.inputs, self.weight = [torch.randn(TOKENS, channels)], torch.randn(channels, taps)
        self.bias = torch.randn(channels) if bias else None

    def forward(self, pack, state):
        bias = None if self.bias is None else pack(self.bias)
        convolution = Convolution(state, pack(self.weight), bias, self.silu)
        return lambda ops, x: ops.convolve(x, convolution)


class DeltaCase(Case):
    def __init__(self, key_heads=1, heads=2, key_size=16, value_size=16):
        self.shape = StateShape(heads * key_size, value_size)
        widths = [key_heads * key_size] * 2 + [heads * value_size, heads, heads]
        self.inputs = [torch.randn(TOKENS, width) for width in widths]
        self.inputs[3][[3, 7], 0] = torch.tensor([200.0, -200.0])  # forgets everything, and nothing
        self.log_rate, self.bias = torch.randn(heads) - 2, torch.randn(heads)

    def forward(self, pack, state):
        rule = DeltaRule(state, pack(self.log_rate), pack(self.bias))
        return lambda ops, *rows: ops.delta_rule(*rows, rule)
