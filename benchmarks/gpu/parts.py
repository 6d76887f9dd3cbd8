"""Runs each part of the check in a process of its own, with a log and a deadline.

So its GPU memory is freed, and neither a crash nor a hang of one part reaches the next.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

ROOT = Path(__file__).resolve().parents[2]
OUT_OF_TIME = "ran out of time"
GRACE_SECONDS = 4  # for an interrupted part to log where it was


@dataclass(frozen=True)
class Part(Generic[Value]):
    name: str
    seconds: float
    log: Path
    failure: str | None = None
    value: Value | None = None
    excused: bool = False  # whether the failure leaves the check passed


def run_python(name: str, arguments: list[str], log: Path, deadline: float) -> Part[Any]:
    """`deadline` is on the monotonic clock."""
    began, failure = time.monotonic(), None
    if deadline <= began:
        log.write_text("")
        return Part(name, 0, log, OUT_OF_TIME)
    print(f"{name}: running, for at most {deadline - began:.0f} s", file=sys.stderr)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        if code := process.wait(deadline - began):
            failure = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    except subprocess.TimeoutExpired:
        failure = OUT_OF_TIME
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any workers that it has left
        process.wait()
    seconds = time.monotonic() - began
    print(f"{name}: {failure or 'done'} after {seconds:.0f} s", file=sys.stderr)
    return Part(name, seconds, log, failure)


def run_function(name: str, function: Callable[[], Value], log: Path, deadline: float) -> Part[Value]:
    """The function and its result travel as pickles."""
    with tempfile.TemporaryDirectory() as folder:
        parcel = Path(folder) / "parcel"
        parcel.write_bytes(pickle.dumps(function))
        part = run_python(name, ["-X", "faulthandler", "-m", __name__, str(parcel)], log, deadline)
        return part if part.failure else replace(part, value=pickle.loads(parcel.read_bytes()))


def _answer(parcel: Path) -> None:
    parcel.write_bytes(pickle.dumps(pickle.loads(parcel.read_bytes())()))
    sys.stdout.flush()
    os._exit(0)  # A library's shutdown may hang, and must not cost a finished measurement.


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
