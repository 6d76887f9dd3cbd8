"""The real scheduler against a fake shard whose tokens depend on the blocks and adapter it is given."""

import hashlib
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

from lorikeet_router.errors import AdapterError, GenerationError, RequestError
from lorikeet_router.jobs import AdapterRef, Sampled
from lorikeet_router.scheduling.plan import Limits, Load
from lorikeet_router.scheduling.rotary import RotaryRule
from lorikeet_router.scheduling.scheduler import Scheduler

VOCAB = 50
POISON = VOCAB  # a prompt token that makes the model's output NaN
TICK_SECONDS = 0.1


def limits(**changes):
    defaults = {
        "block_size": 4,
        "block_count": 64,
        "adapter_memory": 100,
        "batch_size": 16,
        "step_tokens": 32,
        "keys_per_token": 10**6,
        "attention_span": 10**6,
        "rotary": RotaryRule(),
    }
    return Limits(**defaults | changes)


def adapter(name, content=None, size=10, invocation=()):
    """The version stands for the content. An adapter whose content is "broken" fails to load."""
    return AdapterRef(Path(name), content or name, size, invocation)


def digest_of(ref):
    return None if ref is None else hashlib.sha256(ref.version.encode()).digest()


def next_token(cache, seed):
    return hash((seed, *cache)) % VOCAB


def cache_entry(digest, token, earlier, rotary, rotary_length):
    """Like a real key and value, it depends on the adapter, its frequencies and every entry before it."""
    row = max(0, max(rotary_length, len(earlier) + 1) - rotary.switch) if rotary.switch else 0
    return hash((int.from_bytes(digest or b"\1"), token, min(row, 1) if rotary.recomputes else row, *earlier))


def solo_run(job, rotary):
    """As transformers' `generate` does it."""
    cache, answer, invocation = [], [], job.adapter.invocation if job.adapter else ()
    starts = [at for at in range(len(job.prompt)) if job.prompt[at : at + len(invocation)] == invocation]
    adapter_from = max(starts, default=math.inf) if invocation else 0
    while len(answer) < job.max_new_tokens and not (answer and answer[-1] in job.end_ids):
        tokens = [*job.prompt, *answer]
        if rotary.recomputes and len(tokens) == rotary.switch + 1:
            cache = []
        for token in tokens[len(cache) :]:
            digest = digest_of(job.adapter) if len(cache) >= adapter_from else None
            cache.append(cache_entry(digest, token, cache, rotary, len(tokens)))
        answer.append(next_token(cache, job.sampling.seed))
    return answer


@dataclass
class ShardSequence:
    tokens: list
    adapter: int | None
    seed: int
    rotary_length: int
    adapter_from: int
    blocks: list = field(default_factory=list)


class FakeShard:
    def __init__(self, limits):
        self.limits = limits
        self.slots = [-1] * (limits.block_count * limits.block_size)
        self.sequences = {}
        self.adapters = {}  # number -> ref; loads that are under way count too
        self.loaded = set()

    def begin_load(self, load):
        self.adapters[load.adapter] = load.ref
        assert sum(ref.size_bytes for ref in self.adapters.values()) <= self.limits.adapter_memory

    def unload(self, number):
        assert all(sequence.adapter != number for sequence in self.sequences.values())
        self.loaded.remove(number)
        del self.adapters[number]

    def run(self, step):
        for number in step.releases:
            self.sequences.pop(number, None)
        for start in step.starts:
            assert start.sequence not in self.sequences
            assert start.adapter is None or start.adapter in self.loaded
            self.sequences[start.sequence] = ShardSequence(
                list(start.tokens),
                start.adapter,
                start.job.sampling.seed,
                start.rotary_length,
                start.adapter_from,
            )
        assert len(self.sequences) <= self.limits.batch_size
        assert sum(work.count for work in step.work if work.count > 1) <= self.limits.step_tokens
        results = [(work.sequence, self._compute(work)) for work in step.work]
        return [(number, result) for number, result in results if result is not None]

    def _compute(self, work):
        if work.sequence not in self.sequences:
            return GenerationError("lost")
        sequence, size = self.sequences[work.sequence], self.limits.block_size
        sequence.blocks += work.new_blocks
        end = work.position + work.count
        assert work.count > 0 and work.sample == (end == len(sequence.tokens)) and end <= len(sequence.tokens)
        slots = [sequence.blocks[position // size] * size + position % size for position in range(end)]
        digest = (
            digest_of(self.adapters.get(sequence.adapter)) if work.position >= sequence.adapter_from else None
        )
        cache = [self.slots[slot] for slot in slots[: work.position]]
        for position in range(work.position, end):
            cache.append(
                cache_entry(
                    digest, sequence.tokens[position], cache, self.limits.rotary, sequence.rotary_length
                )
            )
            self.slots[slots[position]] = cache[-1]
        if not work.sample:
            return None
        if POISON in sequence.tokens:
            del self.sequences[work.sequence]
            return GenerationError("NaN")
        sequence.tokens.append(next_token(cache, sequence.seed))
        return Sampled(sequence.tokens[-1], 0.0)


class Simulation:
    """One tick runs one step. With an `rng`, steps, answers and loads are delayed at random."""

    def __init__(self, limits, rng=None):
        self.scheduler, self.shard, self.rng = Scheduler(limits), FakeShard(limits), rng
        self.ticks = 0
        self.jobs, self.answers, self.endings, self.cached = [], [], {}, {}
        self.starts, self.loads, self.steps = Counter(), Counter(), []
        self.stalled = set()  # refs whose loads don't finish for now
        self._sent, self._answered, self._loading = deque(), deque(), []

    def submit(self, job):
        self.jobs.append(job)
        self.answers.append([])
        self.scheduler.add(len(self.jobs) - 1, job, self.ticks * TICK_SECONDS)
        return len(self.jobs) - 1

    def cancel(self, number):
        self.scheduler.cancel(number)
        self.endings.setdefault(number, "cancelled")

    @property
    def open(self):
        return [number for number in range(len(self.jobs)) if number not in self.endings]

    def tick(self):
        self.ticks += 1
        self._plan()
        if self._sent and self._happens(0.9):
            self._answered.append(self.shard.run(self._sent.popleft()))
        if self._answered and self._happens(0.9):
            self._deliver(self.scheduler.complete(self._answered.popleft()))
        for load in [load for load in self._loading if load.ref not in self.stalled and self._happens(0.3)]:
            self._loading.remove(load)
            if load.ref.version == "broken":
                del self.shard.adapters[load.adapter]
                self._deliver(self.scheduler.adapter_failed(load.ref, AdapterError("broken")))
            else:
                self.shard.loaded.add(load.adapter)
                self.scheduler.adapter_loaded(load.ref, digest_of(load.ref))

    def run_until(self, done, ticks=20_000):
        for _ in range(ticks):
            if done():
                return
            self.tick()
        raise AssertionError(f"not done after {ticks} ticks; open: {self.open[:10]}")

    def finish(self):
        """Run to the end, and check every answer and that nothing is left held."""
        self.run_until(lambda: not self.open)
        self.run_until(lambda: self._plan() or not (self._sent or self._answered or self._loading))
        for number, job in enumerate(self.jobs):
            ending, answer = self.endings[number], self.answers[number]
            if isinstance(ending, RequestError):
                assert not answer
                assert POISON in job.prompt or job.adapter.version == "broken"
                continue
            expected = solo_run(job, self.shard.limits.rotary)
            assert answer == (expected[: len(answer)] if ending == "cancelled" else expected), number
            assert ending in ("cancelled", "eos_token" if expected[-1] in job.end_ids else "length")
        assert not self.shard.sequences
        assert self.scheduler._batcher.pool.free == self.shard.limits.block_count
        assert not self.scheduler._sequences
        # Only if no adapter is still held can one that takes the whole pool be loaded at once.
        self.scheduler._residency.acquire(-1, adapter("whole", size=self.shard.limits.adapter_memory), 0)
        assert isinstance(self.scheduler.plan_adapters(0)[-1], Load)

    def _happens(self, chance):
        return self.rng is None or self.rng.random() < chance

    def _plan(self):
        for move in self.scheduler.plan_adapters(self.ticks * TICK_SECONDS):
            if isinstance(move, Load):
                self.shard.begin_load(move)
                self._loading.append(move)
                self.loads[move.ref] += 1
            else:
                self.shard.unload(move.adapter)
        while step := self.scheduler.plan_step():
            self._sent.append(step)
            self.steps.append(step)
            for start in step.starts:
                self.starts[start.sequence] += 1
                self.cached.setdefault(start.sequence, start.cached_tokens)

    def _deliver(self, events):
        for number, result in events:
            assert number not in self.endings
            if isinstance(result, RequestError):
                self.endings[number] = result
                continue
            self.answers[number].append(result.id)
            if result.finish:
                self.endings[number] = result.finish
