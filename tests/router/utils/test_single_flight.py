import asyncio

from lorikeet_router.utils.single_flight import SingleFlight


def test_the_least_recently_used_result_is_forgotten():
    runs = []

    async def work(key):
        runs.append(key)
        return key.upper()

    async def scenario():
        once = SingleFlight(work, capacity=2)
        return [await once.get(key) for key in "abacab"]

    assert asyncio.run(scenario()) == list("ABACAB")
    assert runs == list("abcb")


def test_cancelling_the_first_waiter_does_not_harm_the_second():
    async def scenario():
        gate = asyncio.Event()
        once = SingleFlight(lambda key: gate.wait(), capacity=1)
        first, second = (asyncio.create_task(once.get("a")) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        gate.set()
        return first.cancelled(), await second

    assert asyncio.run(scenario()) == (True, True)


def test_a_run_that_nobody_waits_for_is_cancelled_and_a_later_caller_starts_another():
    events = []

    async def work(key):
        events.append("started")
        try:
            await asyncio.sleep(60 if len(events) == 1 else 0)
        except asyncio.CancelledError:
            events.append("cancelled")
            raise
        return key

    async def scenario():
        once = SingleFlight(work, capacity=1)
        waiter = asyncio.create_task(once.get("a"))
        await asyncio.sleep(0.01)
        waiter.cancel()
        while "cancelled" not in events:
            await asyncio.sleep(0.01)
        return await once.get("a")

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == "a"
    assert events == ["started", "cancelled", "started"]


def test_a_retry_finds_the_run_that_lingers():
    runs = []

    async def scenario():
        gate = asyncio.Event()
        once = SingleFlight(lambda key: runs.append(key) or gate.wait(), capacity=1, linger=60)
        first = asyncio.create_task(once.get("a"))
        await asyncio.sleep(0.01)
        first.cancel()
        await asyncio.sleep(0.01)
        gate.set()
        return await once.get("a")

    assert asyncio.run(scenario())
    assert runs == ["a"]
