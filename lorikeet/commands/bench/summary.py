"""Statistics of a run. The field names are those of the JSON output."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lorikeet.commands.bench.completions import Reply


@dataclass(frozen=True)
class Spread:
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    """One mix's results. Failed requests add to `seconds`, but not to token counts or latencies."""

    requests: int
    failed: int
    errors: dict[str, int]
    wrong_length: int
    short_prompts: int
    adapters: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    first_token_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None

    def flaws(self) -> list[str]:
        """List the reasons why these results don't measure the work that was asked for."""
        flaws = [f"{count} of {self.requests} failed: {error}" for error, count in self.errors.items()]
        if self.wrong_length:
            flaws.append(
                f"{self.wrong_length} of {self.requests} answers had another length than was asked for; "
                "the server may not know `ignore_eos`"
            )
        if self.short_prompts:
            flaws.append(
                f"{self.short_prompts} of {self.requests} prompts had fewer tokens than were sent; "
                "the server may have cut them to its context"
            )
        if self.cached_tokens > self.prompt_tokens / 50:  # two random prompts may well share a first token
            flaws.append(
                f"{self.cached_tokens} of {self.prompt_tokens} prompt tokens came from the prefix cache, "
                "which flatters the server; use another seed"
            )
        return flaws


def summarize(replies: Sequence[Reply]) -> Summary:
    good = [reply for reply in replies if reply.error is None]
    seconds = max(reply.ended for reply in replies) - min(reply.began for reply in replies)
    output_tokens = sum(reply.new_tokens for reply in good)
    return Summary(
        requests=len(replies),
        failed=len(replies) - len(good),
        errors=dict(Counter(reply.error for reply in replies if reply.error).most_common()),
        wrong_length=sum(one.request.ignore_end and one.new_tokens != one.request.new_tokens for one in good),
        short_prompts=sum(0 < one.prompt_tokens < len(one.request.prompt) for one in good),
        adapters=len({reply.request.adapter for reply in replies} - {None}),
        seconds=seconds,
        prompt_tokens=sum(reply.prompt_tokens for reply in good),
        cached_tokens=sum(reply.cached_tokens for reply in good),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        first_token_ms=_spread([reply.first_token_seconds for reply in good if reply.token_times]),
        gap_ms=_spread([gap for reply in good for gap in reply.gaps]),
        latency_ms=_spread([reply.ended - reply.began for reply in good]),
    )


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    ms = sorted(1000 * value for value in seconds)
    p90, p99 = (ms[math.floor(share * len(ms))] for share in (0.9, 0.99))
    return Spread(statistics.median(ms), p90, p99, ms[-1])
