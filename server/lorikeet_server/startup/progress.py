"""Progress as a bar on a terminal, and as an occasional line in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress(task: str, total: int, shown: bool = True) -> Iterator[Callable[[int], object]]:
    if shown and sys.stderr.isatty():
        with tqdm(desc=task, total=total, leave=False, bar_format="{l_bar}{bar}| {remaining} left") as bar:
            yield bar.update
        return
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if shown and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info("%s: %d%%", task, min(100, 100 * done // total))

    yield advance
