"""Shares the KV blocks and each step's work among the sequences whose adapters are loaded.

Nobody starves, because turns decide every conflict: the prompt with the first gets half of each step's
prefill, and blocks are taken from the last. Nobody blocks the queue, because whatever fits may pass.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from lorikeet_router.scheduling.blocks import BlockPool
from lorikeet_router.scheduling.plan import SchedulerLimits
from lorikeet_router.scheduling.queue import BY_VIRTUAL_FINISH, FairQueue
from lorikeet_router.scheduling.sequence import Sequence


class Batcher:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.pool = BlockPool(limits.block_count)
        self._limits = limits
        # A step looks at this many that wait, so that planning it costs the same behind any queue.
        self._lookahead = max(32, limits.step_tokens // 16)
        self._queue = FairQueue()
        self._running: list[Sequence] = []  # by turn
        self._counts: dict[Sequence, int] = {}
        self._preempted: list[Sequence] = []

    @property
    def running(self) -> Iterator[Sequence]:
        return iter(self._running)

    def add(self, sequence: Sequence) -> None:
        self._queue.join(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queue.leave(sequence)
        if sequence.blocks:
            self._stop(sequence)

    def next_batch(self) -> tuple[dict[Sequence, int], list[Sequence]]:
        """How many tokens of which sequences to compute, and the sequences that lost their blocks for it."""
        self._counts, self._preempted = {}, []
        self._add_decodes()
        self._add_prefills()
        return self._counts, self._preempted

    def computed(self, sequence: Sequence, count: int) -> None:
        """Offer the blocks that `count` tokens fill to later sequences, and free those out of sight."""
        size, first = self._limits.block_size, sequence.published_blocks
        if self._limits.prefix_caching and count // size > first:
            for index, key in enumerate(sequence.block_hashes(first, count // size, size), first):
                self.pool.publish(sequence.blocks[index], key)
            sequence.published_blocks = count // size
        if (behind := (count + 1 - self._limits.attention_span) // size) > sequence.freed_blocks:
            self.pool.release(sequence.blocks[sequence.freed_blocks : behind])
            sequence.freed_blocks = behind

    def _rotary_length(self, sequence: Sequence) -> int:
        return self._limits.rotary.rotary_length(len(sequence.job.prompt), sequence.length)

    def _add_decodes(self) -> None:
        recomputes = self._limits.rotary.recomputes
        for sequence in list(self._running):
            if not sequence.blocks or sequence.uncomputed_tokens != 1 or sequence.lacks_mask:
                continue
            if recomputes and self._rotary_length(sequence) != sequence.rotary_length:
                self._preempt(sequence)
                continue
            if sequence.length > len(sequence.blocks) * self._limits.block_size:
                while self.pool.free == 0 and sequence.blocks:
                    self._preempt(self._running[-1])
                if not sequence.blocks:
                    return
                sequence.blocks.append(self.pool.take())
            if sequence.drafts:
                self._fit_drafts(sequence)
            self._counts[sequence] = 1

    def _fit_drafts(self, sequence: Sequence) -> None:
        """Guesses get only blocks that nobody is about to need."""
        size, wanted = self._limits.block_size, sequence.length + len(sequence.drafts)
        while len(sequence.blocks) * size < wanted and self.pool.free > len(self._running):
            sequence.blocks.append(self.pool.take())
        del sequence.drafts[len(sequence.blocks) * size - sequence.length :]

    def _add_prefills(self) -> None:
        # One that was preempted waits for its tokens in flight, since it has to compute them again.
        # One whose grammar is still compiling takes neither blocks nor a place in the batch.
        able = (each for each in self._queue if each.steps_in_flight == 0 and not each.lacks_mask)
        if waiting := list(islice(able, self._lookahead)):
            self._preempt_dominant_group(waiting)
        prompts = [each for each in self._running if each not in self._counts and each.is_schedulable]
        if len(self._running) < self._limits.batch_size:
            prompts += [each for each in waiting if not each.blocks]
        if not prompts:
            return
        budget = float(self._limits.step_tokens)
        first = min(prompts, key=BY_VIRTUAL_FINISH)
        prompts.remove(first)
        if first.blocks or self._admit(first) or self._admit_by_force(first):
            budget -= self._add_chunk(first, budget / 2)

        admitting = True
        for sequence in sorted(prompts, key=attrgetter("uncomputed_tokens")):  # short prompts answer soonest
            if budget < 1:
                return
            if not sequence.blocks and admitting and sequence not in self._preempted:
                admitting = self._admit(sequence)  # if it doesn't fit, longer ones hardly will
            if sequence.blocks:
                budget -= self._add_chunk(sequence, budget)
        if first.blocks and budget >= 1:
            self._add_chunk(first, budget)

    def _add_chunk(self, sequence: Sequence, budget: float) -> float:
        """Add what the budget pays for, and at least one token. Return the cost."""
        added = self._counts.get(sequence, 0)
        # A chunk has one adapter, so it ends where an aLoRA starts to act.
        left = (
            sequence.adapter_from - sequence.sent_tokens
            if sequence.sent_tokens < sequence.adapter_from
            else sequence.uncomputed_tokens
        ) - added
        middle = sequence.sent_tokens + added + min(budget, left) / 2
        price = 1 + min(middle, self._limits.attention_span) / self._limits.keys_per_token
        if sequence.score_from is not None:
            price += self._limits.head_cost
        count = min(left, max(1, int(budget / price)))
        self._counts[sequence] = added + count
        return count * price

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._limits.block_size)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        size = self._limits.block_size
        sequence.set_rotary_length(self._rotary_length(sequence))
        return self.pool.find(sequence.block_hashes(0, sequence.cacheable_tokens // size, size))

    def _blocks_short(self, sequence: Sequence, cached: list[int], spare: int) -> int:
        return self._blocks_for(sequence) - self.pool.count_held(cached) + spare - self.pool.free

    def _admit(self, sequence: Sequence, spare: int | None = None) -> bool:
        """Give a waiting sequence the blocks for all its tokens, if that leaves `spare` of them free."""
        if len(self._running) == self._limits.batch_size:
            return False
        cached = self._cached_blocks(sequence)
        # With less than a block for each running sequence, the newcomer would be preempted at once.
        if self._blocks_short(sequence, cached, len(self._running) if spare is None else spare) > 0:
            return False
        self.pool.share(cached)
        sequence.blocks = cached + [self.pool.take() for _ in range(self._blocks_for(sequence) - len(cached))]
        sequence.sent_tokens, sequence.published_blocks = len(cached) * self._limits.block_size, len(cached)
        self._queue.take(sequence)
        insort(self._running, sequence, key=BY_VIRTUAL_FINISH)
        return True

    def _admit_by_force(self, sequence: Sequence) -> bool:
        """Take the blocks of those that passed the sequence, if they are all that keeps it out."""
        earlier = [other for other in self._running if other.virtual_finish < sequence.virtual_finish]
        kept = sum(len(other.blocks) - other.freed_blocks + 1 for other in earlier)
        if kept + self._blocks_for(sequence) > self._limits.block_count:
            return False
        while not self._admit(sequence, spare=len(earlier)):
            self._preempt(self._running[-1])
        return True

    def _preempt_dominant_group(self, waiting: list[Sequence]) -> None:
        """Where one flow has most of a full batch, its last sequences make room for one of a small group.

        Turns alone would leave the newcomer to wait for an answer of the flood's to end, however long.
        """
        running, full = self._running, len(self._running) == self._limits.batch_size
        if not (full or max(map(self._blocks_for, waiting)) + len(running) > self.pool.free) or not running:
            return
        places = Counter(each.group for each in running)
        ((flood, most),) = places.most_common(1)
        newcomer = next((each for each in waiting if 2 * (places[each.group] + 1) < most), None)
        if newcomer is None or 2 * most <= len(running):
            return
        short = self._blocks_short(newcomer, self._cached_blocks(newcomer), len(running))
        if short <= 0 and not full:
            return
        victims = []
        for victim in islice((each for each in reversed(running) if each.group is flood), most // 2):
            victims.append(victim)
            short -= self.pool.count_unshared(victim.blocks[victim.freed_blocks :]) + 1
            if short <= 0:
                self._queue.move_to_front(newcomer)  # or those before it would take its blocks
                for each in victims:
                    self._preempt(each, behind=newcomer)
                self._admit(newcomer)
                return

    def _preempt(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        self._stop(sequence)
        self._counts.pop(sequence, None)
        self._preempted.append(sequence)
        self._queue.put_back(sequence, behind)

    def _stop(self, sequence: Sequence) -> None:
        # Steps in flight may still write to these blocks, but they run before any step that reuses them.
        self._running.remove(sequence)
        self.pool.release(sequence.blocks[sequence.freed_blocks :])
        sequence.drop_blocks()
