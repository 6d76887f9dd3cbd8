"""Stop strings, matched on text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Ends the text at the first complete stop string, even one that spans several pieces.

    An answer's text leaves out special tokens. A stop string matches that text or, as in transformers, the
    text with the special tokens spelled out.

    With `keep`, the stop string stays in the text. Without, it is left out, so text that could be the
    beginning of one is held back until that is settled.
    """

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self.stopped: str | None = None  # the stop string that has matched
        self._stops = stops
        self._keep = keep
        self._tail = ""  # the end of the text that a stop string may have begun in
        self._spelled = ""  # the same for the text with special tokens
        self._is_text: list[bool] = []  # for each character of `_spelled`

    def add(self, piece: str, special: str = "", *, may_stop: bool = True) -> str:
        """Take `piece`, then the spelling of a `special` token, and return the text that can be sent now.

        Unless `may_stop`, a stop string that ends in this piece is ordinary text.
        Not to be called once `stopped` is set.
        """
        if not self._stops:
            return piece
        text, spelled = self._tail + piece, self._spelled + piece + special
        is_text = self._is_text + [True] * len(piece) + [False] * len(special)
        matches = self._matches(text, len(self._tail))
        if spelled != text:
            matches += [
                (len(text) - sum(is_text[end:]), len(text) - sum(is_text[start:]), stop)
                for end, start, stop in self._matches(spelled, len(self._spelled))
            ]
        if matches and may_stop:
            (end, start, self.stopped), already_sent = min(matches), len(self._tail)
            self._tail = ""
            return text[already_sent:end] if self._keep else text[:start]
        settled = self._settled_length(spelled)
        self._spelled, self._is_text = spelled[settled:], is_text[settled:]
        if spelled != text:
            settled = min(self._settled_length(text), len(text) - sum(self._is_text))
        self._tail = text[settled:]
        return piece if self._keep else text[:settled]

    def flush(self) -> str:
        """End the text, and return what was held back."""
        return "" if self._keep else self._tail

    def _matches(self, text: str, seen: int) -> list[tuple[int, int, str]]:
        """Return the end, start and text of each stop string's first occurrence that ends after `seen`."""
        starts = ((text.find(stop, max(0, seen + 1 - len(stop))), stop) for stop in self._stops)
        return [(at + len(stop), at, stop) for at, stop in starts if at >= 0]

    def _settled_length(self, text: str) -> int:
        """Return the length of the prefix in which no stop string can begin. It is never scanned again."""
        for start in range(len(text)):
            rest = text[start:]
            for stop in self._stops:
                if stop.startswith(rest):
                    return start
        return len(text)


def begun_length(text: str, tag: str) -> int:
    """Return how many of a text's last characters may be the start of a tag."""
    return next(size for size in range(len(tag), -1, -1) if text.endswith(tag[:size]))
