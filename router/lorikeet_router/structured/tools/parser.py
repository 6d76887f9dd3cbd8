"""Splits an answer that follows `calls_grammar` into its text and its calls, as it arrives."""

import regex

from lorikeet_router.pipeline.request import ToolCallDelta, Tools
from lorikeet_router.structured.tools.arguments import ArgumentReader, argument_reader
from lorikeet_router.structured.tools.grammar import first_call_pattern
from lorikeet_router.structured.tools.syntax import ANY_GAP, NAME, CallSyntax
from lorikeet_router.text.stops import begun_length


class CallReader:
    """A streaming tool-call parser. It is a state machine, whose state is the method in `_step`."""

    def __init__(self, tools: Tools, syntax: CallSyntax) -> None:
        self.calls = 0  # how many calls have begun
        opening, middle, separator, _ = syntax.patterns(ANY_GAP)
        self._head = regex.compile(f"{ANY_GAP}{opening}({NAME.pattern}){middle}")
        self._later_head = regex.compile(f"{separator or opening}({NAME.pattern}){middle}")
        self._first_call = first_call_pattern(tools, syntax)
        self._tag = syntax.tag or ""
        self._unread = ""
        # Each step takes what it can of `_unread`, and says whether the next step should run.
        self._step = self._read_text if self._tag and tools.text_format is None else self._read_start
        self._text = ""
        self._parts: list[ToolCallDelta] = []
        self._notation = syntax.notation
        self._schemas = {one["function"]["name"]: one["function"]["parameters"] for one in tools.definitions}
        self._arguments: ArgumentReader  # of the current call

    def add(self, piece: str, flush: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """Return the text and the parts of calls that can be sent now; at most one part for each call.

        With `flush`, the answer ends or a special token interrupts it, so held-back text starts no call.
        """
        self._unread += piece
        self._text, self._parts = "", []
        while self._step():
            pass
        if flush and self._step in (self._read_start, self._read_text):
            self._text, self._unread = self._text + self._unread, ""
            if self._step == self._read_start:
                self._step = self._pass_text
        return self._text, self._parts

    def _read_start(self) -> bool:
        found = regex.match(self._first_call, self._unread, partial=True)
        if found and found.partial:
            return False
        self._step = self._read_head if found else self._pass_text
        return True

    def _read_text(self) -> bool:
        unread, tag = self._unread, self._tag
        # Blanks are held back too: those in front of a call are no part of the text.
        if (at := unread.find(tag)) >= 0:
            self._text, self._unread, self._step = unread[:at].rstrip(), unread[at:], self._read_head
            return True
        begun = begun_length(unread, tag)
        self._text = unread[: len(unread) - begun].rstrip()
        self._unread = unread[len(self._text) :]
        return False

    def _pass_text(self) -> bool:
        self._text, self._unread = self._unread, ""
        return False

    def _read_head(self) -> bool:
        """Read what comes before a call's arguments."""
        if (found := self._head.match(self._unread)) is None:
            return False
        self._parts.append(ToolCallDelta(self.calls, found[1], ""))
        self.calls += 1
        self._arguments = argument_reader(self._notation, self._schemas.get(found[1], {}))
        self._unread, self._head = self._unread[found.end() :], self._later_head
        self._step = self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        taken, self._unread = self._arguments.read(self._unread)
        if self._parts and self._parts[-1].position == self.calls - 1:
            self._parts[-1] = self._parts[-1]._replace(arguments=taken)
        elif taken:
            self._parts.append(ToolCallDelta(self.calls - 1, None, taken))
        if self._arguments.is_done:
            self._step = self._read_head
        return self._arguments.is_done
