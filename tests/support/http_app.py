"""What the HTTP tests share."""

import json
import re
import time
from dataclasses import replace

from lorikeet.config.settings import Settings
from lorikeet_router.config import RuntimeConfig

_SMALL = {
    "model_id": "org/base",
    "adapter_cache_size": 1 << 30,
    "max_adapter_size": 1 << 28,
    "max_concurrent_downloads": 4,
    "adapter_download_timeout": 60,
    "adapter_refresh_interval": 600,
    "quiet_seconds": 0,
    "max_input_tokens": 50,
    "max_total_tokens": 64,
    "max_concurrent_requests": 4,
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_client_batch_size": 3,
    "payload_limit": 100_000,
}


def make_configs(folder, **flags):
    """A RuntimeConfig and a ServerConfig with small limits. Keywords are flags, or fields of the first."""
    fields = {name: flags.pop(name) for name in RuntimeConfig.__annotations__ if name in flags}
    folders = {"adapter_cache": folder / "copies", "adapter_root": (folder / "adapters",)}
    flags |= {
        name: (flags[name],) if flags[name] else () for name in ("api_key", "admin_key") if name in flags
    }
    settings = Settings(**_SMALL | folders | flags)
    return replace(settings.runtime, **fields), settings.server


def source_config(folder, **flags):
    return make_configs(folder, **flags)[0].sources


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def events(response):
    """A stream's events, parsed. OpenAI's closing `[DONE]` stays a string."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    assert response.content.isascii()
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    return [_event(*re.fullmatch(r"(?:event: (.+)\n)?data: (.*)", block).groups()) for block in blocks]


def _event(name, payload):
    event = payload if payload == "[DONE]" else json.loads(payload)
    assert name is None or event["type"] == name
    return event
