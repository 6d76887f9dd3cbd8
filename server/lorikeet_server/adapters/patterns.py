"""Runs the regular expressions of an adapter's config, which a stranger may have written."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import regex

from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError

_SECONDS = 5.0  # of this thread's processor time, for all the patterns of one adapter
_MAX_LENGTH = 20_000  # characters, with the repeats written out


class Patterns:
    def __init__(self) -> None:
        self._seconds_left = _SECONDS
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._keys: dict[str, _Keys] = {}  # by field

    def matches(self, pattern: str, text: str, field: str) -> bool:
        """Whether all of `text` matches. `field` is named if the pattern is refused."""
        with self._guarded(pattern, field):
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            return bool(self._compiled[pattern].fullmatch(text, timeout=self._seconds_left, concurrent=True))

    def first_key(self, keys: Iterable[str], path: str, field: str) -> str | None:
        """The first of a field's keys that matches the end of `path`, from its start or from a dot."""
        if field not in self._keys:
            self._keys[field] = _Keys(keys)
        indexed = self._keys[field]
        with self._guarded(next(iter(keys)), field):
            plain = indexed.first_plain(path)
        for place, key in indexed.others:
            if plain and plain[0] < place:
                break
            if self.matches(rf"(.*\.)?({key})", path, field):
                return key
        return plain[1] if plain else None

    @contextmanager
    def _guarded(self, pattern: str, field: str) -> Iterator[None]:
        """Only the time in here counts, since merely listing a large mixture's modules takes seconds."""
        start = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            yield
            self._seconds_left -= time.thread_time() - start
        except (TimeoutError, RecursionError, MemoryError) as error:
            raise RefusalError(
                f"the pattern {brief(pattern)} in `{field}` is too costly; simplify it"
            ) from error
        except (regex.error, ValueError, KeyError) as error:
            raise RefusalError(
                f"the pattern {brief(pattern)} in `{field}` is not a regular expression ({error}); correct it"
            ) from error


class _Keys:
    """A field's keys, each with its place in the order.

    Tools such as EVA write a key for each module, and a mixture has tens of thousands, which is too many to
    try in pairs. So plain keys, of names and dots, are looked up. A dot matches any character, so they are
    grouped by where their names lie, counted from the end.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.others: list[tuple[int, str]] = []
        self._plain: dict[object, tuple[Callable[[str], object], dict[object, tuple[int, str]]]] = {}
        for place, key in enumerate(keys):
            if not re.fullmatch(r"[\w.]+", key):
                self.others.append((place, key))
                continue
            backwards = f".{key}"[::-1]
            spans = tuple(each.span() for each in re.finditer(r"\w+|\.$", backwards))
            names, known = self._plain.setdefault(spans, (itemgetter(*(slice(*each) for each in spans)), {}))
            known[names(backwards)] = place, key

    def first_plain(self, path: str) -> tuple[int, str] | None:
        backwards = f".{path}"[::-1]
        found = (known.get(names(backwards)) for names, known in self._plain.values())
        return min(filter(None, found), default=None)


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
