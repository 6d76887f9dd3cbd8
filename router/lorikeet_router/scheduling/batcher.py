"""Shares the KV blocks and each step's work among the sequences whose adapters are loaded.

Nobody starves, because age decides every conflict: the oldest prompt gets half of each step's prefill,
and blocks are taken from the youngest. Nobody blocks the queue, because whatever fits may pass.
"""

import itertools
from bisect import insort
from operator import attrgetter

from lorikeet_router.scheduling.blocks import BlockPool
from lorikeet_router.scheduling.plan import Limits
from lorikeet_router.scheduling.sequence import Sequence

_BY_AGE = attrgetter("turn")


class Batcher:
    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.block_count)
        self._limits = limits
        self._turns = itertools.count()
        self._waiting: list[Sequence] = []  # both oldest first
        self._running: list[Sequence] = []
        self._counts: dict[Sequence, int] = {}
        self._preempted: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        sequence.turn = next(self._turns)
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def next_batch(self) -> tuple[dict[Sequence, int], list[Sequence]]:
        """How many tokens of which sequences to compute, and the sequences that lost their blocks for it."""
        self._counts, self._preempted = {}, []
        self._add_decodes()
        self._add_prefills()
        return self._counts, self._preempted

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Offer the blocks that are full after `computed` tokens to later sequences."""
        size, first = self._limits.block_size, sequence.published_blocks
        if self._limits.prefix_caching and computed // size > first:
            for index, key in enumerate(sequence.keys(first, computed // size, size), first):
                self.pool.publish(sequence.blocks[index], key)
            sequence.published_blocks = computed // size

    def _rotary_length(self, sequence: Sequence) -> int:
        return self._limits.rotary.rotary_length(len(sequence.job.prompt), sequence.length)

    def _add_decodes(self) -> None:
        recomputes = self._limits.rotary.recomputes
        for sequence in list(self._running):
            if not sequence.blocks or sequence.due != 1 or sequence.lacks_mask:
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
            self._counts[sequence] = 1

    def _add_prefills(self) -> None:
        prompts = [sequence for sequence in self._running if sequence.due > 1]
        if len(self._running) < self._limits.batch_size:
            # One that was preempted waits for its tokens in flight, since it has to compute them again.
            # One whose grammar is still compiling takes neither blocks nor a place in the batch.
            prompts += [each for each in self._waiting if each.steps_in_flight == 0 and not each.lacks_mask]
        if not prompts:
            return
        budget = float(self._limits.step_tokens)
        oldest = min(prompts, key=_BY_AGE)
        prompts.remove(oldest)
        if oldest.blocks or self._admit(oldest) or self._admit_by_force(oldest):
            budget -= self._add_chunk(oldest, budget / 2)

        admitting = True
        for sequence in sorted(prompts, key=attrgetter("due")):  # short prompts answer soonest
            if budget < 1:
                return
            if not sequence.blocks and admitting and sequence not in self._preempted:
                admitting = self._admit(sequence)  # if it doesn't fit, longer ones hardly will
            if sequence.blocks:
                budget -= self._add_chunk(sequence, budget)
        if oldest.blocks and budget >= 1:
            self._add_chunk(oldest, budget)

    def _add_chunk(self, sequence: Sequence, budget: float) -> float:
        """Add what the budget pays for, and at least one token. Return the cost."""
        added = self._counts.get(sequence, 0)
        # A chunk has one adapter, so it ends where an aLoRA starts to act.
        left = (
            sequence.adapter_from - sequence.sent_tokens
            if sequence.sent_tokens < sequence.adapter_from
            else sequence.due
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

    def _admit(self, sequence: Sequence, spare: int | None = None) -> bool:
        """Give a waiting sequence the blocks for all its tokens, if that leaves `spare` of them free."""
        if len(self._running) == self._limits.batch_size:
            return False
        size = self._limits.block_size
        sequence.set_rotary_length(self._rotary_length(sequence))
        cached = self.pool.find(sequence.keys(0, sequence.skippable // size, size))
        needed = self._blocks_for(sequence)
        # With less than a block for each running sequence, the newcomer would be preempted at once.
        spare = len(self._running) if spare is None else spare
        if needed - self.pool.count_held(cached) + spare > self.pool.free:
            return False
        self.pool.share(cached)
        sequence.blocks = cached + [self.pool.take() for _ in range(needed - len(cached))]
        sequence.sent_tokens, sequence.published_blocks = len(cached) * size, len(cached)
        self._waiting.remove(sequence)
        insort(self._running, sequence, key=_BY_AGE)
        return True

    def _admit_by_force(self, sequence: Sequence) -> bool:
        """Take the blocks of those that passed the sequence, if they are all that keeps it out."""
        older = [other for other in self._running if other.turn < sequence.turn]
        kept = sum(len(other.blocks) + 1 for other in older)
        if kept + self._blocks_for(sequence) > self._limits.block_count:
            return False
        while not self._admit(sequence, spare=len(older)):
            self._preempt(self._running[-1])
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._counts.pop(sequence, None)
        self._preempted.append(sequence)
        insort(self._waiting, sequence, key=_BY_AGE)

    def _stop(self, sequence: Sequence) -> None:
        # Steps in flight may still write to these blocks, but they run before any step that reuses them.
        self._running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.sent_tokens, sequence.sent_blocks = [], 0, 0
