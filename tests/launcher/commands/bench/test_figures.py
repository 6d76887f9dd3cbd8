import random
import statistics
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from lorikeet.commands.bench.completions import read_reply
from lorikeet.commands.bench.exchange import Address, Exchange
from lorikeet.commands.bench.summary import Spread, summarize
from lorikeet.commands.bench.traffic import LOADS, Request, draw_requests, poisson_arrivals
from tests.support.mock_completions import event, full_answer


def reply(began, arrivals):
    """A whole answer whose tokens come at these times, and whose closing event comes a second later."""
    exchange = Exchange(Address("127.0.0.1", 0), "/")  # never run
    _, *pieces, _ = full_answer({"prompt": [1], "max_tokens": len(arrivals)})
    exchange.status, exchange.began, exchange.ended = 200, began, arrivals[-1] + 1
    exchange.pieces = list(zip([*arrivals, exchange.ended], pieces, strict=True))
    return read_reply(Request([1], len(arrivals), None), exchange)


def test_the_figures_of_known_times():
    summary = summarize([reply(10, [11, 12, 15]), reply(12, [15, 17, 19])])
    assert (summary.seconds, summary.output_tokens_per_second) == (10, 0.6)
    assert summary.first_token_ms == Spread(2000, 3000, 3000, 3000)
    assert summary.gap_ms == Spread(2000, 3000, 3000, 3000)
    assert summary.latency_ms == Spread(7000, 8000, 8000, 8000)


def test_a_lone_token_without_text_has_a_time():
    exchange = Exchange(Address("127.0.0.1", 0), "/")
    last, usage = {"choices": [{"text": "", "finish_reason": "length"}]}, {"usage": {"completion_tokens": 1}}
    exchange.status, exchange.began, exchange.pieces = 200, 1, [(3, event(last)), (4, event(usage))]
    assert read_reply(Request([1], 1, None), exchange).first_token_seconds == 2


def test_percentiles():
    summary = summarize([reply(0, [seconds]) for seconds in range(200, 0, -1)])
    assert summary.first_token_ms == Spread(100_500, 181_000, 199_000, 200_000)


@pytest.mark.parametrize(
    ("exponent", "shares"), [(1, [6 / 11, 3 / 11, 2 / 11]), (2, [36 / 49, 9 / 49, 4 / 49])]
)
def test_zipf_popularity(exponent, shares):
    load = replace(LOADS["W"], requests=10_000, prompt_tokens=1)
    counts = Counter(one.adapter for one in draw_requests(load, "abc", 200, random.Random(0), exponent))
    assert [counts[name] / 10_000 for name in "abc"] == pytest.approx(shares, abs=0.015)


def test_arrivals_are_poisson():
    gaps = [b - a for a, b in pairwise(poisson_arrivals(10_000, 50, random.Random(0)))]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.05)
