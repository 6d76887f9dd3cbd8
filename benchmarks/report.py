"""A run's results, and their table."""

import statistics
from dataclasses import dataclass

from benchmarks.machine import GIB
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Result:
    contestant: str
    tokens_per_second: list[float]  # One for each round.
    start_seconds: float
    peak_bytes: int
    details: dict[str, str]

    @property
    def median(self) -> float:
        return statistics.median(self.tokens_per_second)


@dataclass(frozen=True)
class Report:
    hardware: str
    workload_name: str
    workload: Workload
    mixes: dict[str, list[Result]]  # Lorikeet comes first in each.


def format_report(report: Report) -> str:
    workload = report.workload
    rows = [["Mix", "Contestant", "Tokens/s", "Range", "Lorikeet's ratio", "Start", "Peak memory"]]
    details = {}
    for mix, results in report.mixes.items():
        for result in results:
            rows.append([mix, *_cells(result, lorikeet=results[0])])
            details[result.contestant] = ", ".join(f"{key} {value}" for key, value in result.details.items())
    return "\n".join(
        [
            f"Workload {report.workload_name}: {workload.model}, {workload.requests} requests, "
            f"{workload.concurrency} at once, {workload.prompt_tokens} tokens in, {workload.new_tokens} out",
            f"Hardware: {report.hardware}",
            *(f"{contestant}: {description}" for contestant, description in details.items()),
            "",
            *markdown_table(rows),
            "",
            "Tokens/s is output tokens over the whole time, prefill included: the median of the rounds.",
        ]
    )


def _cells(result: Result, lorikeet: Result) -> list[str]:
    return [
        result.contestant,
        f"{result.median:.1f}",
        f"{min(result.tokens_per_second):.1f} to {max(result.tokens_per_second):.1f}",
        "" if result is lorikeet else f"{lorikeet.median / result.median:.2f}x",
        f"{result.start_seconds:.1f} s",
        f"{result.peak_bytes / GIB:.2f} GiB",
    ]


def markdown_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]
