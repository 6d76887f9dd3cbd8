"""Prefix cache hits for models that can resume only at some blocks. `finish` checks every answer."""

import random

import pytest

from lorikeet_router.engine.interface import Job
from tests.router.scheduling.test_prefix_cache import cached_tokens
from tests.support.simulation import POISON, VOCAB, Simulation, adapter, limits

# Either pool is too small for regular resume points within these prompts.
POOLS = {"state": {"slot_count": 12}, "window": {"window": 8, "window_block_count": 40}}
END = 0  # of a chat's message


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(2, VOCAB), k=length))


def simulation_of(pool, **changes):
    return Simulation(limits(**{"block_count": 4000, "step_tokens": 16} | POOLS[pool] | changes))


@pytest.fixture(params=POOLS)
def simulation(request):
    yield (simulation := simulation_of(request.param))
    simulation.finish()


def flush(simulation):
    """A long prompt passes through the whole of the window's pool."""
    cached_tokens(simulation, text(400, 99))


def test_the_next_turn_resumes_after_the_answer_or_else_near_the_prompt_s_end(simulation):
    cached_tokens(simulation, text(50), new_tokens=200)
    flush(simulation)
    said = simulation.answers[0]
    assert cached_tokens(simulation, (*text(50), *said, 1)) == 248
    assert 40 <= cached_tokens(simulation, (*text(50)[:-5], 1, *said)) <= 44


def test_the_second_chat_finds_the_system_prompt(simulation):
    def chat(seed):
        prompt = (*text(41), END, *text(30, seed), END, 1)
        return cached_tokens(simulation, prompt, stop_token_ids=frozenset([END]))

    chat(1)
    flush(simulation)
    assert chat(2) == 40


def test_the_third_prompt_resumes_where_two_have_parted(simulation):
    hits = []
    for seed in range(1, 4):
        hits.append(cached_tokens(simulation, (*text(60), seed, *text(30, seed))))
        flush(simulation)
    assert hits[::2] == [0, 60]


def test_activated_adapters_share_what_precedes_their_invocation(simulation):
    prompt = (*text(42), 1, *text(30, 1))
    cached_tokens(simulation, prompt, adapter("first", invocation=(1,)))
    flush(simulation)
    assert cached_tokens(simulation, prompt, adapter("second", invocation=(1,))) == 40


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_the_samples_of_a_prompt_share_one_snapshot_and_start_together(prefix_caching):
    simulation = simulation_of("state", prefix_caching=prefix_caching, step_tokens=64)
    for _ in range(5):
        simulation.submit(Job(text(50), 3, sample_group="one"))
    simulation.finish()
    assert sorted(simulation.cached.values()) == [0, 40, 40, 40, 40]
    assert max(len(step.starts) for step in simulation.steps) == 4


def test_small_state_is_kept_for_every_block():
    simulation = Simulation(limits(slot_count=128))
    cached_tokens(simulation, text(60))
    assert cached_tokens(simulation, (*text(60)[:23], 1, 1)) == 20


def test_a_failed_sequence_leaves_no_snapshot_and_no_window(simulation):
    cached_tokens(simulation, (*text(50), *[1] * 40, POISON), adapter("a", invocation=(1,)))
    assert not any(group.pool._block_by_hash for group in simulation.scheduler._batcher.cache.groups)


def test_slots_limit_the_batch_and_leave_some_for_snapshots():
    simulation = simulation_of("state")
    for seed in range(14):
        simulation.submit(Job(text(3, seed), 40))
    simulation.finish()
    assert max(len(step.work) for step in simulation.steps) == 9


def test_prompts_far_longer_than_the_window_s_pool_run_together_in_full_chunks():
    simulation = simulation_of("window")
    for seed in range(3):
        simulation.submit(Job(text(400, seed), 100))
    simulation.finish()
    assert not any(step.preemptions for step in simulation.steps)
    assert max(len(step.work) for step in simulation.steps) == 3 and len(simulation.steps) < 1200 / 15 + 110
