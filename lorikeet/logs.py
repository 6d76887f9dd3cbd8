"""The log's format and level."""

import json
import logging
import re
from datetime import UTC, datetime

from lorikeet_router.config import MonitoringConfig

_BARE = re.compile(r"[\w.,:/@+-]+", re.ASCII)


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
    """Quote a value where needed, so that a caller's text can forge neither a field nor a line."""
    return text if _BARE.fullmatch(text := str(value)) else json.dumps(text)


def start_log(config: MonitoringConfig) -> None:
    handler = logging.StreamHandler()
    plain = _PlainLines("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines() if config.json_output else plain)
    handler.setLevel(config.log_level)
    # Libraries stay at warnings: below that, HTTP clients log signed addresses and headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in ("lorikeet", "lorikeet_router", "lorikeet_server"):
        logging.getLogger(package).setLevel(config.log_level)
    _adopt_hub_log()


def _adopt_hub_log() -> None:
    """Route the hub client's log through ours. Call this before the client is imported."""
    # Its import adds a handler, which would print each warning a second time.
    logging.getLogger("huggingface_hub").addHandler = lambda hdlr: None  # type: ignore[method-assign]
    # The hub says this to everyone without a token, and a public model needs none.
    logging.getLogger("huggingface_hub.utils._http").addFilter(
        lambda record: "unauthenticated requests" not in record.getMessage()
    )
