import pytest

from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.inspection import resolve_limits

CONTEXT = 4096


@pytest.mark.parametrize(
    ("flags", "cache", "expected"),
    [
        ("", 100_000, (4095, 4096)),
        ("", 1024, (1023, 1024)),
        ("--max-total-tokens 4096", 4096, (4095, 4096)),
        ("--max-total-tokens 2", 4096, (1, 2)),
        ("--max-input-tokens 100", 100_000, (100, 4096)),
        ("--max-input-tokens 99 --max-total-tokens 100", 1024, (99, 100)),
    ],
)
def test_the_limits_follow_the_flags_the_model_and_the_cache(parse, flags, cache, expected):
    limits = resolve_limits(parse(*flags.split()).runtime.limits, CONTEXT, cache)
    assert (limits.max_input_tokens, limits.max_total_tokens) == expected


@pytest.mark.parametrize(
    ("flags", "cache", "reason"),
    [
        ("--max-total-tokens 4097", 100_000, "the model takes 4096 tokens; lower --max-total-tokens"),
        ("--max-total-tokens 1025", 1024, "holds 1024 tokens.*raise --max-batch-total-tokens"),
        ("--max-total-tokens 1", 1024, "raise --max-total-tokens"),
        ("--max-input-tokens 1024", 1024, "lower --max-input-tokens"),
    ],
)
def test_limits_that_cannot_hold_name_the_flag_to_change(parse, flags, cache, reason):
    with pytest.raises(LaunchError, match=reason):
        resolve_limits(parse(*flags.split()).runtime.limits, CONTEXT, cache)
