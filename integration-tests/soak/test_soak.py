"""A server under every kind of trouble at once, for SOAK_MINUTES. `make soak` runs it."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil

from tests.support.mock_hub import run_mock_hub

from ..support.server import completion, serve, wait_until
from .traffic import BODIES, Traffic, fingerprint, write_adapters

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
CLIENTS, CACHE_TOKENS, POOL = 16, 768, 12  # too few tokens and adapters for so many clients
MIB = 1 << 20


def measure(server, traffic):
    router = psutil.Process(server.process.pid)
    return {
        "router MiB": router.memory_info().rss // MIB,
        "router files": router.num_fds(),
        "shard MiB": traffic.shard().memory_info().rss // MIB,
        "shard files": traffic.shard().num_fds(),
    }


def run_for(seconds, traffic, server, seed):
    """Ends at rest, so that two measurements compare."""
    until = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        runs = [threads.submit(traffic.client, seed + number, until) for number in range(CLIENTS)]
        runs.append(threads.submit(traffic.trouble, until, kill_every=min(60, seconds)))
        for run in runs:
            run.result()
    server.complete(completion("Once"))
    wait_until(lambda: not any(gauges(server)))
    return measure(server, traffic)


def gauges(server):
    page, names = (
        server.get("/metrics").text,
        ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"),
    )
    return [float(re.search(rf"^vllm:{name}{{.*}} (.+)$", page, re.MULTILINE)[1]) for name in names]


def test_soak(toy, tmp_path, capsys):
    with run_mock_hub() as hub:
        write_adapters(root := tmp_path / "adapters", hub)
        size = (root / "c0" / "adapter_model.safetensors").stat().st_size
        common = "--model-id", toy, "--adapter-root", root, "--max-batch-total-tokens", CACHE_TOKENS
        small = "--adapter-memory", f"{POOL * size}B", "--adapter-cache-size", f"{100 * size}B"
        others = "--speculate", 3, "--adapter-refresh-interval", 5
        with serve(*common, *small, *others, env=hub.environment(tmp_path)) as server:
            traffic = Traffic(server, root, hub)
            early = run_for(SECONDS / 3, traffic, server, seed=0)
            late = run_for(SECONDS * 2 / 3, traffic, server, seed=CLIENTS)
            # The pools are whole: one request can have every block, and as many adapters as fit run at once.
            server.complete(completion([5] * (CACHE_TOKENS - 1), max_tokens=1))
            with server.crowd([f"c{number}" for number in range(POOL)]):
                pass
            assert "Traceback" not in server.log

    with serve(*common, "--prefix-caching", "false") as alone:

        @cache
        def solo(body, content):
            return fingerprint(alone.complete(BODIES[body] | {"model": content}))

        wrong = [each for each in traffic.served if all(each[2] != solo(each[0], one) for one in each[1])]
        assert solo(0, "c1") not in (solo(0, "c2"), solo(0, None))

    with capsys.disabled():
        print(f"\n{dict(traffic.counts)}\n{len(wrong)} wrong\nAfter a third: {early}\nAt the end: {late}")
    assert not wrong
    assert traffic.counts["shard kills"] >= 2 and len(hub.downloads) > 0
    for name in ("router", "shard"):
        assert late[f"{name} MiB"] <= 1.1 * early[f"{name} MiB"]
        assert late[f"{name} files"] <= early[f"{name} files"] + CLIENTS  # idle connections to the hub
