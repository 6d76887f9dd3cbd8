"""Random sampling problems, and checks of a sampler against the reference."""

import math

import pytest
import torch
from hypothesis import strategies as st

from lorikeet_kernels.interface import SamplingMetadata
from lorikeet_kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.float32)
LAST_DRAW = math.nextafter(1, 0)
# How far float32 can move the edge between two tokens: 2^-24 for each of up to 256 additions in a run.
EDGE = 256 * 2.0**-24


def tokens_at(sampler, logits, params, draws):
    rows = torch.as_tensor(logits, dtype=torch.float32).expand(len(draws), -1)
    return [output.token for output in sampler.sample(rows, [params._replace(draw=draw) for draw in draws])]


def assert_draws_as_the_reference(token, logits, params):
    """A draw within rounding of an edge may fall on either side."""
    draws = [max(params.draw - EDGE, 0), min(params.draw + EDGE, LAST_DRAW)]
    low, high = tokens_at(REFERENCE, logits, params, draws)
    assert low <= token <= high


@st.composite
def problems(draw):
    vocab = draw(st.sampled_from([1, 2, 15, 16, 17, 255, 256, 257, 1000, 4099]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    logits = torch.randn(vocab, generator=generator) * draw(st.sampled_from([0.1, 3, 40]))
    logits += draw(st.sampled_from([0, -200, 200]))
    if draw(st.booleans()):
        logits = logits.round()  # ties
    if draw(st.booleans()):
        logits[1::2] = -torch.inf
    history = draw(st.lists(st.sampled_from(logits.topk(min(vocab, 8)).indices.tolist()), max_size=12))
    return logits, SamplingMetadata(
        temperature=draw(st.sampled_from([0, 0.01, 0.7, 1, 5])),
        top_k=draw(st.sampled_from([0, 0, 1, 2, 50, vocab - 1, vocab, vocab + 1])),
        top_p=draw(st.sampled_from([1, 1, 0.013, 0.517, 0.951])),
        draw=draw(st.floats(0, LAST_DRAW)),
        repetition_penalty=draw(st.sampled_from([1, 0.7, 1.3])),
        frequency_penalty=draw(st.sampled_from([0, -0.3, 2])),
        presence_penalty=draw(st.sampled_from([0, -2, 0.6])),
        history=history,
        counted_from=draw(st.integers(0, len(history))),
        top_n=draw(st.sampled_from([0, 1, 5, 20])),
        min_p=draw(st.sampled_from([0, 0, 0.051, 1])),
        typical_p=draw(st.sampled_from([1, 1, 1, 0.313])),
        green_list=draw(st.sampled_from([None, None, b"\x6c" * 500])),
        green_bias=2,
        biased_ids=(biased := sorted(set(history))),
        biases=[draw(st.sampled_from([0, -3, 1.5])) for _ in biased],
        mask=draw(st.sampled_from([None, None, b"\x93", b"\xdd" * 999])),
        processed_logprobs=draw(st.booleans()),
    )


def assert_matches_the_reference(sampler, logits, params):
    (actual,), (expected,) = (backend.sample(logits[None], [params]) for backend in (sampler, REFERENCE))
    assert_draws_as_the_reference(actual.token, logits, params)
    assert logits[actual.token].isfinite()
    everything = REFERENCE.sample(logits[None], [params._replace(top_n=len(logits))])[0]
    logprob = everything.top_logprobs[everything.top_ids.index(actual.token)]
    assert actual.logprob == pytest.approx(logprob, rel=EDGE, abs=EDGE)
    assert actual.top_ids == expected.top_ids
    assert actual.top_logprobs == pytest.approx(expected.top_logprobs, rel=EDGE, abs=EDGE)
