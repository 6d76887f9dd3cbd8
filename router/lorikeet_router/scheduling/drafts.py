"""How many draft tokens pay, and n-gram speculation (prompt lookup), which proposes some at no cost."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

MEMORY = 0.9  # of the moving averages, for each measurement
_LEAST_GAIN = 1.05
# (n-gram length, draft tokens that it allows). A longer match is likelier to continue.
_LEVELS = ((2, 2), (3, 4), (6, 8), (12, 32))


@dataclass(slots=True)
class Acceptance:
    """Moving counts of one source's drafts, without those after a wrong one. They start at a guess."""

    right: float
    tried: float

    def record(self, drafted: int, accepted: int) -> None:
        self.right = MEMORY * self.right + accepted
        self.tried = MEMORY * self.tried + min(accepted + 1, drafted)

    def best_depth(self, costs: Sequence[float], draft_cost: float = 0) -> int:
        """How many drafts give the most tokens for their cost.

        `costs` are those of a step that verifies 0, 1, 2... drafts. `draft_cost` is a share of the first.
        """
        best, best_gain, tokens = 0, _LEAST_GAIN, 1.0
        for depth in range(1, len(costs)):
            tokens += (self.right / self.tried) ** depth
            if (gain := tokens / (costs[depth] / costs[0] + depth * draft_cost)) >= best_gain:
                best, best_gain = depth, gain
        return best


class NgramProposer:
    """Proposes the tokens that followed a sequence's suffix before.

    It checks each proposal against the tokens that then come, so it learns from those that no step verified.
    """

    def __init__(self) -> None:
        self.acceptance = Acceptance(2, 3)
        self._text = ""  # a character for each token, since strings are searched in C
        self._level = 0  # the index of the shortest n-gram in _LEVELS that is tried
        self._proposed: list[int] = []

    def propose(self, tokens: list[int], most: int) -> list[int]:
        new = tokens[len(self._text) :]
        if self._proposed and new:
            self._learn(new)
        text = self._text = self._text + "".join(map(chr, new))
        first = count = 0
        for matched, allowed in _LEVELS[self._level :]:
            if (at := text.rfind(text[-matched:], 0, len(text) - 1)) < 0:
                break
            first, count = at + matched, min(allowed, most)
        # What follows may be shorter than the draft. The text is then repeating itself.
        self._proposed = list(itertools.islice(itertools.cycle(tokens[first : first + count]), count))
        return self._proposed.copy()

    def _learn(self, new: list[int]) -> None:
        """Require a longer match after a wrong proposal, and a shorter one after one that began right."""
        matches = [ours == real for ours, real in zip(self._proposed, new, strict=False)]
        accepted = [*matches, False].index(False)
        self.acceptance.record(len(matches), accepted)
        self._level = max(self._level - 1, 0) if accepted else min(self._level + 1, len(_LEVELS) - 1)
