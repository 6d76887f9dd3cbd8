"""Reads a call's arguments as they arrive, and writes them as JSON. The grammar has checked the text."""

from abc import ABC, abstractmethod
from typing import Any

import regex

from lorikeet_router.pipeline.request import Notation
from lorikeet_router.structured.schema_types import property_types
from lorikeet_router.structured.tools.notation import (
    GEMMA_QUOTE,
    PARAMETER,
    PARAMETER_END,
    PYTHON_WORDS,
    non_strings,
    to_json,
)
from lorikeet_router.text.stops import begun_length

_QUOTES = (GEMMA_QUOTE, '"', "'")
_KEY = regex.compile(r"([^:=]+)[:=]")
_WORD = regex.compile(r"[\w.+-]+(?=[^\w.+-])")
_ESCAPE = regex.compile(r"\\(?:u.{4}|[^u])")
_PARAMETER = regex.compile(rf"\s*{PARAMETER}(.*?)>\n")


class ArgumentReader(ABC):
    def __init__(self) -> None:
        self.is_done = False
        self._unread = ""
        self._written: list[str] = []

    def read(self, text: str) -> tuple[str, str]:
        """Return the next stretch of the JSON, and the end of `text` that has to be given again."""
        self._unread = text
        while self._unread and not self.is_done and self._step():
            pass
        written, self._written = "".join(self._written), []
        return written, self._unread

    @abstractmethod
    def _step(self) -> bool:
        """Take the next piece of `_unread`, or return False to wait for more."""

    def _take(self, size: int, written: str) -> bool:
        self._unread = self._unread[size:]
        self._written.append(written)
        return True

    def _read_raw_string(self, *ends: str) -> bool:
        """Read a string that has no escapes up to the first of its `ends`. Return whether that has come."""
        unread = self._unread
        if found := [(unread.find(end), len(end)) for end in ends if end in unread]:
            at, size = min(found)
            return self._take(at + size, to_json(unread[:at])[1:])
        at = len(unread) - max(begun_length(unread, end) for end in ends)
        self._take(at, to_json(unread[:at])[1:-1])
        return False


def argument_reader(notation: Notation, parameters: dict[str, Any]) -> ArgumentReader:
    if notation == "xml":
        return _XmlReader(parameters)
    return _JsonReader() if notation == "json" else _KeywordReader()


class _JsonReader(ArgumentReader):
    def __init__(self) -> None:
        super().__init__()
        self._depth, self._in_string, self._escaped = 0, False, False

    def _step(self) -> bool:
        if self._depth == 0:
            self._unread = self._unread.lstrip()
        for at, character in enumerate(self._unread):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.is_done = True
                    return self._take(at + 1, self._unread[: at + 1])
        return self._take(len(self._unread), self._unread)


class _XmlReader(ArgumentReader):
    """Only the tool's schema tells whether the text `1` is a number or a string."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__()
        self._parameters = parameters
        self._state = self._read_key
        self._non_string = ""
        self._separator = ""
        self._written.append("{")

    def _step(self) -> bool:
        return self._state()

    def _read_key(self) -> bool:
        if (found := _PARAMETER.match(self._unread, partial=True)) is None:
            self.is_done = True
            return self._take(0, "}")
        if found.partial:
            return False
        words, brackets = non_strings(property_types(self._parameters, found[1]))
        self._non_string = rf"(?:{words})[\n<]|{brackets}"
        separator, self._separator, self._state = self._separator, ", ", self._read_start
        return self._take(found.end(), f"{separator}{to_json(found[1])}: ")

    def _read_start(self) -> bool:
        if (found := regex.match(self._non_string, self._unread, partial=True)) is None:
            self._state = self._read_string
            return self._take(0, '"')
        if found.partial:
            return False
        self._state, word = self._read_json, found[0][:-1]
        return self._take(len(word), PYTHON_WORDS.get(word, word))

    def _read_string(self) -> bool:
        if has_ended := self._read_raw_string("\n" + PARAMETER_END, PARAMETER_END):
            self._state = self._read_key
        return has_ended

    def _read_json(self) -> bool:
        """Read the rest of a value that is JSON on one line."""
        line, end, _ = self._unread.partition("\n")
        if not end:
            return self._take(len(line), line)
        if not self._unread.startswith(PARAMETER_END, len(line) + 1):
            self._take(len(line), line)
            return False
        self._state = self._read_key
        return self._take(len(line) + 1 + len(PARAMETER_END), line)


class _KeywordReader(ArgumentReader):
    """Reads Gemma's notation and Python's, either of which may hold JSON, up to the call's own bracket."""

    def __init__(self) -> None:
        super().__init__()
        self._brackets = ["{"]
        self._wants_key = True
        self._quote = ""  # of the string that is being read
        self._written.append("{")

    def _step(self) -> bool:
        if self._quote:
            return self._read_string()
        unread, first = self._unread, self._unread[0]
        if first.isspace():
            return self._take(1, "")
        if quote := next(filter(unread.startswith, _QUOTES), ""):
            self._quote, self._wants_key = quote, False
            return self._take(len(quote), '"')
        if first in "}])":
            self._brackets.pop()
            self.is_done = not self._brackets
            return self._take(0, "}") if self.is_done else self._take(1, first)
        if first in "{[,:=":
            if first in "{[":
                self._brackets.append(first)
            self._wants_key = first in "{," and self._brackets[-1] == "{"
            return self._take(1, {",": ", ", ":": ": ", "=": ": "}.get(first, first))
        if (found := (_KEY if self._wants_key else _WORD).match(unread)) is None:
            return False
        written = f"{to_json(found[1])}: " if self._wants_key else PYTHON_WORDS.get(found[0], found[0])
        self._wants_key = False
        return self._take(found.end(), written)

    def _read_string(self) -> bool:
        unread, quote = self._unread, self._quote
        if quote == GEMMA_QUOTE:
            self._quote = "" if self._read_raw_string(quote) else quote
            return not self._quote
        if unread[0] == quote:
            self._quote = ""
            return self._take(1, '"')
        if plain := unread.partition(quote)[0].partition("\\")[0]:
            return self._take(len(plain), to_json(plain)[1:-1])
        found = _ESCAPE.match(unread)
        return found is not None and self._take(found.end(), "'" if found[0] == r"\'" else found[0])
