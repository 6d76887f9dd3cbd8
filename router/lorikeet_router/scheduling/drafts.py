"""N-gram speculation (prompt lookup): proposes the tokens that followed the sequence's suffix before."""

import itertools

# (n-gram length, draft tokens that it allows). A longer match is likelier to continue.
_LEVELS = ((2, 2), (3, 4), (6, 8), (12, 32))


class NgramProposer:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings are searched in C
        self._level = 0  # the index of the shortest n-gram in _LEVELS that is tried

    def propose(self, tokens: list[int], most: int) -> list[int]:
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        found = None
        for matched, count in _LEVELS[self._level :]:
            if (at := text.rfind(text[-matched:], 0, len(text) - 1)) < 0:
                break
            found = at + matched, min(count, most)
        if found is None:
            return []
        first, count = found
        # What follows may be shorter than the draft. The text is then repeating itself.
        return list(itertools.islice(itertools.cycle(tokens[first : first + count]), count))

    def learn(self, accepted: int) -> None:
        """Require a longer match after a rejected draft, and a shorter one after an accepted draft."""
        self._level = max(self._level - 1, 0) if accepted else min(self._level + 1, len(_LEVELS) - 1)
