"""An answer that was held to `calls_grammar`, taken apart as it arrives into its text and its calls."""

from typing import NamedTuple

from lorikeet_router.tools.syntax import CallSyntax


class CallPart(NamedTuple):
    position: int  # of the call among the answer's
    name: str | None  # set in a call's first part
    arguments: str  # the next stretch of their JSON


class CallReader:
    def __init__(self, syntax: CallSyntax) -> None:
        self.calls = 0  # those that have begun
        self._syntax = syntax
        self._unread = ""
        self._step = self._read_text  # each takes what it can of `_unread`, and says whether it is done
        self._text = ""
        self._parts: list[CallPart] = []
        self._depth, self._in_string, self._escaped = 0, False, False

    def add(self, piece: str, is_last: bool = False) -> tuple[str, list[CallPart]]:
        """The text and the parts of calls that can be sent now; at most one part for each call."""
        self._unread += piece
        self._text, self._parts = "", []
        while self._step():
            pass
        if is_last and self._step == self._read_text:
            self._text += self._unread
        return self._text, self._parts

    def _read_text(self) -> bool:
        unread, tag = self._unread, self._syntax.tag
        if tag is None:
            bare, opening = unread.lstrip(" "), self._syntax.opening
            if opening.startswith(bare) and bare != opening:
                return False
            self._unread = bare if bare.startswith(opening) else unread
            self._step = self._read_opening if bare.startswith(opening) else self._pass_text
            return True
        # Blanks are held back too: those in front of a call are no part of the text.
        if (at := unread.find(tag)) >= 0:
            self._text, self._unread, self._step = unread[:at].rstrip(), unread[at:], self._read_opening
            return True
        begun = next((size for size in range(len(tag), 0, -1) if unread.endswith(tag[:size])), 0)
        self._text = unread[: len(unread) - begun].rstrip()
        self._unread = unread[len(self._text) :]
        return False

    def _pass_text(self) -> bool:
        self._text, self._unread = self._unread, ""
        return False

    def _read_opening(self) -> bool:
        return self._skip_to_name(self._syntax.opening)

    def _read_separator(self) -> bool:
        return self._syntax.separator is not None and self._skip_to_name(self._syntax.separator)

    def _skip_to_name(self, fixed: str) -> bool:
        if not self._unread.startswith(fixed):
            return False
        self._unread, self._step = self._unread[len(fixed) :], self._read_name
        return True

    def _read_name(self) -> bool:
        name, middle, rest = self._unread.partition(self._syntax.middle)
        if not middle:
            return False
        self._parts.append(CallPart(self.calls, name, ""))
        self.calls += 1
        self._unread, self._step = rest, self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        end = self._end_of_object()
        taken = self._unread[:end]
        self._unread = self._unread[len(taken) :]
        if self._parts and self._parts[-1].position == self.calls - 1:
            self._parts[-1] = self._parts[-1]._replace(arguments=taken)
        elif taken:
            self._parts.append(CallPart(self.calls - 1, None, taken))
        if end is not None:
            self._step = self._read_separator
        return end is not None

    def _end_of_object(self) -> int | None:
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
                    return at + 1
        return None
