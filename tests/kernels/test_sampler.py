"""Every sampler against transformers, the stated rules and the reference."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from transformers.generation import logits_process as processors

from lorikeet_kernels.interface import NONE_ALLOWED, SamplingMetadata
from tests.support.sampler_cases import (
    EDGE,
    LAST_DRAW,
    REFERENCE,
    assert_matches_the_reference,
    problems,
    tokens_at,
)


def choose(sampler, logits, **params):
    return sampler.sample(torch.as_tensor(logits, dtype=torch.float32)[None], [SamplingMetadata(**params)])[0]


def rows_for(sampler, count):
    """Triton's interpreter takes tens of milliseconds for a row."""
    return min(count, getattr(sampler, "most_rows", count))


def even_draws(count):
    return [(i + 0.5) / count for i in range(count)]


def reachable(sampler, logits, **params):
    return set(
        tokens_at(
            sampler, logits, SamplingMetadata(**params), [*even_draws(rows_for(sampler, 64)), 0, LAST_DRAW]
        )
    )


def transformers_probabilities(logits, params):
    stages = [
        processors.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        processors.TemperatureLogitsWarper(params.temperature),
        processors.TopKLogitsWarper(params.top_k or len(logits)),
        processors.TopPLogitsWarper(params.top_p),
    ]
    scores = logits[None].double()
    for stage in stages:
        scores = stage(torch.tensor([params.history], dtype=torch.long), scores)
    return scores[0].softmax(dim=0)


HISTORY = [*range(0, 300, 2), 4, 4, 8]


@pytest.mark.parametrize(
    "params",
    [
        SamplingMetadata(1.0),
        SamplingMetadata(0.3),
        SamplingMetadata(2.5),
        SamplingMetadata(1.0, top_k=1),
        SamplingMetadata(1.5, top_k=40),
        SamplingMetadata(1.0, top_p=0.05),
        SamplingMetadata(1.5, top_p=0.9),
        SamplingMetadata(2.0, top_k=20, top_p=0.7),
        SamplingMetadata(1.0, repetition_penalty=1.8, history=HISTORY),
        SamplingMetadata(0.8, top_k=50, top_p=0.95, repetition_penalty=0.6, history=HISTORY),
    ],
)
def test_each_token_gets_the_share_of_draws_that_transformers_gives_it(sampler, params):
    logits = 2 * torch.randn(301)
    probabilities = transformers_probabilities(logits, params)
    tokens = (probabilities > 4 * EDGE).nonzero().flatten()
    tokens = tokens[:: math.ceil(len(tokens) / rows_for(sampler, 301))]
    ends = probabilities.cumsum(0)[tokens]
    for draws in (ends - probabilities[tokens] + EDGE, ends - EDGE):
        assert tokens_at(sampler, logits, params, draws.tolist()) == tokens.tolist()
    assert probabilities[tokens_at(sampler, logits, params, [0, LAST_DRAW])].all()


def test_even_draws_reproduce_the_distribution(sampler):
    logits, params, count = (
        2 * torch.randn(1000),
        SamplingMetadata(0.9, top_k=200, top_p=0.9),
        rows_for(sampler, 500),
    )
    tokens = tokens_at(sampler, logits, params, even_draws(count))
    counts = torch.bincount(torch.tensor(tokens), minlength=1000)
    probabilities = transformers_probabilities(logits, params)
    assert (counts - count * probabilities).abs().max() <= 1
    assert not counts[probabilities == 0].any()


def test_frequency_and_presence_count_from_counted_from(sampler):
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 1.0}
    history = {"history": [0, 1, 1, 1, 2, 1, 3], "counted_from": 3}
    logits = [4.0, 4.0, 4.0, -1.0]
    for token, score in enumerate([4 / 2, 4 / 2 - 0.5 - 1, 4 / 2 - 0.25 - 1, -1 * 2 - 0.25 - 1]):
        row = [logit if index == token else -99 for index, logit in enumerate(logits)]
        assert choose(sampler, [*row, score - 0.01], **penalties, **history).token == token
        assert choose(sampler, [*row, score + 0.01], **penalties, **history).token == 4


def test_ties(sampler):
    logits = torch.zeros(700)
    logits[[699, 300, 301]], logits[[5, 600]] = 9, 8.5
    assert choose(sampler, logits).token == 300
    assert list(choose(sampler, logits, top_n=7).top_ids) == [300, 301, 699, 5, 600, 0, 1]
    for narrowest in ({"top_k": 1}, {"top_p": 1e-300}, {"top_p": 0.0}):
        assert reachable(sampler, logits, temperature=1, **narrowest) == {300, 301, 699}
    assert reachable(sampler, logits, temperature=1, top_k=4) == {5, 300, 301, 600, 699}
    assert reachable(sampler, [-0.0, -1, 0.0], temperature=1, top_k=1) == {0, 2}


def test_logprobs_ignore_the_choice_and_the_logits_stay(sampler):
    logits = torch.randn(50)
    before, expected = logits.clone(), logits.double().log_softmax(0)
    output = choose(
        sampler, logits, temperature=0.5, draw=0.4, top_k=3, presence_penalty=2, history=range(25), top_n=99
    )
    assert torch.equal(logits, before)
    assert list(output.top_ids) == expected.argsort(descending=True).tolist()
    assert output.logprob == pytest.approx(float(expected[output.token]), abs=EDGE)
    assert output.top_logprobs == pytest.approx(expected[output.top_ids].tolist(), abs=EDGE)


@pytest.mark.parametrize(
    "params", [SamplingMetadata(), SamplingMetadata(1.0, top_k=5, top_p=0.5, history=[0], top_n=2)]
)
def test_logits_that_are_not_finite_fail_their_own_row(sampler, params):
    logits = torch.randn(6, 261)
    logits[0, 0] = logits[1, 260] = torch.nan
    logits[2, 100], logits[3], logits[4] = torch.inf, -torch.inf, torch.nan
    output = sampler.sample(logits, [params] * 6)
    assert [row.token for row in output[:5]] == [-1] * 5
    assert output[5] == sampler.sample(logits[5:], [params])[0]
    assert output[5].token >= 0


@pytest.mark.parametrize("tiny", [1e-30, 1e-44, 1e-300])
def test_a_tiny_temperature_leaves_the_best_tokens(sampler, tiny):
    assert reachable(sampler, [1, 3, 2.999, 3], temperature=tiny) == {1, 3}


@pytest.mark.parametrize("huge", [1e30, 1e300, math.inf])
def test_a_huge_temperature_levels_all_but_masked_tokens(sampler, huge):
    assert reachable(sampler, [-math.inf, 50, -50, -math.inf, 0], temperature=huge) == {1, 2, 4}


@pytest.mark.parametrize("temperature", [0, 1, 1e300])
def test_no_penalty_brings_back_a_masked_token(sampler, temperature):
    repetitions, frequencies = [1e-300, 1e-40, 1, 1e38, 1e300], [0, -1e300, 1e300]
    for repetition, frequency, allowed in product(repetitions, frequencies, [-5, 0, 5]):
        params = SamplingMetadata(
            temperature, 0, 1, 0, repetition, frequency, -frequency, [0, 1, 2, 2], counted_from=1
        )
        logits = [-math.inf, -math.inf, allowed, -math.inf]
        assert tokens_at(sampler, logits, params, [0.5]) == [2]


def test_extreme_logits_and_counts(sampler):
    assert reachable(sampler, [-3e38, 3e38, 0], temperature=1, top_p=0.9, top_k=2) == {1}
    assert reachable(sampler, [-3e38, -3e38], temperature=1, top_k=1) == {0, 1}
    assert reachable(sampler, [0, 0.1, 0.2], temperature=1, top_k=2**40 + 1) == {0, 1, 2}
    assert choose(sampler, [1, 2], presence_penalty=2, history=[1], counted_from=9).token == 1
    assert sampler.sample(torch.zeros(0, 5), []) == []


def test_a_mask_that_leaves_no_token_fails_its_own_row(sampler):
    masks = [b"", b"\0\0", b"\2", b"\0\1", b"\0\2"]
    logits = torch.tensor([[0, -math.inf, *range(7)]] * 5)
    outputs = sampler.sample(logits, [SamplingMetadata(1.0, top_k=2, top_n=1, mask=mask) for mask in masks])
    assert [each.token for each in outputs] == [NONE_ALLOWED] * 3 + [8, NONE_ALLOWED]


def test_a_row_of_a_real_vocabulary_has_the_same_bits_in_any_batch(sampler):
    logits, history = 3 * torch.randn(4, 9001), range(0, 9001, 7)
    cuts = SamplingMetadata(0.8, 900, 0.95, 0.9, min_p=1e-4, top_n=3, processed_logprobs=True)
    metadata = [
        SamplingMetadata(mask=bytes(1100) + b"\xff" * 9),
        cuts,
        cuts._replace(history=history, presence_penalty=-3, biased_ids=history, biases=[1] * len(history)),
        cuts._replace(typical_p=0.5, green_list=b"\x0f" * 1126, green_bias=2, top_n=0),
    ]
    together = sampler.sample(logits, metadata)
    assert together == [
        sampler.sample(row[None], [each])[0] for row, each in zip(logits, metadata, strict=True)
    ]
    for actual, expected in zip(together, REFERENCE.sample(logits, metadata), strict=True):
        assert (actual.token, actual.top_ids) == (expected.token, expected.top_ids)
        logprobs = pytest.approx([expected.logprob, *expected.top_logprobs], abs=EDGE)
        assert [actual.logprob, *actual.top_logprobs] == logprobs


@settings(max_examples=200)
@given(problems())
def test_any_choice_matches_the_reference(sampler, problem):
    assert_matches_the_reference(sampler, *problem)
