from pathlib import Path

from lorikeet_router.jobs import AdapterRef
from lorikeet_router.scheduling.adapter_pool import AdapterPool
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload

OLD, OTHER = (AdapterRef(Path(name), "1", 10) for name in ("old", "other"))


def test_a_retired_adapter_leaves_with_its_last_user_and_holds_up_nobody():
    pool = AdapterPool(100)
    pool.acquire(1, OLD, 0)
    assert pool.plan(0) == [AdapterLoad(0, OLD)]
    pool.retire(OLD)
    pool.loaded(OLD, b"digest")
    pool.acquire(2, OTHER, 0)
    assert (pool.plan(0), pool.count_users(OLD)) == ([AdapterLoad(1, OTHER)], 1)
    pool.release(1, OLD)
    assert (pool.plan(0), pool.count_users(OLD)) == ([AdapterUnload(0)], None)

    pool.acquire(3, OLD, 0)
    assert pool.plan(0) == [AdapterLoad(2, OLD)]
    pool.loaded(OLD, b"digest")
    pool.release(3, OLD)
    assert pool.plan(0) == []  # once it is back, it stays like any other
