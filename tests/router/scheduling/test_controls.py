"""Pausing, and a request's priority. `Simulation.finish` holds every answer to its solo run."""

from lorikeet_router.engine.interface import Job
from tests.support.simulation import Simulation, adapter, limits

PROMPT = tuple(range(9))


def busy(**changes):
    """Two jobs that run and fill the batch and the adapter pool, and one that waits for each."""
    simulation = Simulation(limits(batch_size=2, adapter_memory=10, **changes))
    for name in "aaab":
        simulation.submit(Job(PROMPT, 20, adapter=adapter(name)))
    simulation.run_until(lambda: len(simulation.answers[1]) == 6)
    return simulation


def pause(simulation, mode):
    """Pause, and return the answers' lengths, which a later job and more time must not change."""
    simulation.pause(mode)
    simulation.submit(Job(PROMPT, 3))
    simulation.run_until(lambda: simulation.scheduler.is_quiet)
    lengths = list(map(len, simulation.answers))
    for _ in range(100):
        simulation.tick()
    assert list(map(len, simulation.answers)) == lengths
    return lengths


def test_keep_freezes_the_answers_and_they_go_on_from_their_cached_blocks():
    simulation = busy()
    lengths = pause(simulation, "keep")
    assert 6 <= lengths[1] <= 8 and lengths[2:] == [0, 0, 0] and not simulation.endings
    before = len(simulation.steps)
    simulation.finish()
    again = next(start for step in simulation.steps[before:] for start in step.starts if start.sequence == 1)
    assert len(again.tokens) - again.cached_tokens <= 4 + 2  # a block, and the steps that were in flight


def test_wait_lets_the_open_jobs_finish():
    simulation = busy()
    assert pause(simulation, "wait") == [20, 20, 20, 20, 0]
    simulation.finish()


def test_abort_ends_each_answer_at_its_next_token_also_a_frozen_one():
    simulation = busy()
    frozen = pause(simulation, "keep")
    assert pause(simulation, "abort") == [length + 1 for length in frozen] + [0]
    assert simulation.open == [5]
    simulation.finish()


def test_a_probe_loads_its_adapter_while_a_full_server_is_paused():
    simulation = busy()
    pause(simulation, "keep")
    probe = simulation.submit(Job((0,), 1, adapter=adapter("next"), is_probe=True))
    simulation.run_until(lambda: probe in simulation.endings, ticks=5)
    simulation.finish()


def test_a_pause_outlasts_a_restart():
    simulation = busy()
    lengths = pause(simulation, "keep")
    simulation.kill_shard()
    assert pause(simulation, "wait") == [*lengths, 0]
    simulation.finish()


def order_of(jobs):
    simulation = Simulation(limits(batch_size=1))
    for tenant, priority in jobs:
        simulation.submit(Job(PROMPT, 2, tenant=tenant, priority=priority))
    simulation.finish()
    return list(simulation.endings)


def test_lower_priorities_go_first_and_equal_ones_in_their_order():
    assert order_of(("", priority) for priority in (3, 0, 3, -1, 0)) == [3, 1, 4, 0, 2]


def test_a_priority_wins_nothing_from_another_tenant():
    order = order_of([("a", -number) for number in range(6)] + [("b", 100)] * 3)
    assert [number for number in order if number < 6] == [5, 4, 3, 2, 1, 0]
    assert [number < 6 for number in order[:6]] == [True, False] * 3


def test_a_short_prompt_does_not_pass_a_more_urgent_one():
    simulation = Simulation(limits(batch_size=2))
    for prompt, priority in (((1,), 1), ((2,) * 9, 0), ((3,) * 9, 0)):
        simulation.submit(Job(prompt, 2, priority=priority))
    simulation.finish()
    assert list(simulation.starts) == [1, 2, 0]
