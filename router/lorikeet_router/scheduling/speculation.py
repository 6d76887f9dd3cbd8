"""Speculative decoding: decides which sequences get draft tokens, from where, and how many.

Drafts come from a lookup in the sequence's own text (drafts.py) or, with `--draft self`, from a 4-bit copy of
the model. That copy runs in a draft step between two ordinary steps. Once the router has the drafts, both
kinds take the same path: the grammar gives their masks, and the next step verifies them.
"""

from collections.abc import Iterable

from lorikeet_router.scheduling.drafts import MEMORY, Acceptance, NgramProposer
from lorikeet_router.scheduling.plan import SchedulerLimits, Work
from lorikeet_router.scheduling.sequence import Sequence

_GOOD_LOOKUP = 4  # drafts; a match that allows this many beats the 4-bit copy, since it costs nothing
_PROBE_INTERVAL, _PROBE_DEPTH = 64, 2  # while self-drafting doesn't pay, it is tried after this many steps


class DraftDepth:
    """Chooses how many tokens the 4-bit copy drafts, from its recent acceptance and measured cost."""

    def __init__(self, step_costs: tuple[float, ...]) -> None:
        self.acceptance = Acceptance(9, 10)
        self._step_costs = step_costs
        self._cost = 0.35  # of one drafted token, over that of a step without drafts
        self._steps_without = 0
        self._last: list[Work] = []
        self._last_at = self._draft_seconds = 0.0

    def choose(self, costs: tuple[float, ...]) -> int:
        """`costs` are those of a step that verifies 0, 1, 2... drafts, up to the most that are allowed."""
        probe = min(_PROBE_DEPTH, len(costs) - 1) if self._steps_without >= _PROBE_INTERVAL else 0
        return self.acceptance.best_depth(costs, self._cost) or probe

    def step_planned(self, work: list[Work], now: float, passes: int) -> None:
        """Time the step before. If that was a draft step, it made `passes` passes."""
        seconds, draft_seconds, self._draft_seconds = now - self._last_at, self._draft_seconds, 0.0
        last, costs = self._last, self._step_costs
        if last and last[0].guess:
            self._draft_seconds, self._steps_without = seconds / max(1, passes), 0
        elif draft_seconds and seconds and last and all(each.count == 1 for each in last):
            rows = sum(1 + len(each.drafts) for each in last)
            seconds *= costs[: len(last)][-1] / costs[:rows][-1]  # as if it had verified nothing
            self._cost += (1 - MEMORY) * (min(1, draft_seconds / seconds) - self._cost)
        self._last, self._last_at = work, now
        self._steps_without += 1


class Speculation:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.drafting: set[Sequence] = set()  # they have drafts, or wait for some
        self._limits = limits
        self._depth = DraftDepth(limits.step_costs) if limits.self_drafts else None
        self._wanted: dict[Sequence, int] = {}  # from the 4-bit copy
        self._self_drafted: dict[Sequence, int] = {}  # the counts from the last draft step

    def propose(self, sequence: Sequence, accepted: int, open_sequences: int) -> None:
        """Learn from an answered step, and look up the sequence's next drafts or note that it wants some.

        If a token is still in flight, the drafts only hold the next step back, and are then proposed anew.
        """
        if self._depth and (drafted := self._self_drafted.pop(sequence, 0)):
            self._depth.acceptance.record(drafted, accepted)  # those that a grammar dropped count as wrong
        self.forget([sequence])
        sequence.drafts = []
        if len(costs := self._costs(sequence, open_sequences)) < 2:
            return
        proposer, most = sequence.proposer or NgramProposer(), len(costs) - 1
        sequence.proposer, found = proposer, proposer.propose(sequence.tokens, most)
        sequence.drafts = found[: proposer.acceptance.best_depth(costs[: 1 + len(found)])]
        is_good = sequence.drafts and len(found) >= min(most, _GOOD_LOOKUP)
        if self._depth and not is_good and (depth := self._depth.choose(costs)):
            self._wanted[sequence] = depth
        if sequence.drafts or sequence in self._wanted:
            self.drafting.add(sequence)

    def _costs(self, sequence: Sequence, open_sequences: int) -> tuple[float, ...]:
        """What a step costs if every sequence has 0, 1, 2... drafts, up to this one's limit."""
        limits, left = self._limits, sequence.max_new_tokens - sequence.generated
        most = limits.rotary.most_drafts(len(sequence.tokens), min(limits.speculate, left - 1))
        costs = limits.step_costs[open_sequences - 1 :: open_sequences]
        return costs[: 1 + max(0, most)] if sequence.blocks else ()

    def take_wanted(self, running: int) -> dict[Sequence, int]:
        """How many tokens a draft step should guess for which sequences. Most must gain, since all wait."""
        wanted, self._wanted = self._wanted, {}
        ready = {each: count for each, count in wanted.items() if each.blocks and each.is_schedulable}
        return ready if 2 * len(ready) >= running else {}

    def drafted(self, sequence: Sequence, tokens: list[int]) -> None:
        sequence.drafts, self._self_drafted[sequence] = tokens, len(tokens)

    def step_planned(self, work: list[Work], now: float) -> None:
        if self._depth:
            self._depth.step_planned(work, now, max(self._self_drafted.values(), default=0))

    def forget(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.drafting.discard(sequence)
            self._wanted.pop(sequence, None)
            self._self_drafted.pop(sequence, None)
