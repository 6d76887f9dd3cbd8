"""From a Start's parameters to the tokens, against transformers' logits and its processors."""

from collections import Counter

import pytest
import torch
from transformers import (
    AutoConfig,
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    PrefixConstrainedLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
    WatermarkDetector,
    WatermarkingConfig,
)

from lorikeet_server.runner.sampling import uniform
from tests.support.shard_rig import FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, prompt

PROMPT = 2 * prompt(20)
WATERMARK = {"gamma": 0.3, "delta": 4.0}
WATERMARKING = WatermarkingConfig(greenlist_ratio=0.3, bias=4.0)


def steps(answer, judge):
    """Each generated token, with the tokens before it and the judge's logits for it."""
    tokens = answer.prompt + answer.tokens
    logits = judge.logits(tokens)
    return [(tokens[at], tokens[:at], logits[at - 1]) for at in range(len(answer.prompt), len(tokens))]


def test_each_request_of_a_batch_draws_from_what_transformers_processors_leave(phi3, kernels):
    cases = [
        ({}, []),
        ({"temperature": 0.4}, [TemperatureLogitsWarper(0.4)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 5000}, []),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"repetition_penalty": 3.0}, [RepetitionPenaltyLogitsProcessor(3.0)]),
        (
            {"repetition_penalty": 0.5, "temperature": 1.5, "top_k": 20, "top_p": 0.7},
            [
                RepetitionPenaltyLogitsProcessor(0.5),
                TemperatureLogitsWarper(1.5),
                TopKLogitsWarper(20),
                TopPLogitsWarper(0.7),
            ],
        ),
    ]
    requests = [Request(PROMPT, None, {"temperature": 1, "seed": 7} | fields) for fields, _ in cases]
    judge, answers = Judge(phi3), Shard(phi3, kernels).generate(requests, 6 if kernels == "gpu" else 20)
    for (_, processors), answer in zip(cases, answers, strict=True):
        for outcome, (token, before, logits) in zip(answer.outcomes, steps(answer, judge), strict=True):
            scores = LogitsProcessorList(processors)(torch.tensor([before]), logits[None].clone())[0]
            assert token == torch.searchsorted(scores.softmax(0).cumsum(0), uniform(7, len(before)))
            assert abs(outcome.logprob - logits.log_softmax(0)[token]) < FLOAT32_TOLERANCE


def test_bias_typical_p_and_the_watermark_take_their_places_among_transformers_processors(phi3, kernels):
    biases = {PROMPT[0]: 3.0, PROMPT[1]: -1.5, 95: 2.0}
    biased = {"biased_ids": list(biases), "biases": list(biases.values())}
    bias = SequenceBiasLogitsProcessor({(token,): value for token, value in biases.items()})
    watermark = WATERMARKING.construct_processor(96, "cpu")
    common = {"repetition_penalty": 1.8, "temperature": 1.5, "top_k": 40, "top_p": 0.9}
    warpers = [
        RepetitionPenaltyLogitsProcessor(1.8),
        TemperatureLogitsWarper(1.5),
        TopKLogitsWarper(40),
        TopPLogitsWarper(0.9),
    ]
    cases = [
        ({"typical_p": 0.3}, [TypicalLogitsWarper(0.3)]),
        (biased, [bias]),
        ({"watermark": WATERMARK, "temperature": 0, "typical_p": 0.1}, [watermark]),
        (
            common | biased | {"typical_p": 0.7, "watermark": WATERMARK},
            [bias, *warpers, TypicalLogitsWarper(0.7), watermark],
        ),
        ({}, []),
    ]
    requests = [Request(PROMPT, None, {"temperature": 1, "seed": 7} | fields) for fields, _ in cases]
    judge, answers = Judge(phi3), Shard(phi3, kernels).generate(requests, 10)
    for (fields, processors), answer in zip(cases, answers, strict=True):
        assert not fields or answer.tokens != answers[-1].tokens
        assert answer.distance(judge) < FLOAT32_TOLERANCE
        for outcome, (token, before, logits) in zip(answer.outcomes, steps(answer, judge), strict=True):
            scores = LogitsProcessorList(processors)(torch.tensor([before]), logits[None].clone())[0]
            drawn = torch.searchsorted(scores.softmax(0).cumsum(0), uniform(7, len(before)))
            assert token == (scores.argmax() if fields.get("temperature") == 0 else drawn)
            assert abs(outcome.logprob - logits.log_softmax(0)[token]) < FLOAT32_TOLERANCE


def test_vllms_fields_and_processed_logprobs_follow_transformers_processors(phi3, kernels):
    shard, judge, common = Shard(phi3, kernels), Judge(phi3), {"temperature": 0.8, "seed": 7}
    (plain,) = shard.generate([Request(PROMPT, None, common)], 6)
    # The last word begins in the prompt, where it doesn't count.
    words = [plain.tokens[1:4], [plain.tokens[4], 7], [PROMPT[-1], plain.tokens[0]]]
    banning = {"bad_words": [{"tokens": word} for word in words]}
    early, allowed = {"min_tokens": 3, "all_stop_token_ids": plain.tokens[2:4]}, {"mask": b"\x55" * 9}
    bad_words, scaled = NoBadWordsLogitsProcessor(words[:2]), TemperatureLogitsWarper(0.8)
    min_tokens = MinNewTokensLengthLogitsProcessor(len(PROMPT), 3, early["all_stop_token_ids"])
    mask = PrefixConstrainedLogitsProcessor(lambda *_: list(range(0, 72, 2)), 1)
    penalty = RepetitionPenaltyLogitsProcessor(1.5)
    cuts = [MinPLogitsWarper(0.2), TopKLogitsWarper(9), TopPLogitsWarper(0.8)]
    cases = [
        ({"min_p": 0.7}, [scaled, MinPLogitsWarper(0.7)]),
        (banning, [bad_words, scaled]),
        (early, [min_tokens, scaled]),
        (allowed | {"temperature": 0, "top_k": 2, "repetition_penalty": 1.5}, [mask, penalty]),
        (
            banning | early | allowed | {"min_p": 0.2, "top_k": 9, "top_p": 0.8},
            [mask, bad_words, min_tokens, scaled, *cuts],
        ),
    ]
    common |= {"processed_logprobs": True, "top_n": 12}
    requests = [Request(PROMPT, None, common | fields) for fields, _ in cases]
    for (fields, processors), answer in zip(cases, shard.generate(requests, 6), strict=True):
        assert answer.tokens != plain.tokens
        for outcome, (token, before, logits) in zip(answer.outcomes, steps(answer, judge), strict=True):
            scores = LogitsProcessorList(processors)(torch.tensor([before]), logits[None].clone())[0]
            drawn = torch.searchsorted(scores.softmax(0).cumsum(0), uniform(7, len(before)))
            assert token == (scores.argmax() if fields.get("temperature") == 0 else drawn)
            top = scores.argsort(descending=True, stable=True)[:12].tolist()
            assert list(outcome.top_ids) == top
            expected = pytest.approx(scores.log_softmax(0)[[token, *top]].tolist(), abs=FLOAT32_TOLERANCE)
            assert [outcome.logprob, *outcome.top_logprobs] == expected


def test_a_request_that_leaves_itself_no_token_fails_alone(phi3, kernels):
    cornered = {"mask": b"\x08", "bad_words": [{"tokens": [3, 3, 3]}]}
    failed, other = Shard(phi3, kernels).generate([Request(PROMPT, None, cornered), Request(PROMPT)], 4)
    assert "`bad_words`" in failed.error and (len(other.tokens), bool(other.error)) == (4, False)


def test_transformers_detects_the_watermark(phi3):
    requests = [Request(PROMPT, None, {"temperature": 1} | more) for more in ({"watermark": WATERMARK}, {})]
    detector = WatermarkDetector(AutoConfig.from_pretrained(phi3), "cpu", WATERMARKING)
    found = [detector(torch.tensor([each.tokens])) for each in Shard(phi3).generate(requests, 40)]
    assert found == [True, False]


def test_extreme_biases_and_watermarks_still_yield_a_token(phi3, kernels):
    cases = [
        {"biased_ids": [3, 4], "biases": [1e300, -1e300]},
        {"watermark": {"gamma": 0.5, "delta": 1e300}, "typical_p": 1e-300},
        {"watermark": {"gamma": 1e-9, "delta": -1e300}},
        {"biased_ids": [96], "biases": [1]},
    ]
    requests = [Request([5], None, {"temperature": 1} | fields) for fields in cases]
    *answers, outside = Shard(phi3, kernels).generate(requests, 1)
    assert answers[0].tokens == [3] and not any(each.error for each in answers)
    assert "outside the vocabulary" in outside.error


def test_frequency_and_presence_follow_each_dialect(phi3, kernels):
    cases = [(*pair, prompt_too) for pair in [(2, 0), (0, 1), (-1.5, 2)] for prompt_too in (False, True)]
    names = "frequency_penalty", "presence_penalty", "penalize_prompt"
    fields = [*(dict(zip(names, case, strict=True)) for case in cases), {}]
    requests = [Request(PROMPT, None, each | {"top_n": 0}) for each in fields]
    *answers, plain = Shard(phi3, kernels).generate(requests, 40)
    for (frequency, presence, prompt_too), answer in zip(cases, answers, strict=True):
        assert answer.tokens != plain.tokens
        for token, before, logits in steps(answer, Judge(phi3)):
            for seen, count in Counter(before if prompt_too else before[len(PROMPT) :]).items():
                logits[seen] -= presence + frequency * (count / len(before) if prompt_too else count)
            assert token == logits.argmax()


def test_a_recomputed_sequence_draws_the_same_tokens(phi3, kernels):
    shard, fields = Shard(phi3, kernels), {"temperature": 1, "seed": 2**64 - 1}
    whole, other = shard.generate(
        [Request(PROMPT, None, fields), Request(PROMPT, None, {"temperature": 1})], 12
    )
    (resumed,) = shard.generate([Request(PROMPT + whole.tokens[:5], None, fields)], 7)
    assert resumed.tokens == whole.tokens[5:] != other.tokens[5:]


@pytest.mark.parametrize("top_n", [0, 3, 5000])
def test_the_likeliest_tokens_are_reported_in_order(phi3, kernels, top_n):
    (answer,) = Shard(phi3, kernels).generate([Request(PROMPT, None, {"top_n": top_n})], 1)
    expected = Judge(phi3).logits(PROMPT)[-1].argsort(descending=True)[:top_n]
    assert list(answer.outcomes[0].top_ids) == expected.tolist()


def test_draws_are_uniform_and_unrelated_between_neighbouring_seeds_and_positions():
    draws = torch.tensor(
        [[uniform(seed, at) for at in range(100)] for seed in range(100)], dtype=torch.float64
    )
    assert len(draws.unique()) == 10_000 and draws.min() >= 0 and draws.max() < 1
    for first, second in [(draws[:-1], draws[1:]), (draws[:, :-1], draws[:, 1:])]:
        counts = torch.bincount(((first * 5).long() * 5 + (second * 5).long()).flatten(), minlength=25)
        expected = first.numel() / 25
        assert ((counts - expected) ** 2 / expected).sum() < 51.2  # chi-squared, 24 degrees, p = 0.001
