"""A shard that dies. The simulation's `finish` checks that every answer is still the solo run's."""

from lorikeet_router.engine.interface import Job
from lorikeet_router.scheduling.sequence import Sequence
from tests.support.simulation import KILLER, Simulation, Thirds, adapter, limits


def crowded():
    simulation = Simulation(limits(block_count=200))
    for number in range(6):
        simulation.submit(Job((number, 1, 2), 60, adapter=adapter(f"a{number % 3}"), constraint=Thirds()))
    simulation.run_until(lambda: all(simulation.answers))
    return simulation


def test_streams_outlive_many_deaths_if_they_get_on_in_between():
    simulation = crowded()
    for length in range(5, 50, 5):
        simulation.run_until(lambda length=length: min(map(len, simulation.answers)) >= length)
        simulation.kill_shard()
    simulation.finish()
    assert set(simulation.endings.values()) == {"length"}


def test_a_request_that_kills_shards_fails_alone():
    simulation = crowded()
    killer = simulation.submit(Job((1, KILLER), 5))
    simulation.finish()
    assert "on this request" in str(simulation.endings.pop(killer))
    assert set(simulation.endings.values()) == {"length"}
    assert simulation.deaths in (3, 4)


def test_an_adapter_whose_load_kills_shards_costs_no_more_for_having_many_requests():
    simulation = crowded()
    users = [simulation.submit(Job((1, 2), 5, adapter=adapter("bomb", "fatal"))) for _ in range(20)]
    simulation.finish()
    assert simulation.deaths in (3, 4)
    assert all("while loading it" in str(simulation.endings.pop(number)) for number in users)
    assert set(simulation.endings.values()) == {"length"}


def test_nobody_is_blamed_beside_a_load_whose_request_has_hung_up():
    simulation = Simulation(limits())
    simulation.stalled = {adapter("slow"), adapter("abandoned")}
    innocent = simulation.submit(Job((1, 2), 5, adapter=adapter("slow")))
    for death in range(3):
        simulation.tick()
        if death == 2:  # as if the request had come, and gone, before the trial began
            sequence = Sequence(-1, Job((1,), 1), [1], 1)
            simulation.scheduler._adapters.acquire(sequence, abandoned := adapter("abandoned"))
            simulation.tick()
            simulation.scheduler._adapters.release(sequence, abandoned)
        simulation.kill_shard()
    simulation.stalled.clear()
    simulation.finish()
    assert simulation.endings[innocent] == "length"
