import asyncio

from lorikeet_router.adapters.once import Once


def test_the_least_recently_used_result_is_forgotten():
    runs = []

    async def work(key):
        runs.append(key)
        return key.upper()

    async def scenario():
        once = Once(work, capacity=2)
        return [await once.get(key) for key in "abacab"]

    assert asyncio.run(scenario()) == list("ABACAB")
    assert runs == list("abcb")


def test_cancelling_the_first_waiter_does_not_harm_the_second():
    async def scenario():
        gate = asyncio.Event()
        once = Once(lambda key: gate.wait(), capacity=1)
        first, second = (asyncio.create_task(once.get("a")) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        gate.set()
        return first.cancelled(), await second

    assert asyncio.run(scenario()) == (True, True)
