"""Follows each job from its arrival to its end: waiting for its adapter, in the batch, and released."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lorikeet_router.errors import RequestError
from lorikeet_router.jobs import AdapterRef, Job, Occupancy, Pooling, Sampled
from lorikeet_router.scheduling.batcher import Batcher
from lorikeet_router.scheduling.plan import (
    Limits,
    Load,
    Outcome,
    Pooled,
    Result,
    Scored,
    Start,
    Step,
    Unload,
    WantedMask,
    Work,
)
from lorikeet_router.scheduling.residency import Residency
from lorikeet_router.scheduling.sequence import Sequence

# With a second step queued, the shard doesn't wait while the router deals with the first one's tokens.
STEPS_IN_FLIGHT = 2


@dataclass(slots=True)
class _Flight:
    work: list[tuple[Sequence, Work]]
    ended: list[Sequence]  # the shard is done with these, and their adapters, once it has answered


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._batcher = Batcher(limits)
        self._residency = Residency(limits.adapter_memory)
        self._sequences: dict[int, Sequence] = {}
        self._ended: list[Sequence] = []
        self._flights: deque[_Flight] = deque()
        self._constrained: set[Sequence] = set()
        self._wanted_masks: dict[int, WantedMask] = {}

    def add(self, sequence_id: int, job: Job, now: float, pooling: Pooling | None = None) -> None:
        """The job's tokens must fit in the cache, and its adapter in the pool."""
        if pooling:
            job = Job(job.prompt, 1, adapter=job.adapter, tenant=job.tenant)
        adapter_from = _last_occurrence(job.adapter.invocation, job.prompt) if job.adapter else 0
        if adapter_from is None:  # an aLoRA that isn't invoked changes nothing
            job, adapter_from = replace(job, adapter=None), 0
        sequence = Sequence(sequence_id, job, list(job.prompt), adapter_from, pooling)
        self._sequences[sequence_id] = sequence
        if job.constraint is not None:
            self._constrained.add(sequence)
            self._wanted_masks[sequence_id] = WantedMask(sequence_id, job.constraint, ())
        if job.adapter is None:
            self._batcher.add(sequence)
        else:
            self._residency.acquire(sequence_id, job.adapter, now)
            self._queue_ready()

    def cancel(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._end(sequence)

    def occupancy(self) -> Occupancy:
        running = [each.job.adapter for each in self._sequences.values() if each.blocks]
        waiting = [each.job.adapter for each in self._sequences.values() if not each.blocks]
        return Occupancy(
            waiting=len(waiting),
            running=len(running),
            used_blocks=self._limits.block_count - self._batcher.pool.free,
            running_adapters=frozenset(filter(None, running)),
            waiting_adapters=frozenset(filter(None, waiting)),
            resident_adapters=self._residency.count,
            adapter_bytes=self._residency.used_bytes,
        )

    def plan_adapters(self, now: float) -> list[Load | Unload]:
        moves = self._residency.plan(now)
        self._queue_ready()
        return moves

    def retire_adapter(self, ref: AdapterRef) -> None:
        self._residency.retire(ref)

    def count_users(self, ref: AdapterRef) -> int | None:
        return self._residency.count_users(ref)

    def adapter_loaded(self, ref: AdapterRef, digest: bytes) -> None:
        self._residency.loaded(ref, digest)
        self._queue_ready()

    def adapter_failed(self, ref: AdapterRef, error: RequestError) -> list[Outcome]:
        numbers = self._residency.failed(ref)
        for number in numbers:
            self._forget(self._sequences[number])
        return [(number, error) for number in numbers]

    def plan_masks(self) -> list[WantedMask]:
        """Each is to be answered by `mask_ready` or `cancel`, and by `mask_overdue` if that takes long."""
        wanted, self._wanted_masks = self._wanted_masks, {}
        return list(wanted.values())

    def mask_ready(self, sequence_id: int, mask: bytes, in_time: bool) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.mask, sequence.punctual = mask, in_time

    def mask_overdue(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.punctual = False

    def plan_step(self) -> Step | None:
        """The next step to send, if there is one to send now."""
        if len(self._flights) == STEPS_IN_FLIGHT or self._expects_mask():
            return None
        counts, preempted = self._batcher.next_batch()
        step, flight = Step([], [], []), _Flight([], self._ended)
        for sequence in (*self._ended, *preempted):
            if sequence.on_shard:
                sequence.on_shard = False
                step.releases.append(sequence.id)
        if not (counts or step.releases or self._ended):
            return None
        for sequence, count in counts.items():
            if not sequence.on_shard:
                sequence.on_shard = True
                tokens = tuple(sequence.tokens)
                step.starts.append(
                    Start(
                        sequence.id,
                        sequence.job,
                        tokens,
                        sequence.adapter,
                        sequence.sent_tokens,
                        sequence.rotary_length,
                        sequence.adapter_from,
                        sequence.score_from,
                        sequence.pooling,
                    )
                )
            step.work.append(_send(sequence, count))
            flight.work.append((sequence, step.work[-1]))
        self._ended = []
        self._flights.append(flight)
        return step

    def complete(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Take the shard's answer to the oldest step in flight, and return what the requests get of it."""
        flight, results = self._flights.popleft(), dict[int, Result]()
        scores: dict[int, Scored] = {}
        for number, outcome in outcomes:
            if isinstance(outcome, Scored):
                scores[number] = outcome
            else:
                results[number] = outcome
        for sequence in flight.ended:
            self._release_adapter(sequence)
        events: list[Outcome] = []
        for sequence, work in flight.work:
            sequence.steps_in_flight -= 1
            if sequence.id not in self._sequences:  # the step overran its end
                continue
            result = results.get(sequence.id)
            if isinstance(result, RequestError):
                # A NaN spreads to the earlier tokens of its chunk, which others could have shared.
                self._batcher.pool.withdraw(sequence.blocks)
                self._end(sequence)
                events.append((sequence.id, result))
                continue
            if sequence.blocks:
                self._batcher.publish(sequence, work.position + work.count)
            if scored := scores.get(sequence.id):
                sequence.scored += len(scored.tokens)
                events.append((sequence.id, scored))
            if isinstance(result, Sampled):
                events.append((sequence.id, self._append(sequence, result)))
            elif isinstance(result, Pooled):
                self._end(sequence)
                events.append((sequence.id, result))
        return events

    def _expects_mask(self) -> bool:
        """Whether the next step should wait for a constrained row's result, and briefly for its mask.

        With steps planned ahead of both, the row would be in only every third. Nobody waits for a slow mask.
        """
        return any(
            each.blocks and each.punctual and each.due and each.lacks_mask for each in self._constrained
        )

    def _append(self, sequence: Sequence, sampled: Sampled) -> Sampled:
        sequence.tokens.append(sampled.id)
        sequence.unseen -= 1
        job = sequence.job
        if sampled.id in job.end_ids:
            sampled = sampled._replace(finish="eos_token")
        elif len(sequence.tokens) - len(job.prompt) == job.max_new_tokens:
            sampled = sampled._replace(finish="length")
        if sampled.finish:
            self._end(sequence)
        elif job.constraint is not None:
            self._wanted_masks[sequence.id] = WantedMask(sequence.id, job.constraint, (sampled.id,))
        return sampled

    def _queue_ready(self) -> None:
        for number, resident in self._residency.take_ready():
            assert resident.digest is not None
            sequence = self._sequences[number]
            sequence.adapter, sequence.digest = resident.number, resident.digest
            self._batcher.add(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._constrained.discard(sequence)
        self._wanted_masks.pop(sequence.id, None)

    def _end(self, sequence: Sequence) -> None:
        self._forget(sequence)
        self._batcher.remove(sequence)
        # Even if it is off the shard for us, the step that says so may not have run yet.
        if sequence.on_shard or sequence.adapter is not None:
            self._ended.append(sequence)
        else:
            self._release_adapter(sequence)

    def _release_adapter(self, sequence: Sequence) -> None:
        if sequence.job.adapter is not None:
            self._residency.release(sequence.id, sequence.job.adapter)


def _last_occurrence(invocation: tuple[int, ...], prompt: tuple[int, ...]) -> int | None:
    """Where an adapter starts to act. One without invocation tokens always does."""
    if not invocation:
        return 0
    # As text with separators, so that the search takes linear time and matches only whole tokens.
    needle, text = (f",{','.join(map(str, tokens))}," for tokens in (invocation, prompt))
    return None if (at := text.rfind(needle)) < 0 else text.count(",", 0, at)


def _send(sequence: Sequence, count: int) -> Work:
    new_blocks = sequence.blocks[sequence.sent_blocks :]
    work = Work(sequence.id, sequence.sent_tokens, count, new_blocks, sample=count == sequence.due)
    if work.sample:
        work.mask, sequence.mask = sequence.mask, None
    sequence.sent_tokens += count
    sequence.sent_blocks = len(sequence.blocks)
    sequence.unseen += work.sample
    sequence.steps_in_flight += 1
    return work
