"""What callers of the API see when the disk cache or DNS fails."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapter_routes import generate, load
from tests.support.fake_engine import write_adapter


@pytest.fixture(autouse=True)
def adapters(tmp_path):
    for name in "ab":
        write_adapter(tmp_path / "adapters" / name, name.encode())


def test_without_its_cache_a_resident_adapter_answers_and_others_name_the_disk(start, engine, tmp_path):
    client = start()
    assert generate(client, adapter_id="a").status_code == 200
    ref, idle = engine.jobs[-1].adapter, engine.occupancy()
    engine.occupancy = lambda: idle._replace(resident_adapters=(ref,))
    shutil.rmtree(tmp_path / "copies")
    (tmp_path / "copies").touch()

    assert generate(client, adapter_id="a").status_code == 200
    assert engine.jobs[-1].adapter == ref
    for reply, status in ((generate(client, adapter_id="b"), 424), (load(client, "mine", "b"), 500)):
        assert (reply.status_code, reply.headers["retry-after"]) == (status, "10")
        assert "the server can't write its disk cache" in reply.text and "--adapter-cache" in reply.text
        assert "adapter 'b'" not in reply.text and str(tmp_path) not in reply.text


def test_stalled_dns_lookups_hold_up_no_local_adapter(start, tmp_path):
    client, over = start(), threading.Event()

    async def use_up_the_default_executor():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, over.wait)

    client.portal.call(use_up_the_default_executor)
    write_adapter(tmp_path / "adapters" / "new")
    with ThreadPoolExecutor() as pool:
        try:
            replies = [
                pool.submit(generate, client, adapter_id="new"),
                pool.submit(load, client, "mine", "b"),
                pool.submit(client.get, "/adapters"),
            ]
            assert [reply.result(timeout=60).status_code for reply in replies] == [200] * 3
        finally:
            over.set()
