"""Under traffic that never lets up, nobody starves, and nobody holds up those behind."""

import cProfile
import itertools
import pstats
import sys
from collections import Counter
from dataclasses import replace

import pytest

from lorikeet_router.engine.interface import Job
from tests.support.simulation import VOCAB, Simulation, Thirds, adapter, limits

_counter = itertools.count()


def job(prompt_length=4, new_tokens=4, ref=None):
    number = next(_counter)
    opening = (number % VOCAB, number // VOCAB % VOCAB, number // VOCAB**2 % VOCAB)
    return Job((opening * prompt_length)[:prompt_length], new_tokens, adapter=ref)


def serve_amid_traffic(simulation, victim, make_job, at_once):
    """Return how many later jobs ended before the victim did."""

    def top_up():
        for _ in range(at_once - len(simulation.open)):
            simulation.submit(make_job())

    simulation.run_until(lambda: top_up() or simulation.ticks > 30)
    number = simulation.submit(victim)
    simulation.run_until(lambda: top_up() or number in simulation.endings, ticks=500)
    passed = sum(other > number for other in simulation.endings)
    simulation.finish()
    return passed


def staggered(ref=None):
    lengths = itertools.cycle([3, 5, 8, 13])
    return lambda: job(new_tokens=next(lengths), ref=ref)


def test_an_adapter_gets_the_one_place_from_a_busy_adapter():
    simulation = Simulation(limits(adapter_memory=10))
    assert serve_amid_traffic(simulation, job(ref=adapter("b")), staggered(adapter("a")), at_once=6) > 0


def test_a_large_adapter_gets_room_from_an_endless_line_of_small_ones():
    names, lengths = itertools.count(), itertools.cycle([3, 5, 8, 13])

    def small():
        return job(new_tokens=next(lengths), ref=adapter(f"small{next(names)}"))

    assert serve_amid_traffic(Simulation(limits()), job(ref=adapter("big", size=100)), small, at_once=8) > 0


def test_a_prompt_that_needs_the_whole_cache_gets_it():
    simulation = Simulation(limits(block_count=32))
    assert serve_amid_traffic(simulation, job(120, 8), staggered(), at_once=8) > 0


def test_a_long_prompt_advances_among_short_ones_that_could_fill_every_step():
    simulation = Simulation(limits(block_count=1000, batch_size=100, step_tokens=8))
    assert serve_amid_traffic(simulation, job(200), lambda: job(4, 1), at_once=30) > 20


def test_a_long_prompt_gets_a_place_in_a_full_batch():
    serve_amid_traffic(Simulation(limits(batch_size=2)), job(40), staggered(), at_once=10)


def test_requests_pass_one_whose_adapter_is_still_loading():
    simulation = Simulation(limits())
    simulation.stalled.add(adapter("slow"))
    waiting = simulation.submit(job(ref=adapter("slow")))
    for ref in (None, adapter("quick")):
        simulation.submit(job(ref=ref))
    simulation.run_until(lambda: simulation.open == [waiting], ticks=20)
    simulation.stalled.clear()
    simulation.finish()


def test_small_adapters_and_the_base_pass_an_adapter_that_waits_for_room():
    simulation = Simulation(limits(block_count=200))
    holder = simulation.submit(job(new_tokens=300, ref=adapter("holder", size=60)))
    blocked = simulation.submit(job(ref=adapter("blocked", size=60)))
    simulation.run_until(lambda: simulation.ticks > 5)
    for ref in (None, adapter("small")):
        simulation.submit(job(ref=ref))
    simulation.run_until(lambda: simulation.open == [holder, blocked], ticks=20)
    simulation.finish()


def test_short_prompts_pass_one_that_waits_for_blocks():
    simulation = Simulation(limits(block_count=100))
    holder, blocked = simulation.submit(job(100, 200)), simulation.submit(job(390, 2))
    simulation.run_until(lambda: simulation.ticks > 100)
    simulation.submit(job())
    simulation.run_until(lambda: simulation.open == [holder, blocked], ticks=20)
    simulation.finish()


def test_a_running_stream_gets_a_token_from_every_step_of_a_long_prefill():
    simulation = Simulation(limits(block_count=200))
    stream = simulation.submit(job(new_tokens=100))
    simulation.tick()
    long = simulation.submit(job(400, 1))
    simulation.run_until(lambda: long in simulation.endings)
    assert len(simulation.steps) > 400 // 32
    assert all(
        any(work.sequence == stream and work.sample for work in step.work) for step in simulation.steps
    )


def test_chunks_shrink_as_attention_grows_until_the_window_is_full():
    simulation = Simulation(limits(block_count=200, step_tokens=64, keys_per_token=100, attention_span=300))
    simulation.submit(job(700, 1))
    simulation.finish()
    counts = [work.count for step in simulation.steps for work in step.work]
    assert counts[0] > 45
    assert set(counts[-10:-1]) == {64 // 4}


def test_scoring_a_prompt_pays_for_the_head():
    simulation = Simulation(limits(head_cost=3))
    simulation.submit(Job(tuple(range(40)), 1, prompt_logprobs=True))
    simulation.finish()
    assert 6 <= max(work.count for step in simulation.steps for work in step.work) <= 32 / (1 + 3)


@pytest.mark.parametrize("full", [{"batch_size": 8, "block_count": 999}, {"block_count": 120}])
@pytest.mark.parametrize("flood_size", [20, 400])
def test_a_flood_of_long_answers_does_not_keep_another_adapter_waiting(full, flood_size):
    simulation = Simulation(limits(**full))
    for _ in range(flood_size):
        simulation.submit(job(40, 200, adapter("loud")))
    simulation.run_until(lambda: simulation.ticks > 30)
    quiet = simulation.submit(job(40, 4, adapter("quiet")))
    simulation.run_until(lambda: quiet in simulation.endings, ticks=12)


def test_two_floods_get_as_many_tokens_each_whatever_their_requests_sizes():
    simulation = Simulation(limits(batch_size=4, block_count=200))
    for size, tenant in ((40, "large"), (10, "small")):
        for number in range(8000 // size):  # a tenant gains nothing from using many adapters
            ref = adapter(f"n{number % 5}") if tenant == "small" else None
            simulation.submit(replace(job(size, size, ref), tenant=tenant))
    simulation.run_until(lambda: simulation.ticks > 1500)
    had = Counter()
    for each, answer in zip(simulation.jobs, simulation.answers, strict=True):
        had[each.tenant] += len(answer)
    assert 0.75 < had["large"] / had["small"] < 1.33


def test_a_tenants_flood_of_adapters_does_not_keep_anothers_out_of_the_pool():
    simulation = Simulation(limits())  # the pool holds 10
    for number in range(300):
        simulation.submit(replace(job(ref=adapter(f"n{number}")), tenant="loud"))
    simulation.run_until(lambda: simulation.ticks > 10)
    # One of its own, and one for which the flood waits at the end of the line.
    quiet = [simulation.submit(replace(job(ref=adapter(name)), tenant="quiet")) for name in ("own", "n299")]
    simulation.run_until(lambda: set(quiet) <= simulation.endings.keys(), ticks=30)
    simulation.finish()


def calls_to_plan_a_step(waiting):
    simulation = Simulation(limits(batch_size=4))
    for number in range(waiting):
        simulation.submit(job(new_tokens=40, ref=adapter(f"n{number}") if number % 2 else None))
    simulation.run_until(lambda: simulation.ticks > 25)  # the first pending load is overdue
    with cProfile.Profile() as profile:
        simulation.tick()
    return pstats.Stats(profile).total_calls


def test_planning_takes_no_more_calls_behind_a_longer_queue():
    assert calls_to_plan_a_step(4000) < 1.05 * calls_to_plan_a_step(200)


def lines_to_plan_a_step(waiting):
    """Counted by line, since a generator that filters makes no call for what it skips."""
    simulation, lines = Simulation(limits(batch_size=4)), []
    for _ in range(waiting):
        simulation.submit(replace(job(new_tokens=40), constraint=Thirds()))
    simulation.run_until(lambda: simulation.ticks > 10)

    def count(*_):
        lines.append(None)
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        simulation.tick()
    finally:
        sys.settrace(earlier)
    return len(lines)


def test_planning_takes_no_longer_behind_more_requests_with_grammars():
    assert lines_to_plan_a_step(2000) < 1.05 * lines_to_plan_a_step(200)


def test_a_sliding_window_frees_the_blocks_behind_it():
    simulation = Simulation(limits(block_count=100, attention_span=12))
    streams = [simulation.submit(job(4, 300)) for _ in range(10)]  # each would end with 76 blocks
    simulation.run_until(lambda: len(simulation.answers[0]) > 250)
    assert simulation.scheduler.occupancy().used_blocks <= 10 * 5
    simulation.finish()
    assert [simulation.starts[number] for number in streams] == [1] * 10
