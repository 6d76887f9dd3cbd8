"""Speculative decoding: decides which sequences get draft tokens, from where, and how many.

Drafts come from a lookup in the sequence's own text (drafts.py) or, with `--draft self`, from a 4-bit copy of
the model. That copy runs in a draft step between two ordinary steps. Once the router has the drafts, both
kinds take the same path: the grammar gives their masks, and the next step verifies them.
"""

from collections.abc import Iterable

from lorikeet_router.scheduling.drafts import NgramProposer
from lorikeet_router.scheduling.plan import SchedulerLimits, Work
from lorikeet_router.scheduling.sequence import Sequence

_GOOD_LOOKUP = 4  # drafts; a match that allows this many beats the 4-bit copy, since it costs nothing
_LEAST_GAIN = 1.05
_PROBE_INTERVAL, _PROBE_DEPTH = 64, 2  # while self-drafting doesn't pay, it is tried after this many steps
_MEMORY = 0.9  # of the moving averages, for each measurement


class DraftDepth:
    """Chooses how many tokens the 4-bit copy drafts, from its recent acceptance and measured cost."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._right, self._tried = 9.0, 10.0  # drafts, not counting those after a wrong one
        self._cost = 0.35  # of one drafted token, over that of an ordinary step
        self._steps_without = 0
        self._last: list[Work] = []
        self._last_at = self._draft_seconds = 0.0

    def choose(self) -> int:
        acceptance, best, best_gain, tokens = self._right / self._tried, 0, _LEAST_GAIN, 1.0
        for depth in range(1, self._most + 1):
            tokens += acceptance**depth
            if (gain := tokens / (1 + depth * self._cost)) > best_gain:
                best, best_gain = depth, gain
        return best or (_PROBE_DEPTH if self._steps_without >= _PROBE_INTERVAL else 0)

    def verified(self, drafted: int, accepted: int) -> None:
        self._right = _MEMORY * self._right + accepted
        self._tried = _MEMORY * self._tried + min(accepted + 1, drafted)

    def step_planned(self, work: list[Work], now: float, passes: int) -> None:
        """Time the step before. If that was a draft step, it made `passes` passes."""
        seconds, draft_seconds, self._draft_seconds = now - self._last_at, self._draft_seconds, 0.0
        if self._last and self._last[0].guess:
            self._draft_seconds, self._steps_without = seconds / max(1, passes), 0
        elif draft_seconds and seconds and all(each.count == 1 for each in self._last):
            self._cost += (1 - _MEMORY) * (min(1, draft_seconds / seconds) - self._cost)
        self._last, self._last_at = work, now
        self._steps_without += 1


class Speculation:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.drafting: set[Sequence] = set()  # they have drafts, or wait for some
        self._limits = limits
        self._depth = DraftDepth(limits.speculate) if limits.self_drafts else None
        self._wanted: dict[Sequence, int] = {}  # from the 4-bit copy
        self._self_drafted: dict[Sequence, int] = {}  # the counts from the last draft step

    def propose(self, sequence: Sequence, work: Work, accepted: int, open_sequences: int) -> None:
        """Learn from an answered Work, and look up the sequence's next drafts or note that it wants some.

        If a token is still in flight, the drafts only hold the next step back, and are then proposed anew.
        """
        limits, left = self._limits, sequence.max_new_tokens - sequence.generated
        most = min(limits.speculate, limits.draft_rows // open_sequences - 1, left - 1)
        most = limits.rotary.most_drafts(len(sequence.tokens), most) if sequence.blocks else 0
        proposer = sequence.proposer = sequence.proposer or NgramProposer()
        if self._depth and (drafted := self._self_drafted.pop(sequence, 0)):
            self._depth.verified(drafted, accepted)  # those that a grammar has dropped count as wrong
        elif work.drafts:
            proposer.learn(accepted)
        sequence.drafts = proposer.propose(sequence.tokens, most) if most > 0 else []
        self._wanted.pop(sequence, None)
        if self._depth and len(sequence.drafts) < min(most, _GOOD_LOOKUP) and (depth := self._depth.choose()):
            self._wanted[sequence] = min(most, depth)
        if sequence.drafts or sequence in self._wanted:
            self.drafting.add(sequence)
        else:
            self.drafting.discard(sequence)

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
