"""Recurrent state, and windows beside full attention, through the real engine and against PEFT."""

import asyncio
from dataclasses import replace
from functools import cached_property

import pytest

from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import Job, SamplingParams
from lorikeet_router.engine.shard_client import ShardLostError
from lorikeet_router.errors import GenerationError
from tests.support.local_engine import LocalShards, answer, ref, running, together
from tests.support.newer_models import LFM2, QWEN_3_5, tiny, write_config_as_model
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, KERNELS, Shard
from tests.support.tiny_models import Judge, prompt, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIGS = {
    "lfm2": LFM2,
    "qwen3_5": QWEN_3_5,
    "gemma3": tiny("gemma3_text", head_dim=8, sliding_window=9, sliding_window_pattern=2),
}
INVOCATION = (7, 8, 9)
# A random model repeats nothing, and so gets no drafts, unless it may choose among few tokens.
FEW = SamplingParams(logit_bias=((3, 30.0), (4, 30.0)), temperature=3, seed=1)


class Model:
    def __init__(self, folder, config):
        self.base = write_config_as_model(folder / "base", config)
        self.adapter = write_adapter(folder / "adapter", self.base)

    def shard(self, kernels="cpu", **settings):
        """The window's pool is shorter than the longer prompts here."""
        shard = Shard(self.base, kernels, **{"prefill_tokens": 24, "window_block_count": 6} | settings)
        assert shard.model.info.slot_count or shard.model.info.window_block_count == 6
        return shard

    @cached_property
    def jobs(self):
        adapter = ref(self.shard(), self.adapter)
        return [
            Job(tuple(prompt(length, length)), 40, sampling=FEW, adapter=adapter if length > 20 else None)
            for length in (120, 33, 17)
        ]

    @cached_property
    def answers(self):
        return [together(self.shard(), job)[0][0] for job in self.jobs]


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp(request.param), CONFIGS[request.param])


def distance(job, tokens, judge):
    ids = [each.id for each in tokens]
    rows = judge.logprobs([*job.prompt, *ids[:-1]])[-len(ids) :]
    return max(abs(each.logprob - row[each.id]) for each, row in zip(tokens, rows, strict=True))


def in_turn(shard, *jobs):
    """Each job's tokens and its count of cached tokens, from one engine."""

    async def run():
        async with running(LocalShards(shard), shard.model.info) as engine:
            streams = (engine.submit(job) for job in jobs)
            return [([token async for token in stream], stream.cached_tokens) for stream in streams]

    return asyncio.run(run())


def test_long_answers_match_peft(model):
    for job, (_, tokens) in zip(model.jobs, model.answers, strict=True):
        assert distance(job, tokens, Judge(model.base, job.adapter and model.adapter)) < FLOAT32_TOLERANCE
    assert distance(model.jobs[0], model.answers[0][1], Judge(model.base)) > CLEARLY_WRONG


@pytest.mark.parametrize("kernels", [each for each in KERNELS if each != "cpu"])
def test_other_back_ends_resume_from_the_cache(model, kernels):
    job = replace(model.jobs[1], max_new_tokens=2, adapter=None)
    (_, (tokens, cached)) = in_turn(model.shard(kernels), replace(job, max_new_tokens=1), job)
    assert cached >= 16
    assert distance(job, tokens, Judge(model.base)) < FLOAT32_TOLERANCE


def test_a_chat_s_next_turn_comes_from_the_cache(model):
    first, said = model.jobs[0], tuple(each.id for each in model.answers[0][1])
    kept = replace(first, prompt=(*first.prompt, *said, 5, 6))
    rewritten = replace(first, prompt=(*first.prompt[:-4], 1, *said, 5, 6))
    for job, expected in ((kept, 144), (rewritten, 112)):
        assert in_turn(model.shard(), first, job)[1] == (together(model.shard(), job)[0][0][1], expected)


def test_preemption_and_drafts_change_no_bit(model):
    answers, steps = together(model.shard(cache_tokens=208), *model.jobs)
    assert answers == model.answers and any(step.preemptions for step in steps)
    answers, steps = together(model.shard(), *model.jobs, speculate=4)
    assert answers == model.answers
    work = [each for step in steps for each in step.work if each.sample]
    assert len(work) < 3 * 40 < sum(1 + len(each.drafts) for each in work), "right and wrong drafts"


def test_the_4_bit_copy_leaves_no_trace_in_the_cache(model):
    for job, expected in zip(model.jobs[:2], model.answers, strict=False):
        answers, steps = together(model.shard(self_drafts=True), job, speculate=4)
        assert answers == [expected] and any(work.guess for step in steps for work in step.work)


def test_an_activated_adapter_resumes_from_the_base_model_s_prompt(model, tmp_path):
    folder, shard = write_adapter(tmp_path, model.base, alora_invocation_tokens=[*INVOCATION]), model.shard()
    plain = Job(tuple(prompt(60)), 1)
    job = Job((*plain.prompt, *INVOCATION, 5), 6, adapter=ref(shard, folder))
    _, (tokens, cached) = in_turn(shard, plain, job)
    assert cached == 48 and tokens == together(model.shard(), job)[0][0][1]
    assert distance(job, tokens, Judge(model.base, folder)) < FLOAT32_TOLERANCE
    assert distance(job, tokens, Judge(model.base)) > CLEARLY_WRONG


def test_scoring_and_pooling_span_chunks(model):
    tokens, judge = prompt(110), Judge(model.base)
    jobs = Job(tuple(tokens), 1, prompt_logprobs=True), (Job(tuple(tokens), 1), "mean")
    ((scored, _), pooled), _ = together(model.shard(), *jobs)
    expected = judge.logprobs(tokens)[range(109), tokens[1:]].tolist()
    assert [each.logprob for each in scored] == pytest.approx(expected, abs=FLOAT32_TOLERANCE)
    assert [pooled] == together(Shard(model.base), jobs[1])[0]


def test_answers_outlive_their_shard(model):
    class Dying(LocalShards):
        async def answers(self):
            async for outcomes in super().answers():
                if len(self.steps) > 25:
                    raise ShardLostError
                yield outcomes

    async def run():
        restarts = []

        async def restart(_):
            restarts.append(LocalShards(model.shard()))
            return restarts[-1]

        engine = Engine(Dying(shard := model.shard()), shard.model.info, batch_size=8)
        task = asyncio.create_task(engine.run(restart))
        answers = await asyncio.gather(*(answer(engine, job) for job in model.jobs))
        task.cancel()
        await asyncio.wait([task])
        return answers, len(restarts)

    assert asyncio.run(run()) == (model.answers, 1)


def test_a_step_that_fails_after_its_writes_costs_only_the_sequence_at_fault(model, monkeypatch):
    shard, faulty = model.shard(), Job(tuple(prompt(3)), 40, sampling=replace(FEW, top_k=77))
    sample, calls = shard.model.backend.sample, []

    def failing(logits, metadata):
        calls.extend(each for each in metadata if each.top_k == 77)
        if len(calls) > 12 and any(each.top_k == 77 for each in metadata):
            raise RuntimeError
        return sample(logits, metadata)

    monkeypatch.setattr(shard.model.backend, "sample", failing)
    (*answers, error), steps = together(shard, *model.jobs[1:], faulty)
    assert isinstance(error, GenerationError) and "step failed" in str(error)
    assert answers == model.answers[1:]
    assert any(work.alone for step in steps for work in step.work) == bool(shard.model.info.slot_count)
