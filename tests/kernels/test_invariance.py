"""A whole pass gives the same bits in any batch, under any chunking and with any number of threads."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lorikeet_kernels.interface import Activation, Attention, CacheShape, Norm, Rotary, Update
from tests.support.kernel_rig import (
    BFLOAT16_ROUNDING,
    Rig,
    assert_same_bits,
    assert_within,
    chunk,
    matrix,
    term,
    update,
)

VOCAB, WIDTH, INNER, HEAD = 67, 44, 1043, 22
WINDOWS = [None, 47]  # one for each layer
LAYER = [(WIDTH, (6 * HEAD, 2 * HEAD, 2 * HEAD)), (6 * HEAD, (WIDTH,)), (WIDTH, (INNER, INNER))]
SITES = [*LAYER, (INNER, (WIDTH,))] * len(WINDOWS) + [(WIDTH, (VOCAB,))]
EMBEDDING, NORM = len(SITES), len(SITES) + 1
LENGTHS = [135, 1, 17, 66, 9]
BLOCKS_EACH = 9


class Model:
    """A small transformer with awkward sizes, and a few sequences. It is the same on every rig."""

    def __init__(self, rig):
        torch.manual_seed(1)
        self.table = rig.backend.pack(torch.randn(VOCAB, WIDTH))
        self.norm = Norm(0.5 + torch.rand(WIDTH), 1e-5, site=NORM)
        self.layer_norm = Norm(0.5 + torch.rand(WIDTH), 1e-5, torch.randn(WIDTH) / 4)
        self.sites = [
            rig.projection(
                [matrix(n, in_features) for n in out_features],
                [torch.randn(n) / 4 for n in out_features],
                site,
            )
            for site, (in_features, out_features) in enumerate(SITES)
        ]
        self.cache = rig.backend.make_cache(CacheShape(len(WINDOWS), 2, HEAD), BLOCKS_EACH * len(LENGTHS))
        self.step = rig.backend.compile(self.forward)
        small = {site: update(term(4, *shape, scale=0.5)) for site, shape in enumerate(SITES)}
        large = {site: update(term(50, *SITES[site]), term(3, *SITES[site], [0])) for site in (0, 3, 6, 8)}
        for site, (_, out_features) in enumerate(SITES):  # as DoRA and saved biases have them
            gains, shifts = (
                {part: middle + torch.randn(n) / 9 for part, n in enumerate(out_features)}
                for middle in (1, 0)
            )
            large[site] = Update(large.get(site, Update()).terms, gains, shifts)
        large[EMBEDDING] = Update((term(50, VOCAB, [WIDTH]),), {0: 0.5 + torch.rand(WIDTH)})
        large[NORM] = Update(gains={0: 0.5 + torch.rand(WIDTH)})
        small, large = map(rig.backend.pack_adapter, (small, large))
        self.adapters = [small, large, None, large, small]
        self.tokens = [torch.randint(VOCAB, (length,)).tolist() for length in LENGTHS]

    def forward(self, ops):
        x, angles = (
            ops.embed(self.table, 1.5, EMBEDDING),
            ops.rotary_angles(Rotary(100 ** -(torch.arange(8)[None] / 8))),
        )
        for layer, window in enumerate(WINDOWS):
            qkv, out, gated, down = self.sites[4 * layer : 4 * layer + 4]
            attention = Attention(self.cache, layer, HEAD**-0.5, window, cap=[None, 3.0][layer])
            norm, activation = [self.norm, self.layer_norm][layer], Activation(["silu", "gelu"][layer])
            x = ops.linear_residual(x, ops.attend(*ops.linear(x, norm, qkv), angles, attention), out)
            inner = ops.linear_activation(x, norm, gated, activation)
            x = ops.linear_residual(x, inner, down, [None, self.norm][layer])
        return ops.linear(ops.keep_outputs(x), self.norm, self.sites[-1])[0]

    def run(self, steps, seed=0):
        """Every sequence's logits. A step is a list of (sequence, how many tokens it adds)."""
        ids = random.Random(seed).sample(range(BLOCKS_EACH * len(LENGTHS)), BLOCKS_EACH * len(LENGTHS))
        logits = [[] for _ in LENGTHS]
        for step in steps:
            chunks = []
            for index, count in step:
                done, blocks = len(logits[index]), ids[index :: len(LENGTHS)]
                tokens = self.tokens[index][done : done + count]
                chunks.append(chunk(tokens, done, blocks, self.adapters[index], count))
            results = self.step(chunks).clone().split([count for _, count in step])
            for (index, _), rows in zip(step, results, strict=True):
                logits[index].extend(rows)
        return torch.stack([row for rows in logits for row in rows])


ALONE = [[pair] for pair in enumerate(LENGTHS)]
TOGETHER = [list(enumerate(LENGTHS))]


def random_steps(seed):
    chance, left = random.Random(seed), list(LENGTHS)
    while waiting := [index for index, count in enumerate(left) if count]:
        batch = chance.sample(waiting, chance.randint(1, len(waiting)))
        step = [(index, min(left[index], chance.choice([1, 1, 2, 5, 13, 16, 50]))) for index in batch]
        for index, count in step:
            left[index] -= count
        yield step


@pytest.fixture(scope="module")
def alone(variant, dtype):
    return Model(Rig.native(variant, dtype, threads=1)).run(ALONE)


def test_the_pass_matches_the_reference(native, reference, dtype, alone):
    """The ops have their own, tighter tests. This one is about the buffers that they hand on and reuse."""
    expected = Model(reference).run(TOGETHER)
    # A key that differs in its last float32 bit can round to another bfloat16 on any variant.
    native = Rig(native.backend, native.exact, BFLOAT16_ROUNDING * (dtype == torch.bfloat16))
    ops = len(SITES) + len(WINDOWS)
    assert_within(alone, expected, native.tolerance(INNER) * ops**0.5 * expected.std())


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_batch_and_chunking(variant, dtype, alone, threads):
    model = Model(Rig.native(variant, dtype, threads))
    assert_same_bits(model.run(TOGETHER), alone)
    for seed in (threads, threads + 10):
        assert_same_bits(model.run(random_steps(seed), seed), alone)


def test_one_token_at_a_time(native, alone):
    steps = [[(index, 1)] for index, length in enumerate(LENGTHS) for _ in range(length)]
    assert_same_bits(Model(native).run(steps), alone)


@pytest.mark.parametrize("first", [1, 49])
def test_a_step_of_many_single_rows(variant, dtype, alone, first):
    """With AMX, one thread defers four such rows. A run of 49 rows ends in one."""
    step = [(0, first), (1, 1), (2, 3), (4, 1), (3, 1)]
    rest = [(index, LENGTHS[index] - count) for index, count in step if count < LENGTHS[index]]
    assert_same_bits(Model(Rig.native(variant, dtype, threads=1)).run([step, rest]), alone)


def test_a_shared_prefix_and_a_single_output(native, alone):
    model = Model(native)
    tokens, adapter = model.tokens[0], model.adapters[0]
    model.step([chunk(tokens[:48] + tokens[:9], 0, [7, 3, 5, 1], adapter)])
    last = model.step([chunk(tokens[48:], 48, [7, 3, 5, *range(10, 16)], adapter, outputs=1)])
    assert_same_bits(last[0], alone[len(tokens) - 1])


def test_two_passes_on_one_back_end_take_turns(native, alone):
    models = [Model(native), Model(native)]
    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(lambda model: model.run(random_steps(0)), models):
            assert_same_bits(logits, alone)
