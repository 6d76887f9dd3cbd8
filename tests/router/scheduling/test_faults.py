"""A shard that dies. The simulation's `finish` checks that every answer is still the solo run's."""

import pytest

from lorikeet_router.jobs import Job
from tests.router.scheduling.simulation import KILLER, Simulation, Thirds, adapter, limits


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


@pytest.mark.parametrize("job", [Job((1, KILLER), 5), Job((1, 2), 5, adapter=adapter("bomb", "fatal"))])
def test_a_request_that_kills_shards_fails_alone(job):
    simulation = crowded()
    killer = simulation.submit(job)
    simulation.finish()
    assert "on this request" in str(simulation.endings.pop(killer))
    assert set(simulation.endings.values()) == {"length"}
    assert simulation.deaths in (3, 4)
