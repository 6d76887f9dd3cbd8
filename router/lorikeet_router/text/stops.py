"""Stop strings, matched on text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Ends the text at the first stop string to be completed, wherever the pieces' borders fall.

    With `keep`, the stop string stays in the text. Without, it is left out, so text that could be the
    beginning of one is held back until that is settled.
    """

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self.stopped = False
        self._stops = stops
        self._keep = keep
        self._beginning = ""  # the longest end of the text so far with which some stop string starts

    def add(self, piece: str) -> str:
        """Return the text that can be sent now. Not to be called once `stopped` is set."""
        if not self._stops:
            return piece
        window = self._beginning + piece
        matches = [(at + len(stop), at) for stop in self._stops if (at := window.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            already_sent = len(self._beginning)
            self.stopped, self._beginning = True, ""
            return window[already_sent:end] if self._keep else window[:start]
        settled = self._settled_length(window)
        self._beginning = window[settled:]
        return piece if self._keep else window[:settled]

    def flush(self) -> str:
        """End the text, and return what was held back."""
        return "" if self._keep else self._beginning

    def _settled_length(self, window: str) -> int:
        # A position that fails here leaves the window for good, so each costs once.
        for start in range(len(window)):
            rest = window[start:]
            for stop in self._stops:
                if stop.startswith(rest):
                    return start
        return len(window)
