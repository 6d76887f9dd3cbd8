"""--draft self, through the real engine and shard."""

import pytest

from lorikeet_router.engine.interface import Job, SamplingParams
from lorikeet_router.scheduling.speculation import DraftDepth
from lorikeet_server.errors import RefusalError
from tests.server.runner.test_drafts import SAMPLINGS
from tests.support.local_engine import Cycle, ref, together
from tests.support.newer_models import write_full_adapter
from tests.support.shard_rig import FLOAT32_TOLERANCE, KERNELS, Shard
from tests.support.threaded_shards import Exchange
from tests.support.tiny_models import Judge, prompt, write_adapter, write_model


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    """The depth follows from timings, and a tiny model's drafts cost as much as its steps."""
    monkeypatch.setattr(DraftDepth, "choose", lambda _, costs: min(3, len(costs) - 1))


def work_in(steps):
    return [work for step in steps for work in step.work]


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8", "int8_cache": True}])
def test_answers_have_the_same_bits(phi3, tmp_path, options):
    shard, adapter = Shard(phi3, self_drafts=True, **options), write_adapter(tmp_path, phi3)

    def jobs():
        samplings = [SamplingParams(top_n=2), SamplingParams(temperature=0.7, seed=5), *SAMPLINGS[2:]]
        return [
            *(Job(tuple(prompt(9)), 40, sampling=each, adapter=ref(shard, adapter)) for each in samplings),
            Job(tuple(prompt(9)), 40, constraint=Cycle()),
        ]

    (plain, _), (drafted, steps) = together(shard, *jobs()), together(shard, *jobs(), speculate=4)
    assert drafted == plain
    for number in (0, 1, 4):
        work = [each for each in work_in(steps) if each.sequence == number]
        assert any(each.guess for each in work) and sum(each.sample for each in work) < 35


def test_a_mixture_of_experts_reports_what_rows_cost_and_keeps_its_bits(phi3, tmp_path):
    base = write_model(tmp_path / "base", "qwen3_moe")
    shard, adapter = Shard(base, self_drafts=True), write_full_adapter(tmp_path / "adapter", base)
    job = Job(tuple(prompt(9)), 20, sampling=SamplingParams(top_n=2), adapter=ref(shard, adapter))
    drafted, steps = together(shard, job, speculate=4)
    assert drafted == together(shard, job)[0] and any(work.guess for work in work_in(steps))
    costs = shard.model.info.step_costs
    assert costs[0] < costs[1] < costs[2] and len(set(Shard(phi3).model.info.step_costs)) == 1


def test_the_copy_drafts_under_the_request_s_adapter(phi3, tmp_path):
    shard, adapter = Shard(phi3, self_drafts=True), write_adapter(tmp_path, phi3, lora_alpha=32)
    job = Job(tuple(prompt(9)), 60, adapter=ref(shard, adapter))
    ((_, tokens),), steps = together(shard, job, speculate=4)
    ids = [*job.prompt, *(each.id for each in tokens)]
    guessed = {each.position for each in work_in(steps) if each.guess}
    firsts = {
        each.position: each.drafts[0] for each in work_in(steps) if each.drafts and each.position in guessed
    }
    base = Judge(phi3).logprobs(ids).argmax(dim=1).tolist()
    right = sum(draft == ids[at + 1] for at, draft in firsts.items())
    assert right > 0.6 * len(firsts) > 2 * sum(base[at] == ids[at + 1] for at in firsts)


@pytest.mark.parametrize("kernels", [each for each in KERNELS if each != "cpu"])
def test_other_back_ends_match_transformers(phi3, kernels):
    job = Job(tuple(prompt(5)), 5)
    ((_, tokens),), steps = together(Shard(phi3, kernels, self_drafts=True), job, speculate=2)
    expected = Judge(phi3).logprobs([*job.prompt, *(each.id for each in tokens[:-1])])[-5:].amax(dim=1)
    assert [each.logprob for each in tokens] == pytest.approx(expected.tolist(), abs=FLOAT32_TOLERANCE)
    assert any(each.guess for each in work_in(steps)) and any(each.drafts for each in work_in(steps))


def test_two_shards_draft_alike(phi3, tmp_path, monkeypatch):
    exchange, job = Exchange(2, monkeypatch), Job(tuple(prompt(9)), 20)
    settings = {"shards": 2, "socket_path": str(tmp_path / "shard"), "self_drafts": True, "warm_up": True}
    shards = exchange.each(lambda rank: Shard(phi3, rank=rank, **settings))  # they calibrate together
    first, second = exchange.each(lambda rank: together(shards[rank], job, speculate=4))
    assert first == second and sum(each.sample for each in work_in(first[1])) < 18
    assert first[0] == exchange.each(lambda rank: together(shards[rank], job))[0][0]


def test_a_failed_draft_step_costs_no_request(phi3):
    shard, job = Shard(phi3, self_drafts=True), Job(tuple(prompt(9)), 8)
    shard.model.compiled.draft = lambda chunks: 1 / 0
    answers, steps = together(shard, job, speculate=4)
    assert answers == together(shard, job)[0] and any(each.guess for each in work_in(steps))


def test_a_4_bit_model_is_refused(phi3):
    with pytest.raises(RefusalError, match="4-bit weights already"):
        Shard(phi3, quantize="int4", self_drafts=True)
