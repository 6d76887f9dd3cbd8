"""Drafts and freed window blocks, through the real engine and shard."""

import pytest

from lorikeet_router.engine.interface import Job, SamplingParams, Watermark
from tests.support.local_engine import Cycle, ref, together
from tests.support.shard_rig import FLOAT32_TOLERANCE, Shard
from tests.support.tiny_models import Judge, prompt, write_adapter, write_model

# A random model repeats nothing, unless it may choose among few tokens.
FEW = tuple((token, 30.0) for token in (3, 4, 5))
SAMPLINGS = [
    SamplingParams(logit_bias=FEW, top_n=2),
    SamplingParams(logit_bias=FEW, temperature=1.5, seed=3, top_p=0.95, processed_logprobs=True),
    SamplingParams(
        logit_bias=FEW[:2], frequency_penalty=0.2, repetition_penalty=1.1, watermark=Watermark(0.5, 1)
    ),
    SamplingParams(
        temperature=3,
        min_p=0.01,
        mask=b"\x78",
        bad_words=((3, 3, 3), (4, 3, 4)),
        min_tokens=30,
        all_stop_token_ids=(5, 6),
    ),
]


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_answers_have_the_same_bits_with_drafts(phi3, tmp_path, options):
    shard, adapter = Shard(phi3, "cpu", **options), write_adapter(tmp_path / "adapter", phi3)

    def jobs():
        return [
            *(Job(tuple(prompt(9)), 60, sampling=each, adapter=ref(shard, adapter)) for each in SAMPLINGS),
            Job(tuple(prompt(9)), 60, sampling=SAMPLINGS[0], constraint=Cycle()),
            Job(tuple(prompt(70)), 1, prompt_logprobs=True),
        ]

    (plain, _), (drafted, steps) = together(shard, *jobs()), together(shard, *jobs(), speculate=4)
    assert drafted == plain
    for number, (_, tokens) in enumerate(plain[:-1]):
        works = [work for step in steps for work in step.work if work.sequence == number]
        assert any(work.drafts for work in works) and len(works) < len(tokens) == 60


def test_drafts_match_transformers_on_every_back_end(phi3, kernels):
    job = Job((3, 4, 5) * 3, 14, sampling=SamplingParams(logit_bias=FEW[:1]))
    ((_, tokens),), steps = together(Shard(phi3, kernels), job, speculate=4)
    expected = Judge(phi3).logprobs([*job.prompt, *[3] * 13])[-14:, 3]
    assert (
        max(abs(each.logprob - one) for each, one in zip(tokens, expected, strict=True)) < FLOAT32_TOLERANCE
    )
    assert len(steps) < 10


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_sequences_share_blocks_that_their_windows_have_left(tmp_path, kernels):
    model = write_model(tmp_path, sliding_window=12)
    jobs = [Job(tuple(prompt(5, seed)), 90) for seed in range(2)]
    answers, steps = together(Shard(model, kernels, cache_tokens=112), *jobs)
    assert not any(step.preemptions for step in steps)
    for job, (_, tokens) in zip(jobs, answers, strict=True):
        ids = [each.id for each in tokens]
        rows = Judge(model).logprobs([*job.prompt, *ids[:-1]])[-90:]
        assert (
            max(abs(each.logprob - row[each.id]) for each, row in zip(tokens, rows, strict=True))
            < FLOAT32_TOLERANCE
        )
