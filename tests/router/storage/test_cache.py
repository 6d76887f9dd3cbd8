import asyncio
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.errors import AdapterError
from tests.support.fake_engine import write_adapter
from tests.support.mock_hub import ADAPTER

SIZE = sum(map(len, ADAPTER.values()))


def test_the_longest_unused_goes_and_never_one_that_any_server_holds(start, hub):
    for name in "abcd":
        hub.publish(f"org/{name}")
    one, other = start(adapter_cache_size=2 * SIZE), start(adapter_cache_size=2 * SIZE)
    a, b, _, c = (one.find(f"org/{name}").folder for name in "abac")
    assert (a.exists(), b.exists(), c.exists()) == (True, False, True)

    with ExitStack() as leases:
        one.find("org/a", leases=leases)
        one.find("org/c")
        d = other.find("org/d", leases=leases).folder
        assert (a.exists(), c.exists(), d.exists()) == (True, False, True)
        with pytest.raises(AdapterError, match=r"taken by adapters in use; .*--adapter-cache-size"):
            one.find("org/b")
    assert one.weights("org/b") == b"weights"
    with pytest.raises(AdapterError, match="and the disk cache"):
        start(adapter_cache_size=SIZE - 1).find("org/c")


def test_two_servers_share_one_download(start, hub):
    hub.publish("org/a")

    async def both():
        return await asyncio.gather(*(start().sources.resolve(AdapterName("org/a")) for _ in range(2)))

    assert len(set(asyncio.run(both()))) == 1
    assert sorted(hub.downloads) == sorted(ADAPTER)


def test_a_cleaned_cache_is_filled_again(server, hub, tmp_path):
    hub.publish("org/a")
    (server.find("org/a").folder / "adapter_model.safetensors").unlink()
    assert server.weights("org/a") == b"weights"
    shutil.rmtree(tmp_path / "copies")
    assert server.weights("org/a") == b"weights"


KILLED_WHILE_WRITING = """
import asyncio, os, signal, sys
from pathlib import Path
from lorikeet_router.storage.disk_cache import DiskCache, lease_of
from lorikeet_router.storage.disk import Disk
from lorikeet_router.storage.local import LocalFolder
cache, locks = DiskCache(Path(sys.argv[1]), 1 << 20, lambda _: False), []
for folder in sys.argv[2:]:
    listing = asyncio.run(LocalFolder(Path(folder), Disk(None)).list_files())
    locks += [lease_of(cache.folder(listing)), cache.claim(listing)]
    assert all(lock.take() for lock in locks)
    draft = cache.begin(listing)
    for file in listing.files:
        (draft / file.name).write_bytes(b"half")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_killed_server_leaves_is_neither_served_nor_kept(server, roots, tmp_path):
    folders = [write_adapter(roots[0] / name) for name in "ab"]
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "copies", *folders], timeout=60)
    assert len(list(tmp_path.glob("copies/v1/*.partial"))) == 2
    assert server.weights("a") == b"weights"
    assert list(tmp_path.glob("copies/v1/*.partial")) == []
