"""What the hub's client shows while it downloads."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


class _ProgressLines(tqdm):  # type: ignore[type-arg]  # it is generic only in the stubs
    def __init__(self, **options: Any) -> None:
        options |= {"delay": _SECONDS_BETWEEN_LINES, "mininterval": _SECONDS_BETWEEN_LINES, "miniters": 1}
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.total:
            logger.info("%s: %d%%", self.desc.rpartition("/")[2], 100 * self.n // self.total)


def progress_display() -> "type[tqdm[Any]] | None":
    """None, for the client's own bar, on a terminal. In a log it would show nothing."""
    return None if sys.stderr.isatty() else _ProgressLines


def adopt_hub_log() -> None:
    """The client has a handler of its own, so each of its warnings would appear twice."""
    logging.getLogger("huggingface_hub").handlers.clear()
    # The hub says this to everyone without a token, and a public model needs none.
    logging.getLogger("huggingface_hub.utils._http").addFilter(
        lambda record: "unauthenticated requests" not in record.getMessage()
    )
