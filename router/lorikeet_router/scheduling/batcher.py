"""Continuous batching: shares the cache and each step's tokens among the sequences that can run.

The fair queue gives each sequence a priority. The prompt with the highest gets half of each step's prefill,
and the sequence with the lowest is preempted first, so none starves. A sequence of lower priority may run
first if it fits, so none blocks the queue.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse, islice
from operator import attrgetter

from lorikeet_router.scheduling.cache.manager import CacheManager
from lorikeet_router.scheduling.cache.state_slots import most_running
from lorikeet_router.scheduling.plan import SchedulerLimits
from lorikeet_router.scheduling.queue import BY_VIRTUAL_FINISH, FairQueue, most_urgent
from lorikeet_router.scheduling.sequence import Sequence
from lorikeet_router.scheduling.time_slices import (
    PATIENCE,
    REVIEW_INTERVAL,
    PreemptionHistory,
    slice_end,
)


class Batcher:
    def __init__(self, limits: SchedulerLimits) -> None:
        if limits.slot_count:
            limits = replace(limits, batch_size=min(limits.batch_size, most_running(limits.slot_count)))
        self.cache = CacheManager(limits)
        self._limits = limits
        # A step looks at this many waiting sequences, so planning costs the same behind any queue.
        self._lookahead = max(32, limits.step_tokens // 16)
        self._queue = FairQueue()
        self._running: list[Sequence] = []  # sorted by virtual finish time
        self._counts: dict[Sequence, int] = {}
        self._preempted: list[Sequence] = []
        self._prefilling: dict[int, Sequence] = {}  # by prompt hash: the sequence that computes that prompt
        self._now = self._next_review = 0.0
        self._history = PreemptionHistory()

    @property
    def running(self) -> Iterator[Sequence]:
        return iter(self._running)

    @property
    def is_contended(self) -> bool:
        return self._queue.is_contended

    @property
    def open_places(self) -> int:
        return self._limits.batch_size - len(self._running)

    @property
    def running_count(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        self._queue.join(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queue.leave(sequence)
        if sequence.blocks:
            self._stop(sequence)

    def suspend(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch or the queue until it is added again."""
        if sequence.blocks:
            self._stop(sequence)
            self._preempted.append(sequence)
        else:
            self._queue.discard(sequence)
        sequence.protected_until = math.inf

    def next_batch(self, now: float) -> tuple[dict[Sequence, int], list[Sequence]]:
        """How many tokens of which sequences to compute, and the sequences preempted since the last batch."""
        self._counts, self._now = {}, now
        self._add_decodes()
        if self.cache.window:
            self._unblock_prefills()
        if now >= self._next_review and self._queue.is_contended:
            self._next_review = now + REVIEW_INTERVAL
            self._preempt_for_overdue_tenant()
        self._add_prefills()
        preempted, self._preempted = self._preempted, []
        return self._counts, preempted

    def computed(self, sequence: Sequence, count: int, now: float) -> None:
        """Record that `count` tokens are computed: cache full blocks, and free what is behind them."""
        if sequence.protected_until == math.inf and count > sequence.lost_tokens:
            sequence.protected_until = slice_end(sequence.admitted_at, now)
        has_added = self.cache.computed(sequence, count)
        if has_added and sequence.published_blocks >= self.cache.prompt_blocks(sequence):
            self._end_prefill(sequence)

    def fit_drafts(self, sequence: Sequence, count: int) -> int:
        """Allocate for up to `count` drafts, but no block that a running sequence is about to need."""
        while sequence.capacity < sequence.length + count and self.cache.grow(sequence, len(self._running)):
            pass
        return min(count, sequence.capacity - sequence.length)

    def _rotary_length(self, sequence: Sequence) -> int:
        return self._limits.rotary.rotary_length(len(sequence.job.prompt), sequence.length)

    def _add_decodes(self) -> None:
        """Schedule a token for each decoding sequence, and preempt the last ones if blocks run out."""
        recomputes = self._limits.rotary.recomputes
        for sequence in list(self._running):
            if not sequence.blocks or sequence.uncomputed_tokens != 1 or sequence.lacks_mask:
                continue
            if recomputes and self._rotary_length(sequence) != sequence.rotary_length:
                self.preempt(sequence)
                continue
            if sequence.length > sequence.capacity and not self._grow(sequence):
                continue
            if sequence.drafts:
                del sequence.drafts[self.fit_drafts(sequence, len(sequence.drafts)) :]
            self._counts[sequence] = 1

    def _unblock_prefills(self) -> None:
        """Find a block for each prompt that has used up its window's blocks."""
        for sequence in list(self._running):
            if sequence.capacity == sequence.sent_tokens and sequence.uncomputed_tokens > 1:
                self._grow(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Add a block to a sequence, preempting the last ones if need be, and return whether that worked."""
        while sequence.blocks and not self.cache.grow(sequence):
            if self.cache.window and sequence.steps_in_flight:  # Its own step may be about to free one.
                return False
            self.preempt(self._running[-1])
        return bool(sequence.blocks)

    def _admissible(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        # A preempted sequence waits for its tokens in flight, since it has to compute them again.
        # One whose grammar is still compiling takes neither blocks nor a place in the batch.
        ready = (each for each in waiting if each.steps_in_flight == 0 and not each.lacks_mask)
        return filterfalse(self._awaits_same_prompt, ready) if self._prefilling else ready

    def _awaits_same_prompt(self, sequence: Sequence) -> bool:
        """Whether a running sequence is computing the same prompt, which will then be in the prefix cache."""
        return sequence.prompt_hash in self._prefilling and sequence.cacheable_tokens > 0

    def _end_prefill(self, sequence: Sequence) -> None:
        if self._prefilling.get(sequence.prompt_hash) is sequence:
            del self._prefilling[sequence.prompt_hash]

    def _add_prefills(self) -> None:
        """Admit waiting sequences, and share the step's token budget among the unfinished prompts."""
        waiting = []
        if len(self._running) < self._limits.batch_size or self._queue.is_contended:
            waiting = most_urgent(islice(self._admissible(self._queue), self._lookahead))
        if waiting:
            self._preempt_dominant_group(waiting)
        prompts = [each for each in self._running if each not in self._counts and each.is_schedulable]
        prompts = [each for each in prompts if each.capacity > each.sent_tokens]
        if len(self._running) < self._limits.batch_size:
            prompts += [each for each in waiting if not each.blocks]
        if not prompts:
            return
        budget = float(self._limits.step_tokens)
        first = min(prompts, key=BY_VIRTUAL_FINISH)
        prompts.remove(first)
        if first.blocks or self._admit(first) or self._admit_by_preempting(first):
            budget -= self._add_chunk(first, budget / 2)

        admitting = True
        for sequence in sorted(prompts, key=attrgetter("uncomputed_tokens")):  # short prompts answer soonest
            if budget < 1:
                return
            if admitting and not (
                sequence.blocks or sequence in self._preempted or self._awaits_same_prompt(sequence)
            ):
                admitting = self._admit(sequence)  # if it doesn't fit, longer ones hardly will
            if sequence.blocks:
                budget -= self._add_chunk(sequence, budget)
        if first.blocks and budget >= 1:
            self._add_chunk(first, budget)

    def _add_chunk(self, sequence: Sequence, budget: float) -> float:
        """Schedule as much of a prompt as the budget pays for, at least one token, and return the cost."""
        added = self._counts.get(sequence, 0)
        # A chunk has one adapter, so it ends where an aLoRA starts to act.
        end = sequence.adapter_from if sequence.sent_tokens < sequence.adapter_from else sequence.length
        left = min(end, sequence.capacity) - sequence.sent_tokens - added
        middle = sequence.sent_tokens + added + min(budget, left) / 2
        # A token costs more the more keys it attends to, and more again if its logprob is wanted.
        price = 1 + min(middle, self._limits.attention_span) / self._limits.keys_per_token
        if sequence.score_from is not None:
            price += self._limits.head_cost
        count = min(left, max(1, int(budget / price)))
        self._counts[sequence] = added + count
        return count * price

    def _admit(self, sequence: Sequence, spare: int | None = None) -> bool:
        """Give a waiting sequence its blocks, if that leaves `spare` of them free."""
        # With less than a block for each running sequence, the newcomer would be preempted at once.
        if not (
            self.open_places and self.cache.admit(sequence, len(self._running) if spare is None else spare)
        ):
            return False
        sequence.admitted_at, sequence.protected_until = self._now, math.inf
        if sequence.cache_salt is not None and sequence.published_blocks < self.cache.prompt_blocks(sequence):
            self._prefilling.setdefault(sequence.prompt_hash, sequence)
        self._queue.take(sequence)
        insort(self._running, sequence, key=BY_VIRTUAL_FINISH)
        return True

    def _admit_by_preempting(self, sequence: Sequence) -> bool:
        """Admit a sequence by preempting those of lower priority, if they are all that keeps it out."""
        earlier = [other for other in self._running if other.virtual_finish < sequence.virtual_finish]
        if not self.cache.fits_beside(sequence, earlier):
            return False
        while not self._admit(sequence, spare=len(earlier)):
            self.preempt(self._running[-1])
        return True

    def _preempt_dominant_group(self, waiting: list[Sequence]) -> None:
        """If one group has most of a full batch, preempt its last sequences at once for a small group's.

        The queue's order alone would make the newcomer wait until one of that group's answers ends.
        """
        running, full = self._running, len(self._running) == self._limits.batch_size
        longest = max(waiting, key=lambda each: len(each.tokens))
        if not running or (not full and self.cache.fits_uncached(longest, len(running))):
            return
        places = Counter(each.group for each in running)
        ((dominant, most),) = places.most_common(1)
        newcomer = next((each for each in waiting if 2 * (places[each.group] + 1) < most), None)
        if newcomer is None or 2 * most <= len(running):
            return
        candidates = islice((each for each in reversed(running) if each.group is dominant), most // 2)
        if victims := self._victims_for(newcomer, candidates):
            self._queue.move_to_front(newcomer, newcomer)  # or earlier sequences would take its blocks
            for each in victims:
                self.preempt(each, behind=newcomer)
            self._admit(newcomer)

    def _preempt_for_overdue_tenant(self) -> None:
        """Preempt tenants that hold much more of the batch for one that has waited too long.

        This shares the batch in time slices when a few long requests fill its places or the KV cache.
        """
        overdue: dict[str, Sequence] = {}  # each tenant's first
        others = (each for each in self._queue if each.job.tenant not in overdue)
        for each in self._admissible(others):
            if each.overdue_at <= self._now:
                overdue[each.job.tenant] = each
        running: dict[str, list[Sequence]] = {}
        for each in self._running:
            running.setdefault(each.job.tenant, []).append(each)
        shares = {tenant: self._shares(running.get(tenant, []))[-1] for tenant in overdue}
        for tenant in sorted(overdue, key=lambda each: (shares[each], self._history.last(each))):
            newcomer = overdue[tenant]
            # Asking for twice the share keeps busy tenants with similar shares from preempting each other.
            victims = self._victims_for(newcomer, self._preemptible(newcomer, running, 2 * shares[tenant]))
            displaced = len({each.job.tenant for each in victims})
            if victims and self._history.allows(tenant, newcomer.overdue_at, displaced, self._now):
                self._history.record(tenant, self._now)
                # The queue's order decides all other preemptions, so it has to favour the newcomer too.
                self._queue.move_to_front(newcomer, self._running[0])
                last = self._running[-1]
                for each in victims:
                    self.preempt(each, behind=last)
                self._admit(newcomer)
                return

    def _shares(self, sequences: list[Sequence]) -> list[float]:
        """The share that the first 0, 1, 2... sequences hold, of the places or the blocks if larger."""
        places = self._limits.batch_size
        return [max(count / places, held) for count, held in enumerate(self.cache.shares(sequences))]

    def _preemptible(
        self, newcomer: Sequence, running: dict[str, list[Sequence]], floor: float
    ) -> Iterator[Sequence]:
        """Other tenants' sequences, always from the largest share, for as long as that exceeds `floor`."""

        def is_protected(sequence: Sequence) -> bool:
            # A sequence that passed the newcomer in the queue has no claim to a time slice.
            return self._now < sequence.protected_until and sequence.virtual_finish < newcomer.virtual_finish

        ranked: list[tuple[float, Sequence]] = []
        for tenant, sequences in running.items():
            if tenant != newcomer.job.tenant:
                protected, others = (
                    list(filter(is_protected, sequences)),
                    list(filterfalse(is_protected, sequences)),
                )
                ranked += zip(self._shares(protected + others)[len(protected) + 1 :], others, strict=True)
        ranked.sort(key=lambda item: (-item[0], item[1].admitted_at))
        return (sequence for share, sequence in ranked if share > floor)

    def _victims_for(self, newcomer: Sequence, candidates: Iterable[Sequence]) -> list[Sequence]:
        """The first candidates whose preemption lets the newcomer in. Empty if it fits, or never would."""
        if self.open_places and self.cache.fits(newcomer, len(self._running)):
            return []
        return self.cache.victims_for(newcomer, candidates, len(self._running))

    def preempt(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        sequence.overdue_at = self._now + PATIENCE
        self._stop(sequence)
        self._counts.pop(sequence, None)
        self._preempted.append(sequence)
        self._queue.put_back(sequence, behind)

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._end_prefill(sequence)
        self.cache.release(sequence)
