import asyncio
import random

import pytest

from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant


async def work(semaphore, tenant, log, gate=None):
    current_tenant.set(tenant)
    async with semaphore.slot():
        log.append(tenant)
        await (gate.wait() if gate else asyncio.sleep(0))


def test_a_newcomer_passes_a_tenants_backlog():
    async def scenario():
        semaphore, log = FairSemaphore(1), []
        await asyncio.gather(*(work(semaphore, tenant, log) for tenant in ["flood"] * 20 + ["new"]))
        return log

    assert asyncio.run(scenario()).index("new") <= 2


@pytest.mark.parametrize(("tenant", "most"), [("slow", 2), ("", 3)])
def test_only_a_caller_that_is_no_tenant_may_hold_every_slot(tenant, most):
    async def scenario():
        semaphore, log, gate = FairSemaphore(3), [], asyncio.Event()
        tasks = [asyncio.create_task(work(semaphore, tenant, log, gate)) for _ in range(5)]
        await asyncio.sleep(0.01)
        held = len(log)
        gate.set()
        await asyncio.gather(*tasks)
        return held, len(log)

    assert asyncio.run(scenario()) == (most, 5)


@pytest.mark.parametrize("seed", range(30))
def test_cancellations_lose_no_slot(seed):
    async def scenario():
        draw, semaphore, tasks = random.Random(seed), FairSemaphore(2), []
        for _ in range(200):
            tasks.append(asyncio.create_task(work(semaphore, draw.choice("abc"), [])))
            if draw.random() < 0.5:
                await asyncio.sleep(0)
            if draw.random() < 0.5:
                draw.choice(tasks[-6:]).cancel()
        await asyncio.wait(tasks)
        log, gate = [], asyncio.Event()
        last = [asyncio.create_task(work(semaphore, "", log, gate)) for _ in range(3)]
        await asyncio.sleep(0.001)
        held = len(log)
        gate.set()
        await asyncio.wait(last)
        return held

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == 2
