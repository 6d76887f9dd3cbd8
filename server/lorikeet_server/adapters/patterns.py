"""Runs the regular expressions of an adapter's config, which a stranger may have written."""

import math
import time

import regex

from lorikeet_server.errors import RefusalError
from lorikeet_server.files import brief

_SECONDS = 5.0  # of this thread's processor time, for all the patterns of one adapter
_MAX_LENGTH = 20_000
_MAX_REPEATS = 1_000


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
    if math.prod(max(1, int(count)) for count in regex.findall(r"\{(\d+)", pattern)) > _MAX_REPEATS:
        raise TimeoutError
    return regex.compile(pattern, cache_pattern=False)
