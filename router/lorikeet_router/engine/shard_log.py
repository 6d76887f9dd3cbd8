"""Relays a shard's standard error into this process's log.

The shard writes each log record as a record separator and a line of JSON (RFC 7464). Whatever else arrives
is raw output of torch, NCCL or a compiler, which no logging handler in the shard could capture.
"""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger("lorikeet_server")

_RECORD_SEPARATOR = "\x1e"
_LAST_LINES_SECONDS = 2.0


@contextmanager
def shard_log(relay: bool) -> Iterator[int | None]:
    """Yield the standard error for child processes: the relay's pipe, or None to share this process's."""
    if not relay:
        yield None
        return
    reading, writing = os.pipe()
    thread = threading.Thread(target=_relay, args=(reading,), daemon=True)
    thread.start()
    try:
        yield writing
    finally:
        os.close(writing)
        thread.join(_LAST_LINES_SECONDS)


def _relay(pipe: int) -> None:
    with os.fdopen(pipe, errors="backslashreplace") as lines:
        for line in lines:
            raw, _, record = line.partition(_RECORD_SEPARATOR)
            if raw.strip():
                logger.warning("%s", raw.rstrip())
            if record:
                level, message = logging.WARNING, record.rstrip()
                with suppress(ValueError, TypeError):  # another process may have written into the record
                    level, message = json.loads(record)
                logger.log(level, "%s", message)
