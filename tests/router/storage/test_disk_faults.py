"""A cache or a root that is locked, stalled, full or gone, and the shares of files and room."""

import asyncio
import errno
import fcntl
import os
import shutil
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from lorikeet_router.adapters import versions
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.errors import AdapterError
from lorikeet_router.storage import adapter_cache, disk, local, transfer
from lorikeet_router.storage import disk_cache as cache
from lorikeet_router.storage.disk import DiskError
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.fake_engine import write_adapter
from tests.support.http_app import source_config
from tests.support.mock_hub import ADAPTER

SIZE = sum(map(len, ADAPTER.values()))


@pytest.fixture
def stall():
    """A function that blocks until the test ends."""
    over = threading.Event()
    yield lambda *_: over.wait()
    over.set()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("fault", ["locked", "lease locked", "stalled", "read-only", "not a folder"])
def test_a_failing_cache_is_named_and_resident_adapters_go_on(
    tmp_path, roots, hub, monkeypatch, stall, clock, fault
):
    resident, copies = set(), tmp_path / "copies"
    sources = Resolver(source_config(tmp_path, adapter_root=roots), resident.__contains__)
    hub.publish("org/hot")
    for name in ("hot", *"abcdefghijkl"):
        write_adapter(roots[0] / name)

    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    async def scenario(locks):
        hot = {name: await sources.resolve(AdapterName(name)) for name in ("hot", "org/hot")}
        resident.update(files.folder for files in hot.values())
        monkeypatch.setattr(adapter_cache, "LOCK_SECONDS", 0.1)
        monkeypatch.setattr(adapter_cache, "OPTIONAL_SECONDS", 0.01)
        shutil.rmtree(copies)
        if fault == "locked":
            (copies / "v1").mkdir(parents=True)
            fcntl.flock(locks.enter_context((copies / "v1/lock").open("w")), fcntl.LOCK_EX)
        elif fault == "not a folder":
            copies.touch()
        else:
            lock = {"lease locked": lambda *_: None, "stalled": stall, "read-only": read_only}[fault]
            monkeypatch.setattr(cache, "_lock", lock)
        if fault == "stalled":
            monkeypatch.setattr(disk, "DEADLINE_SECONDS", 1.5)
        cold = asyncio.gather(
            *(sources.resolve(AdapterName(name)) for name in "abcdefghijkl"), return_exceptions=True
        )
        for clock.ahead in (0, 700):
            assert {name: await sources.resolve(AdapterName(name)) for name in hot} == hot
        for error in await cold:
            assert isinstance(error, DiskError) and "--adapter-cache" in str(error) and error.retry_after

    with ExitStack() as locks:
        asyncio.run(scenario(locks))


def test_a_stalled_root_serves_what_it_last_held(server, roots, hub, monkeypatch, stall):
    write_adapter(roots[0] / "a")
    hub.publish("org/b")
    before = [server.find(name) for name in ("a", "org/b")]
    monkeypatch.setattr(local.LocalFolder, "_list_files", stall)
    monkeypatch.setattr(versions, "TIMEOUT_WITH_FALLBACK", 0.01)
    assert [server.find(name) for name in ("a", "org/b")] == before
    monkeypatch.setattr(disk, "DEADLINE_SECONDS", 0.01)
    for name, fresh in (("new", False), ("a", True)):
        with pytest.raises(AdapterError, match="the disk of its folder doesn't answer"):
            server.find(name, fresh=fresh)


@pytest.mark.parametrize("reports_free_space", [False, True])
def test_a_disk_smaller_than_the_budget(server, hub, tmp_path, monkeypatch, reports_free_space):
    room, fsync = 2 * SIZE, os.fsync

    def free():
        return room - sum(path.stat().st_size for path in tmp_path.glob("copies/v1/*/adapter_*"))

    def fill(descriptor):
        if free() < 0:
            assert not reports_free_space
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fill)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=room * reports_free_space, free=free())
    )
    for name in "abcd":
        hub.publish(f"org/{name}")
    with ExitStack() as leases:
        folders = [
            server.find("org/a", leases=leases).folder,
            *(server.find(f"org/{x}").folder for x in "bcd"),
        ]
        assert [folder.exists() for folder in folders] == [True, False, False, True]


def test_requests_share_one_open_file_and_kept_versions_take_few(start, hub, roots, tmp_path, monkeypatch):
    def open_leases():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))  # noqa: PTH208
        return sum(link.endswith(".lease") and link.startswith(str(tmp_path)) for link in links)

    monkeypatch.setattr("resource.getrlimit", lambda _: (8, 8))
    server, releases = start(adapter_cache_size=5 * SIZE), []
    for name in "abcdefg":
        hub.publish(f"org/{name}")
    with ExitStack() as leases:
        for _ in range(20):
            server.find("org/a", leases=leases)
        assert open_leases() == 1
    for name in "abcd":
        with ExitStack() as leases:
            files = server.find(f"org/{name}", leases=leases)
            releases.append((files.folder, server.sources.cache.retain(files)))
    asyncio.run(until(lambda: open_leases() == 2))
    for name in "efg":
        server.find(f"org/{name}")
    assert all(folder.exists() for folder, _ in releases)
    for _, release in releases:
        release()
    asyncio.run(until(lambda: not open_leases()))


def test_one_tenant_leaves_room_in_the_cache_for_others(start, hub):
    sources = start(adapter_cache_size=4 * SIZE).sources
    for name in "abcd":
        hub.publish(f"org/{name}")

    async def scenario(leases):
        current_tenant.set("greedy")
        for name in "abc":
            await sources.resolve(AdapterName(f"org/{name}"), leases)
        with pytest.raises(DiskError, match="kept for other tenants"):
            await sources.resolve(AdapterName("org/d"), leases)
        current_tenant.set("other")
        await sources.resolve(AdapterName("org/d"), leases)

    with ExitStack() as leases:
        asyncio.run(scenario(leases))


def test_one_tenants_downloads_leave_a_turn_and_end_with_their_requests(start, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "STALL_SECONDS", 600)
    monkeypatch.setattr(adapter_cache, "LINGER_SECONDS", 0)
    sources, hub.stalled = start(max_concurrent_downloads=2).sources, {f"org/{name}" for name in "abc"}
    for repo in (*hub.stalled, "org/quick"):
        hub.publish(repo)
    hub.flowing.clear()

    async def scenario():
        current_tenant.set("greedy")
        slow = [asyncio.create_task(sources.resolve(AdapterName(repo))) for repo in hub.stalled]
        await until(lambda: hub.downloads)
        current_tenant.set("other")
        await sources.resolve(AdapterName("org/quick"))
        assert len(list(tmp_path.glob("copies/v1/*.partial"))) == 1
        for task in slow:
            task.cancel()
        await until(lambda: len(asyncio.all_tasks()) == 1 and not list(tmp_path.glob("copies/v1/*.partial")))
        hub.flowing.set()
        files = await sources.resolve(AdapterName("org/a"))
        assert {path.name: path.read_bytes() for path in files.folder.iterdir()} == ADAPTER

    asyncio.run(scenario())
