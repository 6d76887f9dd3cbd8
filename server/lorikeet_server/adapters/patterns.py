"""Runs the regular expressions of an adapter's config, which a stranger may have written."""

import time

import regex

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError

_SECONDS = 5.0  # of this thread's processor time, for all the patterns of one adapter
_MAX_LENGTH = 20_000  # characters, with the repeats written out


class Patterns:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def matches(self, pattern: str, text: str, field: str) -> bool:
        """Whether all of `text` matches. `field` is named if the pattern is refused."""
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            remaining = self._deadline - time.thread_time()
            if remaining <= 0:
                raise TimeoutError
            return self._compiled[pattern].fullmatch(text, timeout=remaining, concurrent=True) is not None
        except (TimeoutError, RecursionError, MemoryError) as error:
            raise RefusalError(
                f"the pattern {brief(pattern)} in `{field}` is too costly; simplify it"
            ) from error
        except (regex.error, ValueError, KeyError) as error:
            raise RefusalError(
                f"the pattern {brief(pattern)} in `{field}` is not a regular expression ({error}); correct it"
            ) from error


def _compile(pattern: str) -> regex.Pattern[str]:
    # Compiling has no time limit, and writes counted repeats out. Verbose mode could hide a count.
    if len(pattern) > _MAX_LENGTH or regex.search(r"\(\?[a-zA-Z0-9-]*x", pattern):
        raise TimeoutError
    if _written_out_length(pattern) > _MAX_LENGTH:
        raise TimeoutError
    return regex.compile(pattern, cache_pattern=False)


def _written_out_length(pattern: str) -> int:
    """An upper bound: every repeated group is taken to hold the whole pattern."""
    length, copies = len(pattern), 1
    for after_group, count in regex.findall(r"(?<=([)}?*+]?))(?:\{(\d+)|\+)", pattern):
        # The least number of copies, and one more for the loop over the rest.
        repeats = int(count or 1) + 1
        length, copies = (length, copies * repeats) if after_group else (length + repeats, copies)
    return length * copies
