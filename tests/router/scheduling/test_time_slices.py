"""Long requests that fill the adapter pool, the batch or the KV cache keep nobody waiting until they end.

A tick is 0.1 seconds. `finish` checks that every preempted request still gives its solo run's tokens.
"""

import itertools
from collections import Counter

import pytest

from lorikeet_router.engine.interface import Job
from tests.support.simulation import VOCAB, Simulation, adapter, limits

_counter = itertools.count()


def job(tokens, ref=None, tenant="", prompt=4):
    number = next(_counter)
    opening = (number % VOCAB, number // VOCAB % VOCAB)
    return Job((opening * prompt)[:prompt], tokens, adapter=ref, tenant=tenant)


def run_for(simulation, seconds):
    for _ in range(round(seconds / simulation.tick_seconds)):
        simulation.tick()


def serve_newcomer(simulation, newcomer, within_seconds):
    """Then run the others for a while, and check all tokens so far."""
    number = simulation.submit(newcomer)
    simulation.run_until(lambda: number in simulation.endings, ticks=10 * within_seconds)
    before = sum(map(len, simulation.answers))
    run_for(simulation, 3)
    assert sum(map(len, simulation.answers)) > before
    for each in simulation.open:
        simulation.cancel(each)
    simulation.finish()


def tokens_by_tenant(simulation):
    tokens = Counter()
    for each, answer in zip(simulation.jobs, simulation.answers, strict=True):
        tokens[each.tenant] += len(answer)
    return tokens


@pytest.mark.parametrize("tenants", [("loud", "quiet"), ("one", "one"), ("", "")], ids=str)
@pytest.mark.parametrize(
    "sizes", [[100], [50, 50], [10] * 10, [25] * 12], ids=["blend", "two", "full", "flood"]
)
def test_a_newcomers_adapter_gets_room_within_seconds(sizes, tenants):
    simulation = Simulation(limits(block_count=9999))
    for number, size in enumerate(sizes):
        simulation.submit(job(2000, adapter(f"n{number}", size=size), tenants[0]))
    run_for(simulation, 10)
    serve_newcomer(simulation, job(4, adapter("new", size=25), tenants[1]), within_seconds=5)


def test_adapters_that_are_queued_behind_their_own_tenant_give_up_their_room():
    simulation = Simulation(limits(block_count=9999, batch_size=2))
    for ref in (None, None, adapter("blend", size=100)):
        simulation.submit(job(2000, ref, "loud"))
    run_for(simulation, 5)
    serve_newcomer(simulation, job(4, adapter("new"), "quiet"), within_seconds=5)


def test_a_request_for_an_idle_adapter_does_not_undo_an_eviction():
    simulation, idle = Simulation(limits(block_count=9999)), adapter("idle", size=50)
    simulation.submit(job(1, idle))
    simulation.submit(job(2000, adapter("busy", size=50)))
    run_for(simulation, 3)
    whole = simulation.submit(job(4, adapter("whole", size=100)))
    simulation.run_until(lambda: simulation.steps[-1].preemptions)
    simulation.submit(job(2000, idle))
    simulation.run_until(lambda: whole in simulation.endings, ticks=15)


def test_a_wait_that_soon_ends_by_itself_preempts_nobody():
    simulation = Simulation(limits(adapter_memory=10, batch_size=1))
    simulation.submit(job(50, adapter("a"), "a"))
    run_for(simulation, 4)
    simulation.submit(job(4, adapter("b"), "b"))
    simulation.submit(job(4, None, "c"))
    simulation.finish()
    assert set(simulation.starts.values()) == {1}


@pytest.mark.parametrize("scarce", [{"adapter_memory": 10}, {"batch_size": 1}], ids=str)
def test_recomputing_for_longer_than_a_time_slice_causes_no_livelock(scarce):
    simulation = Simulation(limits(block_count=999, step_tokens=2, prefix_caching=False, **scarce))
    for name in "abc":
        simulation.submit(job(100, adapter(name), name, prompt=150))  # 7.5 s of prefill
    simulation.finish()
    # Each has 17.5 s of work, and gets twice as far in each run: 2, 4, 8, 16 s, and to the end.
    assert list(simulation.starts.values()) == [5, 5, 5]


@pytest.mark.parametrize(
    "scarce", [{"adapter_memory": 10}, {"adapter_memory": 40}, {"batch_size": 1}], ids=str
)
def test_tenants_get_equal_time_however_many_long_requests_they_send(scarce):
    simulation = Simulation(limits(block_count=9999, attention_span=8, **scarce))
    for tenant, count in (("a", 30), ("b", 4), ("c", 4)):
        for number in range(count):
            simulation.submit(job(5000, adapter(f"{tenant}{number}"), tenant))
    run_for(simulation, 120)
    tokens = tokens_by_tenant(simulation)
    assert min(tokens.values()) > 0.6 * max(tokens.values())
    assert sum(simulation.starts.values()) < 120 * simulation.shard.limits.adapter_memory / 10


def test_a_flood_of_adapters_preempts_its_own_and_not_a_smaller_tenants():
    simulation = Simulation(limits(block_count=9999, attention_span=8))
    quiet = simulation.submit(job(5000, adapter("own"), "quiet"))
    for number in range(30):
        simulation.submit(job(5000, adapter(f"n{number}"), "loud"))
    run_for(simulation, 30)
    assert simulation.starts[quiet] == 1 and all(simulation.answers)


def test_blends_that_fill_the_pool_get_one_tenants_share_of_the_time():
    simulation = Simulation(limits(block_count=9999, attention_span=8))
    for name in "abcdefgh":
        simulation.submit(job(5000, adapter(name), name))
    for number in range(5):
        simulation.submit(job(5000, adapter(f"blend{number}", size=100), "loud"))
    run_for(simulation, 70)
    tokens = tokens_by_tenant(simulation)
    assert 50 < tokens.pop("loud") < min(tokens.values()) / 2


@pytest.mark.parametrize(
    ("scarce", "holders", "prompt"),
    [
        ({"batch_size": 1}, "a", 4),
        ({"batch_size": 2}, "aa", 4),
        ({"batch_size": 3}, "abc", 4),
        ({"block_count": 250}, "a", 600),
        ({"block_count": 500}, "aa", 600),
        ({"block_count": 1000}, "aaaa", 600),
    ],
    ids=str,
)
def test_a_few_long_requests_do_not_keep_another_tenant_out_of_the_batch(scarce, holders, prompt):
    sizes = limits(**{"block_count": 999, "step_tokens": 512} | scarce)
    simulation = Simulation(sizes)
    for tenant in holders:
        simulation.submit(job(390, None, tenant, prompt))
    run_for(simulation, 5)
    newcomer = job(4, None, "quiet", 4 if prompt == 4 else 3 * sizes.block_count)
    serve_newcomer(simulation, newcomer, within_seconds=5)


def test_requests_that_share_one_long_prompt_are_preempted_together():
    simulation, long = Simulation(limits(block_count=400, step_tokens=512)), job(390, None, "loud", 800)
    simulation.submit(long)
    simulation.submit(long)
    run_for(simulation, 3)
    serve_newcomer(simulation, job(4, None, "quiet", 1000), within_seconds=5)


def test_a_tenant_is_found_behind_any_number_of_anothers_short_requests():
    simulation = Simulation(limits(batch_size=1, block_count=999))
    simulation.submit(job(2000, None, "loud"))
    run_for(simulation, 3)
    for _ in range(60):
        simulation.submit(job(1, None, "loud", 1))
    serve_newcomer(simulation, job(4, None, "quiet", 200), within_seconds=5)


def test_without_tenants_a_full_batch_is_not_time_sliced():
    simulation = Simulation(limits(batch_size=2, block_count=999))
    for name in "abc":
        simulation.submit(job(100, adapter(name)))
    simulation.finish()
    assert set(simulation.starts.values()) == {1}


@pytest.mark.parametrize("pool", [40, 100])
def test_a_flood_that_fills_the_batch_and_perhaps_the_pool_keeps_no_tenant_waiting(pool):
    simulation = Simulation(limits(batch_size=64, block_count=9999, adapter_memory=pool, attention_span=8))
    for number in range(120):
        simulation.submit(job(2000, adapter(f"n{number % 4}"), "loud"))
    run_for(simulation, 3)
    serve_newcomer(simulation, job(4, adapter("new"), "quiet"), within_seconds=5)
