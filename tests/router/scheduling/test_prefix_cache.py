import pytest

from lorikeet_router.engine.interface import Job
from tests.support.simulation import POISON, Simulation, adapter, limits

PROMPT = tuple(range(18))


def cached_tokens(simulation, prompt, ref=None, new_tokens=2, pooling=None, **fields):
    number = simulation.submit(Job(prompt, new_tokens, adapter=ref, **fields), pooling)
    simulation.run_until(lambda: number in simulation.endings)
    return simulation.cached[number]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (adapter("a"), 16),
        (adapter("copy", "a"), 16),
        (adapter("a", "retrained"), 0),
        (adapter("b"), 0),
        (None, 0),
    ],
)
def test_blocks_are_shared_by_the_content_of_the_adapter(second, expected):
    simulation = Simulation(limits())
    assert cached_tokens(simulation, PROMPT, adapter("a")) == 0
    assert cached_tokens(simulation, PROMPT, second) == expected
    simulation.finish()


def test_blocks_are_shared_only_within_a_tenant():
    simulation = Simulation(limits())
    hits = [cached_tokens(simulation, PROMPT, tenant=name) for name in ("", "a", "\ud800", "a", "")]
    assert hits == [0, 0, 0, 16, 16]


def test_blocks_are_shared_only_under_one_salt_of_one_tenant():
    simulation = Simulation(limits())
    callers = [("", ""), ("", "a"), ("a", ""), ("a", "a"), ("", "a"), ("a", "a")]
    hits = [cached_tokens(simulation, PROMPT, tenant=tenant, cache_salt=salt) for tenant, salt in callers]
    assert hits == [0, 0, 0, 0, 16, 16]


def test_a_reset_empties_the_cache():
    simulation = Simulation(limits())
    cached_tokens(simulation, PROMPT)
    simulation.scheduler.reset_prefix_cache(recompute_running=False)
    assert [cached_tokens(simulation, PROMPT) for _ in range(2)] == [0, 16]
    simulation.finish()


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(("length", "last_block"), [(3, 3), (4, 4), (5, 1), (18, 2)])
def test_the_samples_of_a_prompt_share_all_but_its_last_block(prefix_caching, length, last_block):
    simulation = Simulation(limits(prefix_caching=prefix_caching))
    for _ in range(8):
        simulation.submit(Job(PROMPT[:length], 1, sample_group="one"))
    simulation.run_until(lambda: not simulation.open)
    work = [each for step in simulation.steps for each in step.work]
    assert sum(each.count for each in work) == length + 7 * last_block
    assert len({tuple(each.new_blocks[:-1]) for each in work if each.new_blocks}) == 1
    shared = length - last_block if prefix_caching else 0
    assert cached_tokens(simulation, PROMPT[:length], sample_group="another") == shared
    simulation.finish()


@pytest.mark.parametrize("fields", [{"prompt_logprobs": True}, {"pooling": "mean"}], ids=str)
def test_a_job_that_needs_every_position_fills_the_cache_but_does_not_read_it(fields):
    simulation = Simulation(limits())
    assert [cached_tokens(simulation, PROMPT, **each) for each in (fields, fields, {})] == [0, 0, 16]
    simulation.finish()


def test_blocks_outlive_their_adapter_in_the_pool():
    simulation = Simulation(limits(adapter_memory=10))
    hits = [cached_tokens(simulation, PROMPT, adapter(name)) for name in "aba"]
    assert (hits, simulation.loads[adapter("a")]) == ([0, 0, 16], 2)


def test_the_last_token_is_always_computed():
    simulation = Simulation(limits())
    assert [cached_tokens(simulation, PROMPT[:16]) for _ in range(2)] == [0, 12]


def test_the_next_turn_of_a_chat_finds_the_last_answer():
    simulation = Simulation(limits())
    cached_tokens(simulation, PROMPT, new_tokens=11)
    assert cached_tokens(simulation, (*PROMPT, *simulation.answers[0], 1, 2, 3)) == 28
    simulation.finish()


def test_a_prefix_loses_its_end_first():
    simulation = Simulation(limits(block_count=6))
    cached_tokens(simulation, PROMPT)
    cached_tokens(simulation, (40,) * 14)
    assert cached_tokens(simulation, PROMPT) == 8


def test_a_failed_sequence_leaves_nothing_to_share():
    simulation = Simulation(limits(step_tokens=8))
    cached_tokens(simulation, (*PROMPT, POISON))
    assert cached_tokens(simulation, PROMPT) == 0
    simulation.finish()


def test_many_requests_load_their_adapter_once():
    simulation = Simulation(limits())
    for _ in range(30):
        simulation.submit(Job(PROMPT, 2, adapter=adapter("a")))
    simulation.finish()
    assert simulation.loads == {adapter("a"): 1}


def test_the_adapter_that_was_used_longest_ago_is_evicted():
    simulation = Simulation(limits(adapter_memory=20))
    for name in "abaca":
        cached_tokens(simulation, PROMPT, adapter(name))
    assert simulation.loads[adapter("a")] == 1


@pytest.mark.parametrize("first_is_scored", [False, True])
def test_requests_that_arrive_together_compute_their_common_prompt_once(first_is_scored):
    simulation = Simulation(limits(block_count=200, step_tokens=64))
    for number in range(12):
        simulation.submit(Job(PROMPT, 3, prompt_logprobs=first_is_scored and number == 0))
    simulation.finish()
    assert sorted(simulation.cached.values()) == [0] + [16] * 11


def test_a_request_goes_on_when_the_one_that_computes_its_prompt_is_cancelled():
    simulation = Simulation(limits(step_tokens=4))
    first, second = (simulation.submit(Job(PROMPT, 3)) for _ in range(2))
    simulation.tick()
    simulation.cancel(first)
    simulation.finish()
    assert simulation.endings[second] == "length"
