"""What the HTTP tests share."""

import json
import time

from lorikeet_router.config import RouterConfig, SourceConfig


def source_config(folder, **changes):
    defaults = {
        "cache_folder": folder / "copies",
        "roots": (folder / "adapters",),
        "allowed": ("local", "hub", "s3"),
        "cache_bytes": 1 << 30,
        "max_adapter_bytes": 1 << 28,
        "downloads_at_once": 4,
        "download_seconds": 60,
        "refresh_seconds": 600,
        "quiet_seconds": 0,
    }
    return SourceConfig(**defaults | changes)


def router_config(folder, **changes):
    defaults = {
        "model_id": "org/base",
        "model_sha": None,
        "sources": source_config(folder),
        "max_input_tokens": 50,
        "max_total_tokens": 64,
        "max_concurrent_requests": 4,
        "max_stop_sequences": 4,
        "max_top_n_tokens": 5,
        "max_client_batch_size": 3,
        "payload_limit": 100_000,
        "version": "1.2.3",
    }
    return RouterConfig(**defaults | changes)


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
    assert all(block.startswith("data: ") and "\n" not in block for block in blocks)
    payloads = [block.removeprefix("data: ") for block in blocks]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]
