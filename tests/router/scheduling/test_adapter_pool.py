"""Loads, retirement and pins in the adapter pool."""

import pytest

from lorikeet_router.engine.interface import Job
from lorikeet_router.errors import InvalidRequestError
from tests.support.simulation import Simulation, adapter, limits


def run(simulation, ref, tokens=2, tenant="", ticks=100):
    number = simulation.submit(Job((1, 2), tokens, adapter=ref, tenant=tenant))
    simulation.run_until(lambda: number in simulation.endings, ticks)
    for _ in range(4):  # until the shard has released it
        simulation.tick()


def test_a_retired_adapter_leaves_with_its_last_user_and_holds_up_nobody():
    simulation, old = Simulation(limits()), adapter("old")
    user = simulation.submit(Job((1,), 200, adapter=old))
    simulation.tick()
    simulation.scheduler.retire_adapter(old)
    run(simulation, adapter("other"))
    assert simulation.scheduler.count_users(old) == 1
    simulation.cancel(user)
    simulation.run_until(lambda: simulation.scheduler.count_users(old) is None, ticks=5)
    run(simulation, old)
    assert simulation.scheduler.count_users(old) == 0  # once it is back, it stays like any other


def test_a_tenants_slow_loads_hold_up_no_other_tenant_and_abandoned_ones_never_start():
    simulation, slow = Simulation(limits()), [adapter(f"slow{number}") for number in range(100)]
    simulation.stalled.update(slow)
    requests = [simulation.submit(Job((1,), 1, adapter=ref, tenant="loud")) for ref in slow]
    for number in range(50):
        run(simulation, adapter(f"n{number}"), tenant="quiet", ticks=8)
    for number in requests:
        simulation.cancel(number)
    simulation.stalled.clear()
    simulation.finish()
    assert sum(simulation.loads[ref] for ref in slow) == 2


def test_the_users_of_a_pinned_adapter_are_never_preempted_for_its_room():
    simulation, pinned = Simulation(limits(adapter_memory=20, block_count=999)), adapter("pinned")
    run(simulation, pinned)
    simulation.scheduler.pin(pinned)
    user, *others = (
        simulation.submit(Job((1,), 200, adapter=ref)) for ref in (pinned, adapter("a"), adapter("b"))
    )
    simulation.finish()
    assert simulation.starts[user] == 1 and all(simulation.starts[each] > 1 for each in others)


def test_a_pinned_adapter_keeps_its_room_during_a_restart():
    simulation, pinned = Simulation(limits(adapter_memory=20)), adapter("pinned")
    run(simulation, pinned)
    simulation.scheduler.pin(pinned)
    simulation.kill_shard()
    for name in "ab":
        simulation.submit(Job((1,), 50, adapter=adapter(name)))
    simulation.tick()
    run(simulation, pinned, ticks=8)
    simulation.finish()


def test_a_pin_does_not_take_the_room_of_an_open_request():
    simulation = Simulation(limits())
    simulation.submit(Job((1,), 5, adapter=adapter("large", size=95)))
    with pytest.raises(InvalidRequestError, match="no room for others"):
        simulation.scheduler.check_pin(adapter("small"))
    simulation.finish()
