"""Cases that compare a back end's paged attention with the reference's."""

import math
from dataclasses import dataclass

import torch

from lorikeet_kernels.interface import Attention, CacheShape
from lorikeet_kernels.kv_cache import BLOCK_SIZE
from tests.support.kernel_rig import assert_within, chunk

_CODE_STEP = 4 / 127  # of a standard normal head, whose largest number is seldom above 4


@dataclass
class Case:
    """`steps` has a list for each step, of how many tokens each sequence adds.

    The angles are an input like any other, so both back ends round the very same keys into their caches.
    """

    steps: list
    size: int = 32
    kv_heads: int = 2
    group: int = 2
    pairs: int | None = None
    window: int | None = None
    sharpness: float = 1.0  # the standard deviation of the scores
    cap: float | None = None
    sinks: bool = False
    quantized: bool = False
    shared: bool = False  # whether the result is that of a second op, which only reads the cache

    def __post_init__(self):
        self.lengths = [sum(counts) for counts in zip(*self.steps, strict=True)]
        tokens, width = sum(self.lengths), self.kv_heads * self.size
        turns = torch.rand(tokens, self.pairs or self.size // 2) * math.tau
        self.q, self.k, self.v = (torch.randn(tokens, width * count) for count in (self.group, 1, 1))
        self.angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        self.sink_logits = 3 + 2 * torch.randn(self.kv_heads * self.group) if self.sinks else None
        # Each sequence also holds a block that it hasn't reached.
        needs = [math.ceil(length / BLOCK_SIZE) + 1 for length in self.lengths]
        self.blocks = [ids.tolist() for ids in torch.randperm(sum(needs)).split(needs)]

    def make_cache(self, rig):
        shape = CacheShape(2, self.kv_heads, self.size, self.quantized)
        return rig.backend.make_cache(shape, sum(map(len, self.blocks)))

    def compile(self, rig, cache, *inputs):
        sinks = rig.backend.pack_vector(self.sink_logits) if self.sinks else None
        attention = Attention(cache, 1, self.sharpness / math.sqrt(self.size), self.window, self.cap, sinks)

        def forward(ops, q, k, v, angles):
            out = ops.attend(q, k, v, angles, attention)
            return ops.attend(q, None, None, angles, attention) if self.shared else out

        return rig.compile(forward, *inputs, self.angles)

    def fill(self, rig, cache, value):
        step = self.compile(rig, cache, *(torch.full_like(x, value) for x in (self.q, self.k, self.v)))
        step([chunk([0] * len(blocks) * BLOCK_SIZE, blocks=blocks) for blocks in self.blocks])

    def run(self, rig, cache=None):
        step = self.compile(rig, self.make_cache(rig) if cache is None else cache, self.q, self.k, self.v)
        done, out = [0] * len(self.lengths), torch.full_like(self.q, torch.nan)
        for counts in self.steps:
            chunks = []
            for index, count in enumerate(counts):
                first = sum(self.lengths[:index]) + done[index]
                if count:
                    chunks.append(chunk(range(first, first + count), done[index], self.blocks[index]))
                done[index] += count
            out[[token for each in chunks for token in each.tokens]] = step(chunks)
        return out

    def check(self, native, reference):
        expected = self.run(reference)
        # The values are independent, so a row's size is the root of the sum of its squared products. A
        # weight errs by its own rounding and by its score's, which grows with the scores.
        size = expected.square().mean(dim=1, keepdim=True).sqrt()
        relative = native.tolerance(self.size + max(self.lengths)) * math.hypot(1, self.sharpness)
        if self.quantized:  # A number on the edge between two codes may get either.
            relative += _CODE_STEP * math.hypot(1, self.sharpness)
        assert_within(self.run(native), expected, relative * size + native.output_rounding * expected.abs())
