"""The log's form and level, for this process and for those that it starts."""

import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from lorikeet.config.settings import Settings

_SHARD_LINE = re.compile(r"\d\d:\d\d:\d\d (DEBUG|INFO|WARNING|ERROR|CRITICAL) (.*)")
_BARE = re.compile(r"[\w.,:/@+-]+", re.ASCII)
_LAST_LINES_SECONDS = 2.0


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname,
                "message": super().format(record),  # with its traceback
                "target": record.name,
                **getattr(record, "fields", {}),
            }
        )


class _PlainLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().format(record) + "".join(f" {name}={_plain(value)}" for name, value in fields.items())


def _plain(value: object) -> str:
    """A user's text must be able to forge neither a field nor a line."""
    return text if _BARE.fullmatch(text := str(value)) else json.dumps(text)


def start_log(settings: Settings) -> None:
    handler = logging.StreamHandler()
    plain = _PlainLines("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines() if settings.json_output else plain)
    handler.setLevel(settings.log_level)
    # Libraries stay at warnings: below that, HTTP clients log signed addresses and headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in ("lorikeet", "lorikeet_router", "lorikeet_server"):
        logging.getLogger(package).setLevel(settings.log_level)


@contextmanager
def shard_log(settings: Settings) -> Iterator[int | None]:
    """The standard error for a child. None, to share this process's, unless its lines must be changed.

    Its own logging couldn't do that, since torch, NCCL and the compilers write there too.
    """
    if not settings.json_output and settings.log_level <= logging.INFO:
        yield None
        return
    reading, writing = os.pipe()
    relay = threading.Thread(target=_relay, args=(reading,), daemon=True)
    relay.start()
    try:
        yield writing
    finally:
        os.close(writing)
        relay.join(_LAST_LINES_SECONDS)


def _relay(pipe: int) -> None:
    logger, levels = logging.getLogger("lorikeet_server"), logging.getLevelNamesMapping()
    level = logging.WARNING
    with os.fdopen(pipe, errors="backslashreplace") as lines:
        for line in filter(None, map(str.rstrip, lines)):
            if found := _SHARD_LINE.fullmatch(line):
                level, line = levels[found[1]], found[2]
            else:  # a library's words, or the traceback of the error before
                level = max(level, logging.WARNING)
            logger.log(level, "%s", line)
