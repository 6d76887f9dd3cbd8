"""What a scenario comes to: ratios of medians, each against its target."""

from dataclasses import dataclass

from benchmarks.results import format_number
from lorikeet.commands.bench.table import markdown_table


@dataclass(frozen=True)
class Ratio:
    what: str
    ours: float | None  # None if it wasn't measured
    reference: float | None
    at_least: float | None = None
    at_most: float | None = None

    def cells(self) -> list[str]:
        target = f"{self.at_least:g} or more" if self.at_least else ""
        target = f"{self.at_most:g} or less" if self.at_most else target
        if self.ours is None or not self.reference:
            return [self.what, "", "", target, "not measured"]
        ratio = self.ours / self.reference
        is_met = (self.at_least or 0) <= ratio <= (self.at_most or ratio)
        figures = f"{format_number(self.ours)} / {format_number(self.reference)}"
        return [self.what, figures, f"{ratio:.3f}", target, target and ("met" if is_met else "MISSED")]


def format_ratios(ratios: list[Ratio]) -> list[str]:
    return markdown_table([["Ratio of", "Medians", "Is", "Target", ""], *(one.cells() for one in ratios)])
