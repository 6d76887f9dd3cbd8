import os
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from lorikeet_router.engine.interface import Job, SamplingParams
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.scheduling.rotary import RotaryRule
from tests.support.simulation import FAULTY, KILLER, POISON, VOCAB, Simulation, Thirds, adapter, limits

SEEDS = int(os.environ.get("SEEDS", 50))


def random_job(rng, prefixes, adapters, longest):
    prompt = [*rng.choice(prefixes), *rng.choices(range(VOCAB), k=rng.choice([0, 1, 3, 20]))]
    prompt = prompt[: rng.randint(1, longest - 1)]
    if rng.random() < 0.03:
        prompt[-1] = rng.choice([POISON, KILLER])
    constraint = Thirds(rng.choice([0, 0, 1, 4]), rng.choice([None, None, None, 0, 3]))
    return Job(
        prompt=tuple(prompt),
        max_new_tokens=rng.randint(1, min(longest - len(prompt), 30)),
        stop_token_ids=frozenset(range(rng.choice([0, 0, 3]))),
        sampling=SamplingParams(seed=rng.randrange(3)),
        adapter=rng.choice(adapters),
        prompt_logprobs=rng.random() < 0.25,
        constraint=constraint if rng.random() < 0.2 else None,
        tenant=rng.choice(["", "", "other", "third"]),
    )


def next_turn(simulation, job, rng, longest):
    """Make a job continue an earlier one, since these models resume only at few places."""
    number = rng.choice([each for each, answer in enumerate(simulation.answers) if answer][-3:] or [0])
    earlier = simulation.jobs[number]
    prompt = (*earlier.prompt, *simulation.answers[number], *job.prompt[-2:])
    if len(prompt) + job.max_new_tokens > min(longest, 100) or max(prompt) >= VOCAB:
        return job
    return replace(job, prompt=prompt, adapter=earlier.adapter, tenant=earlier.tenant)


def with_trainers_fields(job, rng):
    salt, priority = rng.choice(["", "v2"]), rng.choice([0, 0, -1, 5])
    return replace(job, cache_salt=salt, priority=priority, is_probe=rng.random() < 0.05)


def use_controls(simulation, rng, load):
    if rng.random() < load / 20:
        simulation.pause(rng.choice(["abort", "wait", "keep", "keep"]))
    elif simulation.scheduler.is_paused and rng.random() < 0.15:
        simulation.resume()
    if rng.random() < load / 50:
        simulation.scheduler.reset_prefix_cache(recompute_running=rng.random() < 0.5)


def with_more_groups(sizes, rng):
    """Recurrent state, layers with a window beside others, or both."""
    has_state, has_window = rng.choice([(True, False), (False, True), (True, True)])
    window = rng.choice([1, 5, 20])
    least = -(-(window - 1) // sizes.block_size) + 1
    return replace(
        sizes,
        slot_count=has_state * rng.choice([2, 4, 12, 200]),
        window=window,
        window_block_count=has_window * (least + rng.choice([0, 1, 8, 60])),
        block_count=rng.choice([12, 40, 200]),
        step_tokens=rng.choice([2, 7, 64]),
    )


def simulate(seed, jobs=80, more_groups=False):
    rng = random.Random(seed)
    sizes = limits(
        block_size=rng.choice([1, 4, 16]),
        block_count=rng.choice([3, 12, 40, 200]),
        batch_size=rng.choice([1, 3, 32]),
        step_tokens=rng.choice([1, 2, 7, 64]),
        keys_per_token=rng.choice([4, 1000]),
        rotary=[RotaryRule(), RotaryRule(18, recomputes=True), RotaryRule(18)][seed % 3],
        head_cost=rng.choice([0, 0.4, 9]),
        attention_span=rng.choice([10**6, 10**6, 5, 20]),
        speculate=rng.choice([0, 1, 5]),
        step_costs=rng.choice([(1,) * 16, tuple(range(100, 1100))]),
    )
    sizes = with_more_groups(sizes, rng) if more_groups else sizes
    sizes = replace(sizes, self_drafts=seed % 2 == 1)
    # Two names with one content, two contents under one name, and one that fills the pool.
    adapters = [None, adapter("a"), adapter("copy", "a"), adapter("a", "retrained"), adapter("big", size=100)]
    adapters += [adapter("bad", "broken"), *(adapter(f"n{i}", size=rng.randint(5, 60)) for i in range(5))]
    adapters += [adapter("bomb", "fatal")] * (seed % 4 == 0)
    prefixes = [rng.choices(range(VOCAB), k=length) for length in (1, 16, 17, 48)]
    for name, tokens in (("early", prefixes[1][2:4]), ("late", prefixes[3][20:21])):
        adapters.append(adapter(name, invocation=tuple(tokens)))
    simulation, load = Simulation(sizes, rng), rng.choice([0.05, 0.3, 1.0])
    scheduler, simulation.tick_seconds = simulation.scheduler, rng.choice([0.01, 0.1, 1.0])
    has_trainer = seed % 5 == 0
    while len(simulation.jobs) < jobs:
        if rng.random() < (load / 5 if more_groups else load):  # so that earlier turns have ended
            job = random_job(rng, prefixes, adapters, sizes.block_size * sizes.block_count)
            if more_groups and simulation.jobs and rng.random() < 0.6:
                job = next_turn(simulation, job, rng, sizes.block_size * sizes.block_count)
            if job.adapter and job.adapter.size_bytes > 100 - sum(e.size_bytes for e in scheduler.pins):
                job = replace(job, adapter=None)
            if more_groups and rng.random() < 0.02:
                job = replace(job, prompt=(*job.prompt[:-1], FAULTY))
            job = with_trainers_fields(job, rng) if has_trainer else job
            simulation.submit(job, "mean" if rng.random() < 0.1 else None)
        if rng.random() < load / 5 and (ref := rng.choice(adapters)):
            if ref in scheduler.pins:
                scheduler.unpin(ref)
            elif scheduler.count_users(ref) is not None:
                with suppress(InvalidRequestError):
                    scheduler.pin(ref)
        if simulation.jobs and rng.random() < load / 4:
            simulation.cancel(rng.choice(range(len(simulation.jobs))[-10:]))
        # A sequence that is alone at three deaths, with no token between them, would rightly be blamed.
        if rng.random() < load / 20 and not simulation.scheduler._quarantine._records:
            simulation.kill_shard()
        if more_groups and rng.random() < 0.02:
            simulation.shard.fails_once = True
        if has_trainer:
            use_controls(simulation, rng, load)
        simulation.tick()
    simulation.finish()
    return simulation


@pytest.mark.parametrize("first_seed", range(0, SEEDS, 50))
def test_every_answer_equals_the_solo_run_and_nothing_leaks(first_seed):
    runs = [simulate(seed) for seed in range(first_seed, first_seed + 50)]
    # The runs are only worth something if they went through the hard parts.
    assert sum(count > 1 for run in runs for count in run.starts.values()) > 50, "preemptions"
    assert sum(count > 0 for run in runs for count in run.cached.values()) > 50, "prefix hits"
    assert sum(count > 1 for run in runs for count in run.loads.values()) > 50, "evictions"
    assert sum(run.evicted_users > 0 for run in runs) > 10, "evictions of adapters in use"
    assert sum(bool(run.scheduler._batcher._history._last) for run in runs) > 1, "time slices of the batch"
    starts = [(run, start) for run in runs for step in run.steps for start in step.starts]
    again = [start for run, start in starts if run.starts[start.sequence] > 1]
    assert any(start.score_from for start in again), "preempted while scoring"
    assert any(start.pooling for start in again) and any(start.job.constraint for start in again)
    drafting = [work for run in runs for step in run.steps for work in step.work if work.drafts]
    assert len(drafting) > 50 and any(work.masks for work in drafting)
    assert sum(run.deaths for run in runs) > 50
    endings = {str(ending).split()[0] for run in runs for ending in run.endings.values()}
    assert endings == {"length", "eos_token", "cancelled", "NaN", "broken", "grammar", "pooled", "the"}


@pytest.mark.parametrize("first_seed", range(0, SEEDS // 2, 50))
def test_so_do_those_of_models_with_recurrent_state_or_a_window_s_blocks(first_seed):
    runs = [simulate(seed, 50, more_groups=True) for seed in range(first_seed, first_seed + 50)]
    for pool in ("slot_count", "window_block_count"):
        some = [run for run in runs if getattr(run.shard.limits, pool)]
        assert sum(count > 1 for run in some for count in run.starts.values()) > 50, "preemptions"
        assert sum(count > 0 for run in some for count in run.cached.values()) > 30, "prefix hits"
    work = [each for run in runs for step in run.steps for each in step.work]
    assert sum(bool(each.drafts and each.state_writes) for each in work) > 50
    assert sum(each.guess > 0 for each in work) > 50 and any(each.guess and each.masks for each in work)
    assert sum(each.alone for each in work) > 20
    assert any(str(ending) == "failed" for run in runs for ending in run.endings.values())
