"""An error ends one sequence, and leaves its neighbours' answers as they were."""

import pytest

from lorikeet_proto.shard_pb2 import Start, StepRequest, Work
from tests.support.shard_rig import FLOAT32_TOLERANCE, Request, Shard, sampling
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter


@pytest.fixture(scope="module")
def judge(phi3):
    return Judge(phi3)


def start(sequence, tokens, **fields):
    return Start(sequence=sequence, tokens=tokens, prompt_length=len(tokens), sampling=sampling(), **fields)


def work(sequence, position, count, *new_blocks, sample=True):
    return Work(sequence=sequence, position=position, count=count, new_blocks=new_blocks, sample=sample)


def run(shard, **fields):
    outcomes = shard.step(StepRequest(**fields)).outcomes
    by_sequence = {outcome.sequence: outcome for outcome in outcomes}
    assert len(by_sequence) == len(outcomes)
    return by_sequence


def assert_follows(outcome, tokens, judge):
    expected = judge.logprobs(tokens)[-1]
    assert (outcome.error, outcome.token) == ("", expected.argmax())
    assert abs(outcome.logprob - expected.max()) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("alpha", [1e30, 1e200])
def test_an_adapter_that_overflows_fails_alone_and_spoils_no_block(phi3, judge, tmp_path, kernels, alpha):
    edit_json(write_adapter(tmp_path, phi3) / "adapter_config.json", lora_alpha=alpha)
    shard = Shard(phi3, kernels)
    failed, neighbour = shard.generate([Request(prompt(16), tmp_path), Request(prompt(9))])
    assert "NaN" in failed.error and len(failed.outcomes) == 1
    assert neighbour.distance(judge) < FLOAT32_TOLERANCE
    (heir,) = shard.generate([Request(prompt(3))])  # in the failed one's block
    assert heir.distance(judge) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("bad_start", "bad_work"),
    [
        (start(1, [5, 6], adapter=99), work(1, 0, 2, 1)),
        (start(9, [5, 6]), work(1, 0, 2, 1)),
        (start(1, [5, 10_000]), work(1, 0, 2, 1)),
        (start(1, [5, 6]), work(1, 0, 2, 10_000)),
        (start(1, [5, 6]), work(1, 0, 2, sample=False)),
        (start(1, [5, 6]), work(1, 0, 3, 1)),
        (start(1, [5, 6]), work(1, 0, 1, 1)),
    ],
    ids=[
        "adapter not loaded",
        "never started",
        "token outside the vocabulary",
        "block outside the cache",
        "no block",
        "more tokens than are known",
        "a sample before the last token",
    ],
)
def test_bad_work_fails_alone(phi3, judge, kernels, bad_start, bad_work):
    shard, tokens = Shard(phi3, kernels), prompt(16)
    first = run(shard, starts=[bad_start, start(2, tokens)], work=[bad_work, work(2, 0, 16, 2)])
    assert first[1].error
    assert_follows(first[2], tokens, judge)
    second = run(shard, work=[work(1, 2, 1), work(2, 16, 1, 3)])  # sent before the failure was known
    assert "lost" in second[1].error
    assert_follows(second[2], [*tokens, first[2].token], judge)


def test_a_released_sequence_is_forgotten_and_may_start_again_in_the_same_step(phi3, judge):
    shard = Shard(phi3)
    run(shard, starts=[start(1, [5, 6]), start(2, [5, 6])], work=[work(1, 0, 2, 1), work(2, 0, 2, 2)])
    outcomes = run(shard, releases=[1, 2, 77], starts=[start(2, [7])], work=[work(1, 2, 1), work(2, 0, 1, 3)])
    assert "lost" in outcomes[1].error
    assert_follows(outcomes[2], [7], judge)


def test_a_sequence_may_begin_on_blocks_that_another_computed(phi3, judge, kernels):
    shard, shared = Shard(phi3, kernels), prompt(32)
    assert not run(shard, starts=[start(1, [*shared, 1])], work=[work(1, 0, 32, 5, 3, sample=False)])
    outcomes = run(shard, releases=[1], starts=[start(2, [*shared, 8, 9])], work=[work(2, 32, 2, 5, 3, 0)])
    assert_follows(outcomes[2], [*shared, 8, 9], judge)


def test_on_the_cpu_an_answer_is_the_same_bits_in_any_batch_and_chunking(phi3, tmp_path):
    first, second = (write_adapter(tmp_path / str(rank), phi3, r=rank) for rank in (3, 20))
    shard = Shard(phi3, "cpu", dtype="bfloat16")
    requests = [Request(prompt(9 * n + 1, n), each) for n, each in enumerate([first, None, second, first])]
    for request, together in zip(requests, shard.generate(requests, chunk=5), strict=True):
        assert together.logprobs.equal(shard.generate([request])[0].logprobs)
