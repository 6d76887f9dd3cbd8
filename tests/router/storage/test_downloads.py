import asyncio
import errno
import os
from contextlib import ExitStack

import pytest

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.errors import AdapterError
from lorikeet_router.storage import transfer
from tests.support.fake_engine import write_adapter
from tests.support.mock_hub import ADAPTER

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize(
    ("name", "message"),
    [(WEIGHTS, "at most 256.0 MiB; .*--max-adapter-size"), ("tokenizer.json", "at most 64.0 MiB")],
)
def test_a_file_too_large_is_refused_before_any_download(server, hub, name, message):
    hub.publish("org/a", ADAPTER | {"tokenizer.json": b"{}"})
    hub.sizes[name] = 1 << 30
    with pytest.raises(AdapterError, match=f"1.0 GiB, and may have {message}"):
        server.find("org/a")
    assert hub.downloads == []


def test_a_file_larger_than_listed_is_refused(server, hub):
    hub.publish("org/a")
    hub.sizes[WEIGHTS] = 3
    with pytest.raises(AdapterError, match="size that was listed"):
        server.find("org/a")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "connection .* failed"), ("damaged", "damaged"), ((502, {}), "answered 502")],
)
def test_a_failed_transfer_gets_three_tries_and_leaves_nothing(server, hub, tmp_path, fault, message):
    hub.publish("org/a")
    hub.faults = [fault] * 5
    with pytest.raises(AdapterError, match=message) as raised:
        server.find("org/a")
    assert hub.url not in str(raised.value)
    assert hub.downloads.count(WEIGHTS) == 3
    assert list(tmp_path.rglob("adapter_*")) == []
    assert server.weights("org/a") == b"weights"


def test_retry_after_is_honoured(server, hub, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    hub.publish("org/a")
    hub.faults = [(429, {"Retry-After": "7"}), (429, {"RateLimit": '"api";r=0;t=9'})]
    server.find("org/a")
    assert [pause for pause in pauses if pause] == [7, 9]

    hub.publish("org/b")
    hub.faults = [(503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})]
    with pytest.raises(AdapterError, match=r"try again in \d+ seconds"):
        server.find("org/b")


def test_a_full_disk_fails_one_try_and_shows_no_path(server, hub, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(tmp_path))

    hub.publish("org/a")
    hub.publish("org/cached")
    with ExitStack() as leases, monkeypatch.context() as patch:
        server.find("org/cached", leases=leases)
        patch.setattr(os, "fsync", full)
        with pytest.raises(AdapterError, match=r"No space left.*--adapter-cache") as raised:
            server.find("org/a")
        assert server.weights("org/cached") == b"weights"
    assert str(tmp_path) not in str(raised.value)
    assert server.weights("org/a") == b"weights"


def test_a_stalled_download_times_out_and_the_next_try_works(start, hub, monkeypatch):
    hub.publish("org/a")
    hub.flowing.clear()
    with pytest.raises(AdapterError, match=r"within 0\.1 seconds; .*--adapter-download-timeout"):
        start(adapter_download_timeout=0.1).find("org/a")
    server = start()
    with monkeypatch.context() as patch, pytest.raises(AdapterError, match=r"silent for 0\.05 seconds"):
        patch.setattr(transfer, "IDLE_TIMEOUT_SECONDS", 0.05)
        server.find("org/a")
    hub.flowing.set()
    assert server.weights("org/a") == b"weights"


@pytest.mark.parametrize("is_stalled", [False, True])
def test_downloads_take_turns_and_a_stalled_one_gives_up_its_own(start, hub, roots, monkeypatch, is_stalled):
    monkeypatch.setattr(transfer, "STALL_SECONDS", 0.01 if is_stalled else 600)
    write_adapter(roots[0] / "near")
    for repo in ("org/slow", "org/next"):
        hub.publish(repo)
    hub.stalled = {"org/slow"}
    hub.flowing.clear()
    sources = start(max_concurrent_downloads=1).sources

    async def scenario():
        slow = asyncio.create_task(sources.resolve(AdapterName("org/slow")))
        while not hub.downloads:
            await asyncio.sleep(0.005)
        following = asyncio.create_task(sources.resolve(AdapterName("org/next")))
        await sources.resolve(AdapterName("near"))
        await asyncio.wait([following], timeout=None if is_stalled else 0.3)
        assert (slow.done(), following.done()) == (False, is_stalled)
        hub.flowing.set()
        await asyncio.gather(slow, following)

    asyncio.run(asyncio.wait_for(scenario(), 15))
