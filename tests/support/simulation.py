"""The real scheduler against a fake shard whose tokens depend on the cache and adapter that it is given."""

import hashlib
import math
import zlib
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from lorikeet_router.engine.interface import AdapterRef, Job, SampledToken
from lorikeet_router.errors import AdapterError, GenerationError, RequestError
from lorikeet_router.scheduling.adapter_pool import LOADS_AT_ONCE
from lorikeet_router.scheduling.plan import (
    AdapterLoad,
    PoolingOutput,
    PromptLogprobs,
    SchedulerLimits,
    StateLostError,
)
from lorikeet_router.scheduling.rotary import RotaryRule
from lorikeet_router.scheduling.scheduler import Scheduler

VOCAB = 50
POISON = VOCAB  # a prompt token that makes the model's output NaN
KILLER = VOCAB + 1  # one that kills the shard
FAULTY = VOCAB + 2  # one that makes its forward pass fail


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
    return SchedulerLimits(**defaults | changes)


def adapter(name, content=None, size=10, invocation=()):
    """The version stands for the content. Loading "broken" fails, and loading "fatal" kills the shard."""
    return AdapterRef(Path(name), content or name, size, invocation)


def digest_of(ref):
    return None if ref is None else hashlib.sha256(ref.version.encode()).digest()


@dataclass
class Thirds:
    """A constraint under which a third of the ids are allowed; which, depends on all tokens so far."""

    ticks: int = 0  # that a mask takes; more than 1 is overdue
    fails_at: int | None = None
    taken: list = field(default_factory=list)


def mask_after(answer):
    return bytes(range(hash(tuple(answer)) % 3, VOCAB, 3))  # the scheduler doesn't look inside


def next_token(tokens, seen, seed, mask):
    """Mostly the one that followed the last token before, so that drafts are often right."""
    allowed, draw = mask or range(VOCAB), hash((seed, *seen))
    followers = [after for before, after in pairwise(tokens) if before == tokens[-1] and after in allowed]
    return followers[-1] if followers and draw % 7 else allowed[draw % len(allowed)]


def cache_entry(digest, token, cache, limits, rotary_length, job, windowed, state):
    """Like a real key and value, it depends on the adapter, its frequencies and the entries that it sees.

    It also depends on the tenant and the salt, so that a block shared across those gives a wrong answer.
    `windowed` has the entries as the window's blocks hold them, and the recurrent state is the last entry.
    """
    token += zlib.crc32((job.tenant + job.cache_salt.upper()).encode(errors="replace")) << 8
    rotary, earlier = limits.rotary, cache[max(0, len(cache) + 1 - limits.attention_span) :]
    row = max(0, max(rotary_length, len(cache) + 1) - rotary.switch) if rotary.switch else 0
    if limits.window_block_count:
        earlier += windowed[max(0, len(cache) + 1 - limits.window) :]
    if limits.slot_count and cache:
        earlier.append(state)
    return hash((int.from_bytes(digest or b"\1"), token, min(row, 1) if rotary.recomputes else row, *earlier))


def solo_run(job, limits):
    """The answer as transformers' `generate` finds it, and the outputs for the prompt and for the answer."""
    cache, answer, outputs_after, invocation = [], [], [], job.adapter.invocation if job.adapter else ()
    starts = [at for at in range(len(job.prompt)) if job.prompt[at : at + len(invocation)] == invocation]
    adapter_from = max(starts, default=math.inf) if invocation else 0
    while len(answer) < job.max_new_tokens and not (answer and answer[-1] in job.stop_token_ids):
        tokens = [*job.prompt, *answer]
        if limits.rotary.recomputes and len(tokens) == limits.rotary.switch + 1:
            cache = []
        for token in tokens[len(cache) :]:
            digest = digest_of(job.adapter) if len(cache) >= adapter_from else None
            cache.append(
                cache_entry(digest, token, cache, limits, len(tokens), job, cache, cache and cache[-1])
            )
        if not answer:
            outputs = cache.copy()
        answer.append(
            next_token(tokens, cache[-1:], job.sampling.seed, job.constraint and mask_after(answer))
        )
        outputs_after.append(cache[-1])
    return answer, outputs, outputs_after


@dataclass
class ShardSequence:
    tokens: list
    adapter: int | None
    job: Job
    rotary_length: int
    adapter_from: int
    scored: range
    pooled: list | None
    blocks: list = field(default_factory=list)
    window_blocks: list = field(default_factory=list)
    has_lost_state: bool = False


class ShardDiedError(Exception):
    pass


class FakeShard:
    def __init__(self, limits):
        self.limits = limits
        self.slots = [-1] * (limits.block_count * limits.block_size)
        self.window_slots = [-1] * (limits.window_block_count * limits.block_size)
        self.states = [-1] * limits.slot_count
        self.fails_once = False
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
                start.job,
                start.rotary_length,
                start.adapter_from,
                range(0) if start.score_from is None else range(start.score_from, len(start.job.prompt) - 1),
                [] if start.pooling else None,
            )
        assert len(self.sequences) <= self.limits.batch_size
        assert sum(work.count for work in step.work if work.count > 1) <= self.limits.step_tokens
        writers = {slot: work.sequence for work in step.work for _, slot in work.state_writes}
        assert len(writers) == sum(len(work.state_writes) for work in step.work)
        for work in step.work:
            assert not (work.position and writers) or writers.get(work.slot, work.sequence) == work.sequence
        self._fail_together(
            [work for work in step.work if work.sequence in self.sequences and not (work.alone or work.guess)]
        )
        return [(work.sequence, result) for work in step.work for result in self._compute(work)]

    def _fail_together(self, batch):
        """If their pass fails, it has written nonsense. Those whose start it overwrote can't be retried."""
        if self.fails_once or any(map(self._is_faulty, batch)):
            for work in batch:
                for _, slot in work.state_writes:
                    self.states[slot] = -2
                    self.sequences[work.sequence].has_lost_state |= slot == work.slot and work.position > 0
        self.fails_once = False

    def _is_faulty(self, work):
        return FAULTY in self.sequences[work.sequence].tokens[work.position : work.position + work.count]

    def _compute(self, work):
        if work.sequence not in self.sequences:
            return [GenerationError("lost")]
        sequence = self.sequences[work.sequence]
        if sequence.has_lost_state:
            return [StateLostError("state")]
        if self._is_faulty(work):
            del self.sequences[work.sequence]
            return [GenerationError("failed")]
        sequence.blocks += work.new_blocks
        sequence.window_blocks += work.new_window_blocks
        if work.guess:
            return self._guess(work, sequence)
        end = work.position + work.count
        assert work.count > 0 and work.sample == (end == len(sequence.tokens)) and end <= len(sequence.tokens)
        tokens = sequence.tokens + list(work.drafts)
        if KILLER in tokens[work.position : end]:
            raise ShardDiedError
        cache = self._forward(work, sequence, tokens[: end + len(work.drafts)])
        scored = [
            SampledToken(sequence.tokens[at + 1], cache[at])
            for at in range(work.position, end)
            if at in sequence.scored
        ]
        results = [PromptLogprobs(tuple(scored))] if scored else []
        if sequence.pooled is not None:
            sequence.pooled += cache[work.position :]
        if not work.sample:
            return results
        if POISON in sequence.tokens:
            del self.sequences[work.sequence]
            return [GenerationError("NaN")]
        if sequence.pooled is not None:
            return [PoolingOutput(sequence.pooled)]
        for drafts, draft in enumerate([*work.drafts, None]):
            mask, seen = work.masks and work.masks[drafts], cache[end + drafts - 1 : end + drafts]
            sequence.tokens.append(next_token(sequence.tokens, seen, sequence.job.sampling.seed, mask))
            results.append(SampledToken(sequence.tokens[-1], seen[0]))
            if sequence.tokens[-1] != draft:
                break
        return results

    def _guess(self, work, sequence):
        """Draft with a copy that is sometimes wrong, and that leaves nonsense wherever it writes."""
        assert work.position == len(sequence.tokens) - 1 and not work.sample
        tokens, size = list(sequence.tokens), self.limits.block_size
        for _ in range(work.guess):
            seen = self._forward(replace(work, state_writes=()), sequence, tokens)[-1:]
            mask = work.masks[0] if work.masks and len(tokens) == len(sequence.tokens) else None
            token = next_token(tokens, seen, sequence.job.sampling.seed, mask)
            tokens.append(token if seen[0] % 8 else 0)
        for at in range(work.position, len(tokens) - 1):
            self.slots[sequence.blocks[at // size] * size + at % size] = -3
        for _, slot in work.state_writes:
            self.states[slot] = -3
        return [SampledToken(token, 0) for token in tokens[len(sequence.tokens) :]]

    def _forward(self, work, sequence, tokens):
        """Compute the work's entries from those that are stored, and return all the sequence's."""
        limits, size, acts = self.limits, self.limits.block_size, work.position >= sequence.adapter_from
        digest = digest_of(self.adapters.get(sequence.adapter)) if acts else None
        stores = [(self.slots, sequence.blocks)]
        if limits.window_block_count:
            stores.append((self.window_slots, sequence.window_blocks))
        seen = [
            [store[table[at // size] * size + at % size] for at in range(work.position)]
            for store, table in stores
        ]
        cache, state = seen[0], limits.slot_count and self.states[work.slot]
        for at in range(work.position, len(tokens)):
            state = cache_entry(
                digest, tokens[at], cache, limits, sequence.rotary_length, sequence.job, seen[-1], state
            )
            for entries, (store, table) in zip(seen, stores, strict=True):
                entries.append(state)
                store[table[at // size] * size + at % size] = state
        assert sorted(work.state_writes) == list(work.state_writes)
        for count, slot in work.state_writes:
            self.states[slot] = cache[work.position + count - 1]
        return cache


class Simulation:
    """One tick runs one step. With an `rng`, steps, answers and loads are delayed at random."""

    def __init__(self, limits, rng=None):
        self.scheduler, self.shard, self.rng = Scheduler(limits), FakeShard(limits), rng
        self.ticks = self.deaths = self.evicted_users = 0
        self.tick_seconds = 0.1
        self.jobs, self.answers, self.endings, self.cached = [], [], {}, {}
        self.starts, self.loads, self.steps = Counter(), Counter(), []
        self.outputs = []  # for each job, those of its prompt's positions that were scored or pooled
        self.logprobs = []  # of its answer; they are the cache's entries, which show any wrong block
        self._masks = []  # (the tick at which it was asked for, the MaskRequest)
        self.stalled = set()  # refs whose loads don't finish for now
        self._sent, self._answered, self._loading = deque(), deque(), []

    def submit(self, job, pooling=None):
        self.jobs.append(job)
        self.answers.append([])
        self.outputs.append([])
        self.logprobs.append([])
        self.scheduler.add(len(self.jobs) - 1, job, self.now, pooling)
        return len(self.jobs) - 1

    def cancel(self, number):
        self.scheduler.cancel(number)
        self.endings.setdefault(number, "cancelled")

    def pause(self, mode):
        self.scheduler.pause(mode, self.now)
        if mode == "abort":
            for number in self.open:
                count = len(self.answers[number]) + 1
                self.jobs[number] = replace(self.jobs[number], max_new_tokens=count)

    def resume(self):
        self.scheduler.resume(self.now)

    def kill_shard(self):
        """What it had computed but not yet answered is lost too."""
        self.shard, self.deaths = FakeShard(self.shard.limits), self.deaths + 1
        self._sent, self._answered, self._loading = deque(), deque(), []
        self._deliver(self.scheduler.shard_lost())

    @property
    def now(self):
        return self.ticks * self.tick_seconds

    @property
    def open(self):
        return [number for number in range(len(self.jobs)) if number not in self.endings]

    def tick(self):
        self.ticks += 1
        self._plan()  # as the engine does, before any mask can be ready
        self._answer_masks()
        self._plan()
        try:
            self._run_shard()
        except ShardDiedError:
            self.kill_shard()

    def _run_shard(self):
        if self._sent and self._happens(0.9):
            self._answered.append(self.shard.run(self._sent.popleft()))
        if self._answered and self._happens(0.9):
            self._deliver(self.scheduler.complete(self._answered.popleft()))
        for load in [load for load in self._loading if load.ref not in self.stalled and self._happens(0.3)]:
            self._loading.remove(load)
            if load.ref.version == "fatal":
                raise ShardDiedError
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
        self.resume()
        self.run_until(lambda: not self.open)
        self.run_until(lambda: self._plan() or not (self._sent or self._answered or self._loading))
        for number, job in enumerate(self.jobs):
            ending, answer = self.endings[number], self.answers[number]
            if isinstance(ending, RequestError):
                if str(ending) == "grammar":
                    assert len(answer) >= job.constraint.fails_at
                    continue
                assert not answer
                version = job.adapter and job.adapter.version
                if "process failed" in str(ending):
                    assert KILLER in job.prompt or version == "fatal"
                else:
                    assert POISON in job.prompt or FAULTY in job.prompt or version == "broken"
                continue
            wanted = replace(job, max_new_tokens=len(answer) or 1) if ending == "cancelled" else job
            expected, outputs, outputs_after = solo_run(wanted, self.shard.limits)
            if ending == "pooled":
                assert (answer, self.outputs[number]) == ([], outputs), number
                continue
            if answer:
                assert self.outputs[number] == (outputs[:-1] if job.prompt_logprobs else []), number
            assert answer == (expected[: len(answer)] if ending == "cancelled" else expected), number
            assert self.logprobs[number] == outputs_after[: len(answer)], number
            assert ending in ("cancelled", "eos_token" if expected[-1] in job.stop_token_ids else "length")
        assert not self.shard.sequences
        assert not any(group.pool.used for group in self.scheduler._batcher.cache.groups)
        assert not (
            self.scheduler._sequences or self.scheduler._constrained or self.scheduler._speculation.drafting
        )
        assert not (self.scheduler._batcher._queue._groups or self.scheduler._quarantine._records)
        # Only if no adapter is still held can one that takes the whole pool be loaded at once.
        for ref in list(self.scheduler.pins.elements()):
            self.scheduler.unpin(ref)
        assert not (self.scheduler.has_waiters or self.scheduler._batcher._prefilling)
        self.scheduler.add(
            -1, Job((1,), 1, adapter=adapter("whole", size=self.shard.limits.adapter_memory)), 0
        )
        assert isinstance(self.scheduler.plan_adapters(0)[-1], AdapterLoad)

    def _happens(self, chance):
        return self.rng is None or self.rng.random() < chance

    def _answer_masks(self):
        for entry in list(self._masks):
            waited, wanted = self.ticks - entry[0], entry[1]
            constraint = wanted.constraint
            if waited < constraint.ticks:
                if waited == 1:
                    self.scheduler.mask_overdue(wanted.sequence)
                continue
            self._masks.remove(entry)
            constraint.taken += wanted.taken
            if constraint.fails_at is None or len(constraint.taken) < constraint.fails_at:
                masks = [mask_after(constraint.taken)]
                for count, draft in enumerate(wanted.drafts, 1):
                    if draft not in masks[-1]:
                        break
                    masks.append(mask_after([*constraint.taken, *wanted.drafts[:count]]))
                self.scheduler.mask_ready(wanted.sequence, masks, waited <= 1)
            elif wanted.sequence not in self.endings:
                self.scheduler.cancel(wanted.sequence)
                self._deliver([(wanted.sequence, GenerationError("grammar"))])

    def _plan(self):
        self._masks += [(self.ticks, wanted) for wanted in self.scheduler.plan_masks()]
        for move in self.scheduler.plan_adapters(self.now):
            if isinstance(move, AdapterLoad):
                self.shard.begin_load(move)
                self._loading.append(move)
                self.loads[move.ref] += 1
                assert len(self._loading) <= LOADS_AT_ONCE
            else:
                assert self.shard.adapters[move.adapter] not in self.scheduler.pins
                self.shard.unload(move.adapter)
        self.evicted_users += any(each.losing_adapter for each in self.scheduler._leaving)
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
            elif isinstance(result, PoolingOutput):
                self.outputs[number], self.endings[number] = result.vector, "pooled"
            elif isinstance(result, PromptLogprobs):
                assert not self.answers[number]
                self.outputs[number] += [each.logprob for each in result.tokens]
            else:
                self.answers[number].append(result.id)
                self.logprobs[number].append(result.logprob)
                if result.finish:
                    self.endings[number] = result.finish
