"""The scheduler: turns events and the time into steps, adapter loads and requests for grammar masks.

A job becomes a Sequence, which passes through the Quarantine (at once, unless a shard has crashed), waits in
the AdapterPool for its adapter, and then waits and runs in the Batcher.

A pause takes sequences back to before the Quarantine. They hold no blocks, adapter or place in the batch
there, so an adapter can always be loaded meanwhile. They find their full blocks again in the prefix cache.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lorikeet_router.engine.interface import AdapterRef, Job, Occupancy, PauseMode, Pooling, SampledToken
from lorikeet_router.errors import AdapterError, GenerationError, RequestError
from lorikeet_router.scheduling.adapter_pool import AdapterPool
from lorikeet_router.scheduling.batcher import Batcher
from lorikeet_router.scheduling.plan import (
    AdapterLoad,
    AdapterUnload,
    MaskRequest,
    Outcome,
    Output,
    PromptLogprobs,
    SchedulerLimits,
    SchedulerOutput,
    Start,
    StateLostError,
    Work,
)
from lorikeet_router.scheduling.quarantine import STRIKES_TO_FAIL, Quarantine
from lorikeet_router.scheduling.sequence import Sequence
from lorikeet_router.scheduling.speculation import Speculation
from lorikeet_router.scheduling.time_slices import PATIENCE

# With a second step queued, the shard doesn't wait while the router deals with the first one's tokens.
STEPS_IN_FLIGHT = 2
_CRASHING_REQUEST = (
    f"the model's process failed at least {STRIKES_TO_FAIL} times on this request, "
    "the last time with no other; change the prompt or the adapter, and see the server's log for the cause"
)
_CRASHING_ADAPTER = (
    f"the model's process failed or hung at least {STRIKES_TO_FAIL} times while loading it; "
    "see the server's log for the cause"
)


@dataclass(slots=True)
class _StepInFlight:
    work: list[tuple[Sequence, Work]]
    leaving: list[Sequence]  # once the shard has answered, it is done with these and with their adapters


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.is_paused = False
        self._parked: dict[Sequence, None] = {}  # frozen, and holding nothing any more
        self._limits = limits
        self._batcher = Batcher(limits)
        self._adapters = AdapterPool(limits.adapter_memory)
        self._sequences: dict[int, Sequence] = {}
        self._leaving: list[Sequence] = []  # ended, or losing their adapters; the next step releases them
        self._in_flight: deque[_StepInFlight] = deque()
        self._quarantine = Quarantine()
        self._constrained: set[Sequence] = set()
        self._speculation = Speculation(limits)
        self._mask_requests: dict[int, MaskRequest] = {}
        self._now = 0.0  # as of the last call that told the time

    @property
    def has_waiters(self) -> bool:
        """Whether the passing of time alone may change the plan, because a sequence may become overdue."""
        return self._adapters.has_pending or self._batcher.is_contended

    @property
    def is_isolating_suspect(self) -> bool:
        """Whether a suspect sequence runs alone now, and so would be blamed for any crash."""
        return self._quarantine.is_isolating

    @property
    def has_suspects(self) -> bool:
        """Whether some sequence has yet to get past the token at which a shard crashed."""
        return self._quarantine.has_strikes

    def add(self, sequence_id: int, job: Job, now: float, pooling: Pooling | None = None) -> None:
        """Add a job whose tokens fit in the KV cache. Raises AdapterError if its adapter can never fit."""
        if pooling:
            job = replace(job, max_new_tokens=1, prompt_logprobs=False, constraint=None)
        adapter_from = _last_occurrence(job.adapter.invocation, job.prompt) if job.adapter else 0
        if adapter_from is None:  # an aLoRA that isn't invoked changes nothing
            job, adapter_from = replace(job, adapter=None), 0
        if job.adapter is not None:
            self._adapters.check_fits(job.adapter)
        sequence = Sequence(sequence_id, job, list(job.prompt), job.max_new_tokens, adapter_from, pooling)
        sequence.cache_salt = job.cache_salt if self._limits.prefix_caching else job.sample_group or None
        sequence.prompt_hash = hash((job.tenant, sequence.cache_salt, job.adapter, job.prompt))
        sequence.overdue_at = now + PATIENCE
        self._sequences[sequence_id] = sequence
        if job.constraint is not None:
            self._constrained.add(sequence)
            self._mask_requests[sequence_id] = MaskRequest(sequence_id, job.constraint, ())
        if self.is_paused and not job.is_probe:
            sequence.is_frozen, self._parked[sequence] = True, None
        else:
            self._quarantine.hold(sequence)
            self._leave_quarantine()

    def cancel(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._end(sequence)

    def pause(self, mode: PauseMode, now: float) -> None:
        """Hold new sequences back until `resume`. The open ones are dealt with once `is_quiet`."""
        if mode == "abort":
            self.resume(now)  # frozen sequences end too
        self.is_paused = True
        for sequence in self._sequences.values():
            if mode == "abort":
                # Ending at the next token gives every answer a last token, which carries its finish reason.
                sequence.max_new_tokens = sequence.generated + 1
            elif mode == "keep" and not (sequence.is_frozen or sequence.job.is_probe):
                self._freeze(sequence)

    @property
    def is_quiet(self) -> bool:
        """Whether nothing but probes can have an output before `resume`."""
        return all(each in self._parked or each.job.is_probe for each in self._sequences.values())

    def resume(self, now: float) -> None:
        for sequence in self._sequences.values():
            if sequence.is_frozen:
                sequence.is_frozen, sequence.overdue_at = False, now + PATIENCE
            if sequence in self._parked:
                self._quarantine.hold(sequence)
        self.is_paused, self._parked = False, {}

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        if recompute_running:
            for sequence in list(self._batcher.running):
                self._evict(sequence)
        self._batcher.cache.withdraw_all()

    def occupancy(self) -> Occupancy:
        running = [each.job.adapter for each in self._sequences.values() if each.blocks]
        waiting = [each.job.adapter for each in self._sequences.values() if not each.blocks]
        cache = self._batcher.cache
        return Occupancy(
            waiting=len(waiting),
            running=len(running),
            used_blocks=cache.main.pool.used,
            used_window_blocks=cache.window.pool.used if cache.window else 0,
            used_slots=cache.state.pool.used if cache.state else 0,
            running_adapters=frozenset(filter(None, running)),
            waiting_adapters=frozenset(filter(None, waiting)),
            resident_adapters=self._adapters.refs,
            adapter_bytes=self._adapters.used_bytes,
        )

    def plan_adapters(self, now: float) -> list[AdapterLoad | AdapterUnload]:
        """The loads and unloads to start now. Call it before `plan_step`, which goes by this time."""
        self._now = now
        self._leave_quarantine()
        moves = self._adapters.plan(now)
        self._queue_ready()
        for sequence in self._adapters.plan_preemptions(now, self._batcher.running):
            if sequence.id in self._sequences:
                self._evict(sequence)
        return moves

    @property
    def resident_adapters(self) -> frozenset[AdapterRef]:
        return self._adapters.refs

    @property
    def pins(self) -> Counter[AdapterRef]:
        return self._adapters.pins

    def check_pin(self, ref: AdapterRef, replaces: AdapterRef | None = None) -> Counter[AdapterRef]:
        """Return the pins as they would be with this one, or raise if they would leave too little room."""
        pins = self.pins + Counter([ref]) - Counter([replaces] if replaces else [])
        in_use = [each.job.adapter for each in self._sequences.values() if each.job.adapter]
        self._adapters.check_pins(pins, [ref, *in_use])
        return pins

    def pin(self, ref: AdapterRef, replaces: AdapterRef | None = None) -> None:
        """Keep the adapter in the pool from the moment that it is loaded."""
        self._adapters.set_pins(self.check_pin(ref, replaces))
        self._queue_ready()

    def unpin(self, ref: AdapterRef) -> None:
        self._adapters.set_pins(self.pins - Counter([ref]))
        self._queue_ready()

    def retire_adapter(self, ref: AdapterRef) -> None:
        self._adapters.retire(ref)

    def count_users(self, ref: AdapterRef) -> int | None:
        return self._adapters.count_users(ref)

    def adapter_loaded(self, ref: AdapterRef, digest: bytes) -> None:
        self._adapters.loaded(ref, digest, self._now)
        self._queue_ready()

    def adapter_failed(self, ref: AdapterRef, error: RequestError) -> list[Outcome]:
        sequences = self._adapters.failed(ref)
        for sequence in sequences:
            self._forget(sequence)
            self._batcher.remove(sequence)
        return [(sequence.id, error) for sequence in sequences]

    def plan_masks(self) -> list[MaskRequest]:
        """The grammar masks to compute now.

        Answer each with `mask_ready` or `cancel`, and before that with `mask_overdue` if it takes long.
        """
        wanted, self._mask_requests = self._mask_requests, {}
        return list(wanted.values())

    def mask_ready(self, sequence_id: int, masks: list[bytes], in_time: bool) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.masks, sequence.mask_on_time = masks, in_time
            del sequence.drafts[len(masks) - 1 :]  # the grammar forbids the rest

    def mask_overdue(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.mask_on_time = False

    def plan_step(self) -> SchedulerOutput | None:
        """The next step to send, if there is one to send now."""
        # Speculation allows only one step in flight: the next depends on how many drafts are accepted.
        is_drafting = bool(self._speculation.drafting)
        if len(self._in_flight) >= (1 if is_drafting else STEPS_IN_FLIGHT) or self._waits_for_mask():
            return None
        step = (is_drafting and self._plan_draft_step()) or self._plan_batch()
        if step:
            self._speculation.step_planned(step.work, self._now)
        return step

    def _plan_draft_step(self) -> SchedulerOutput | None:
        """A step in which the 4-bit copy guesses. It leaves the sequences where they are."""
        works, state = dict[Sequence, Work](), self._batcher.cache.state
        for sequence, wanted in self._speculation.take_wanted(self._batcher.running_count).items():
            has_slot = not state or len(works) < state.pool.free
            if has_slot and (count := self._batcher.fit_drafts(sequence, wanted)) > 0:
                work = works[sequence] = _work_for(sequence, 1, sample=False)
                work.guess, work.masks = count, sequence.masks[:1]
        if not works:
            return None
        if state:
            state.plan_guesses(works)
        self._in_flight.append(_StepInFlight(list(works.items()), []))
        return SchedulerOutput([], [], list(works.values()))

    def _plan_batch(self) -> SchedulerOutput | None:
        counts, preempted = self._batcher.next_batch(self._now)
        step, flight = SchedulerOutput([], [], [], len(preempted)), _StepInFlight([], self._leaving)
        self._speculation.forget(preempted)
        for sequence in (*self._leaving, *preempted):
            if sequence.on_shard:
                sequence.on_shard = False
                step.releases.append(sequence.id)
        if not (counts or step.releases or self._leaving):
            return None
        for sequence, count in counts.items():
            if not sequence.on_shard:
                step.starts.append(_make_start(sequence))
            step.work.append(self._make_work(sequence, count))
            flight.work.append((sequence, step.work[-1]))
        self._leaving = []
        self._in_flight.append(flight)
        return step

    def complete(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Process the shard's answer to the oldest step in flight, and return the outputs for requests."""
        flight, results = self._in_flight.popleft(), dict[int, list[Output]]()
        for number, outcome in outcomes:
            results.setdefault(number, []).append(outcome)
        for sequence in flight.leaving:
            self._release_adapter(sequence)
            if sequence.id in self._sequences:
                sequence.losing_adapter, sequence.adapter = False, None
                self._enqueue(sequence)
        events: list[Outcome] = []
        for sequence, work in flight.work:
            sequence.steps_in_flight -= 1
            if sequence.id in self._sequences:  # otherwise it ended while this step was in flight
                for each in self._process_outputs(sequence, work, results.get(sequence.id, [])):
                    events.append((sequence.id, each))
        return events

    def shard_lost(self) -> list[Outcome]:
        """Start over with an empty shard, and return the errors of the sequences blamed for the crash.

        All other sequences keep their tokens, and recompute them.
        """
        loading = self._adapters.awaiting_loads()
        involved = set(loading)
        for flight in self._in_flight:
            for sequence, work in flight.work:
                involved.add(sequence)
                sequence.masks = list(work.masks) or sequence.masks  # a grammar gives each mask once
        culprit = self._quarantine.blame(involved, lambda each: each.id in self._sequences)
        if self._adapters.has_abandoned_load():  # that load may be the cause, and has nobody to blame
            culprit = None
        failures: list[Outcome] = [(culprit.id, GenerationError(_CRASHING_REQUEST))] if culprit else []
        if culprit and culprit in loading:  # each other user of its adapter would cost another restart
            users = [each for each in self._sequences.values() if each.job.adapter == culprit.job.adapter]
            failures = [(each.id, AdapterError(_CRASHING_ADAPTER)) for each in users]
        for number, _ in failures:
            self._forget(self._sequences[number])
        self._batcher = Batcher(self._limits)
        self._adapters = AdapterPool(self._limits.adapter_memory, self.pins)
        self._leaving, self._in_flight, self._speculation = [], deque(), Speculation(self._limits)
        for sequence in self._sequences.values():
            sequence.reset_after_shard_loss()
        self._parked = {each: None for each in self._sequences.values() if each.is_frozen}
        self._quarantine.hold_all(each for each in self._sequences.values() if not each.is_frozen)
        return failures

    def _make_work(self, sequence: Sequence, count: int) -> Work:
        work = _work_for(sequence, count, sample := count == sequence.uncomputed_tokens)
        if sample:
            work.drafts = sequence.drafts
        if state := self._batcher.cache.state:
            state.plan(sequence, work, self._batcher.open_places)
        if sample and sequence.masks:
            work.masks, sequence.masks = sequence.masks[: 1 + len(work.drafts)], []
        sequence.sent_tokens += count
        sequence.tokens_in_flight += sample
        return work

    def _evict(self, sequence: Sequence) -> None:
        """Take away a sequence's blocks and adapter. It is queued again once the shard has released it."""
        if not sequence.losing_adapter:
            sequence.losing_adapter = True
            self._batcher.suspend(sequence)
            self._speculation.forget([sequence])
            self._leaving.append(sequence)

    def _freeze(self, sequence: Sequence) -> None:
        sequence.is_frozen = True
        if self._quarantine.withdraw(sequence):
            self._parked[sequence] = None
        elif sequence.job.adapter is not None and sequence.adapter is None:  # it waits for its adapter
            self._release_adapter(sequence)
            self._parked[sequence] = None
        else:
            self._evict(sequence)

    def _leave_quarantine(self) -> None:
        for sequence in self._quarantine.release():
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        """Queue a sequence for its adapter or, if it has none, for the batch."""
        if sequence.is_frozen:
            self._parked[sequence] = None
        elif sequence.job.adapter is None:
            self._batcher.add(sequence)
        else:
            self._adapters.acquire(sequence, sequence.job.adapter)
            self._queue_ready()

    def _waits_for_mask(self) -> bool:
        """Whether the next step should wait for a constrained sequence's token, and briefly for its mask.

        With two steps in flight, a sequence under a grammar would decode only in every third step. No step
        waits for a sequence whose last mask was late.
        """
        return bool(self._constrained) and any(
            each.lacks_mask and each.mask_on_time and each.uncomputed_tokens for each in self._batcher.running
        )

    def _process_outputs(self, sequence: Sequence, work: Work, results: list[Output]) -> list[Output]:
        """Apply one step's outputs to a sequence, and return them up to the one that ends it."""
        if work.guess and (guesses := [each.id for each in results if isinstance(each, SampledToken)]):
            self._take_guesses(sequence, guesses)
        if work.guess:  # any fault shows in the next step too
            return []
        known, ended = len(sequence.tokens), False
        for index, result in enumerate(results):
            if isinstance(result, SampledToken):
                results[index] = result = _append_token(sequence, result)
                ended = result.finish is not None
            elif isinstance(result, PromptLogprobs):
                sequence.scored += len(result.tokens)
            elif isinstance(result, StateLostError):
                self._recompute(sequence, work)
                return []
            else:
                ended = True
            if ended:
                del results[index + 1 :]
                break
        accepted = max(0, len(sequence.tokens) - known - 1)  # draft tokens
        if ended and isinstance(results[-1], RequestError):
            # A NaN spreads to the earlier tokens of its chunk, which others could have shared.
            self._batcher.cache.withdraw(sequence)
        elif sequence.blocks:
            sequence.sent_tokens += accepted
            self._batcher.computed(sequence, work.position + work.count + accepted, self._now)
        if ended:
            self._end(sequence)
        elif work.sample:
            sequence.tokens_in_flight -= 1
            self._quarantine.advanced(sequence)
            if self._limits.speculate:
                self._speculation.propose(sequence, accepted, len(self._sequences))
            if (constraint := sequence.job.constraint) is not None:
                taken, drafts = tuple(sequence.tokens[known:]), tuple(sequence.drafts)
                self._mask_requests[sequence.id] = MaskRequest(sequence.id, constraint, taken, drafts)
        return results

    def _recompute(self, sequence: Sequence, work: Work) -> None:
        """Redo a Work whose state is lost, from the cache. It then runs alone, so a failure is its own."""
        sequence.tokens_in_flight -= work.sample
        sequence.masks = list(work.masks) or sequence.masks
        sequence.alone_until = work.position + work.count
        if sequence.blocks:
            self._batcher.preempt(sequence)

    def _take_guesses(self, sequence: Sequence, guesses: list[int]) -> None:
        if not sequence.blocks:
            return
        self._speculation.drafted(sequence, guesses)
        if (constraint := sequence.job.constraint) is not None:  # each draft needs a mask too
            sequence.masks = []
            self._mask_requests[sequence.id] = MaskRequest(sequence.id, constraint, (), tuple(guesses))

    def _queue_ready(self) -> None:
        for sequence, entry in self._adapters.take_ready():
            assert entry.digest is not None
            sequence.adapter, sequence.digest = entry.number, entry.digest
            self._batcher.add(sequence)

    def _forget(self, sequence: Sequence) -> bool:
        """Drop an ended sequence, and return whether a pause or the quarantine held it back."""
        del self._sequences[sequence.id]
        self._constrained.discard(sequence)
        self._speculation.forget([sequence])
        self._mask_requests.pop(sequence.id, None)
        return self._quarantine.forget(sequence) or self._parked.pop(sequence, True) is None

    def _end(self, sequence: Sequence) -> None:
        was_held_back = self._forget(sequence)
        self._batcher.remove(sequence)
        if was_held_back or sequence.losing_adapter:  # it holds nothing, or its release is on the way
            return
        # Its adapter is released only after the next step, since a step in flight may still use it.
        if sequence.on_shard or sequence.adapter is not None:
            self._leaving.append(sequence)
        else:
            self._release_adapter(sequence)

    def _release_adapter(self, sequence: Sequence) -> None:
        if sequence.job.adapter is not None:
            self._adapters.release(sequence, sequence.job.adapter)


def _last_occurrence(invocation: tuple[int, ...], prompt: tuple[int, ...]) -> int | None:
    """The position from which an aLoRA acts: 0 for other adapters, and None if it is not invoked."""
    if not invocation:
        return 0
    # As text with separators, so that the search takes linear time and matches only whole tokens.
    needle, text = (f",{','.join(map(str, tokens))}," for tokens in (invocation, prompt))
    return None if (at := text.rfind(needle)) < 0 else text.count(",", 0, at)


def _append_token(sequence: Sequence, sampled: SampledToken) -> SampledToken:
    sequence.tokens.append(sampled.id)
    if sampled.id in sequence.job.stop_token_ids:
        return sampled._replace(finish="eos_token")
    return sampled._replace(finish="length") if sequence.generated == sequence.max_new_tokens else sampled


def _make_start(sequence: Sequence) -> Start:
    sequence.on_shard = True
    return Start(
        sequence.id,
        sequence.job,
        tuple(sequence.tokens),
        sequence.adapter,
        sequence.sent_tokens,
        sequence.rotary_length,
        sequence.adapter_from,
        sequence.score_from,
        sequence.pooling,
    )


def _work_for(sequence: Sequence, count: int, sample: bool) -> Work:
    """A Work that starts at the sequence's next position, and brings the blocks that the shard lacks."""
    work = Work(sequence.id, sequence.sent_tokens, count, sequence.blocks[sequence.sent_blocks :], sample)
    sequence.sent_blocks = len(sequence.blocks)
    if sequence.window_blocks:
        work.new_window_blocks = sequence.window_blocks[sequence.sent_window_blocks :]
        sequence.sent_window_blocks = len(sequence.window_blocks)
    sequence.steps_in_flight += 1
    return work
