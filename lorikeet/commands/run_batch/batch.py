"""A batch's lines and their results.

The output file is the only record of progress. A result is appended as soon as it is there, with an id that
says which request it answers. The lines wait in a temporary database on disk, which keeps memory bounded.
"""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from lorikeet.commands.run_batch.input_file import ID_PREFIX, Line, bad_line
from lorikeet_router.errors import LaunchError

_OPENING = b'{"id":"' + ID_PREFIX.encode()
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id, custom_id, url, body, sort_key, problem);
    CREATE UNIQUE INDEX by_id ON lines (id);
    CREATE UNIQUE INDEX by_custom_id ON lines (custom_id) WHERE problem = '';
    CREATE TABLE results (number INTEGER PRIMARY KEY, position);  -- in the output file, in bytes
"""
_ADD_LINE = "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)"


class Batch:
    """The lines of an input file, and the output file, which is locked until `close`."""

    def __init__(self, output: Path) -> None:
        self.lines = self.done = self.failed = 0
        self.first_failure = (0, "")  # the line's number and its message
        self._name = output
        self._path = output.resolve()
        if output.exists() and not output.is_file():
            raise LaunchError(f"{output} is no regular file, which resuming needs; give -o a file's name")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._locked(self._path)
        self._database = sqlite3.connect("")  # SQLite unlinks such a file at once, so a kill leaves nothing
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()
        with suppress(OSError):  # every write was flushed, and its failure has been raised
            self._file.close()

    def add_lines(self, lines: Iterable[Line]) -> None:
        execute = self._database.execute
        for line in lines:
            self.lines += 1
            try:
                execute(_ADD_LINE, line)
            except sqlite3.IntegrityError:
                query = "SELECT number FROM lines WHERE custom_id = ? AND problem = ''"
                (first,) = execute(query, [line.custom_id]).fetchone()
                problem = f"line {first} has the same `custom_id`; give each line its own"
                execute(_ADD_LINE, bad_line(line.number, line.custom_id, problem))
        if not self.lines:
            raise LaunchError("the input is empty; check --input-file")
        if not execute("SELECT 1 FROM lines WHERE problem = ''").fetchone():
            number, problem = execute("SELECT number, problem FROM lines ORDER BY number").fetchone()
            raise LaunchError(
                f"no line of the input is a request in OpenAI's batch format (line {number}: {problem}); "
                "write one JSON object on each line"
            )

    def resume(self) -> None:
        """Keep the output's answers. Its failures and a torn last line are removed, so they run again."""
        self._file.seek(0)
        position, is_clean = 0, True
        for number, text in enumerate(self._file, start=1):
            is_clean &= self._adopt(text, number, position)
            position += len(text)
        if not is_clean:
            self.rewrite()

    def _adopt(self, text: bytes, number: int, position: int) -> bool:
        """Note a line of the output as its request's answer, and return whether it is one."""
        start = text.strip(b"\0\r\n")[: len(_OPENING)]  # a power cut can leave zeros at a file's end
        if not start or (not text.endswith(b"\n") and _OPENING.startswith(start)):
            return False
        try:
            result = json.loads(text)
            result_id, custom_id, error = result["id"] + "", result["custom_id"], result["error"]
            if error is not None and error["line"]:
                return False
        except (ValueError, TypeError, KeyError):
            raise LaunchError(
                f"line {number} of {self._name} is no result of run-batch; "
                "delete that line, or choose another -o"
            ) from None
        if not (
            row := self._database.execute("SELECT number FROM lines WHERE id = ?", [result_id]).fetchone()
        ):
            raise LaunchError(
                f"line {number} of {self._name} answers {custom_id!r}, but that request or the model "
                "has changed since; delete that line or the file, or choose another -o"
            )
        added = self._database.execute(
            "INSERT OR IGNORE INTO results VALUES (?, ?)", [*row, position]
        ).rowcount
        self.done += added
        return bool(added)

    def pending(self) -> Iterator[Line]:
        """Yield the lines without a result, so that an adapter is loaded once and prefixes stay cached."""
        execute = self._database.execute
        query = "SELECT number FROM lines WHERE number NOT IN (SELECT number FROM results) ORDER BY sort_key"
        for row in execute(query):
            yield Line(*execute("SELECT * FROM lines WHERE number = ?", row).fetchone())

    def add_result(self, line: Line, response: object, code: str = "", message: str = "") -> None:
        """Append a line's result. It is a failure if it has a `message`."""
        error = None
        if message:
            error = {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
            if not self.failed or line.number < self.first_failure[0]:
                self.first_failure = (line.number, message)
            self.failed += 1
        result = {
            "id": line.id,
            "custom_id": json.loads(line.custom_id),
            "response": response,
            "error": error,
        }
        position = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(result, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        self._database.execute("INSERT INTO results VALUES (?, ?)", [line.number, position])
        self.done += 1

    def rewrite(self) -> None:
        """Replace the output, atomically, with its results in the input's order."""
        spare, execute = self._path.with_name(f".{self._path.name}.partial"), self._database.execute
        with ExitStack() as on_failure:
            new = on_failure.enter_context(self._locked(spare))
            on_failure.callback(spare.unlink)
            new.truncate(0)
            shutil.copymode(self._path, spare)
            written = 0
            for number, position in execute("SELECT number, position FROM results ORDER BY number"):
                self._file.seek(position)
                execute("UPDATE results SET position = ? WHERE number = ?", [written, number])
                written += new.write(self._file.readline())
            new.flush()
            os.fsync(new.fileno())
            spare.replace(self._path)
            on_failure.pop_all()
        self._file.close()
        self._file = new

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or another run has just replaced it
                return file
        file.close()
        raise LaunchError(f"another run is writing {self._name}; wait for it, or choose another -o")
