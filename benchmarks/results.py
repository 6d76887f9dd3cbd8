"""A run's measurements. Each is a line of JSON from the moment it is taken, so an interruption loses none."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.table import markdown_table

Figures = dict[str, float]  # by name and unit; the first is the main one

SPEED = "tokens/s"


@dataclass(frozen=True)
class Measurement:
    contestant: str
    point: str
    round: int
    seconds: float  # that it took
    figures: Figures = field(default_factory=dict)
    details: str = ""
    error: str | None = None


class Results:
    def __init__(self, path: Path, setting: dict[str, object]) -> None:
        """Takes up the file if it is there. Its first line is the `setting`, which must be the same."""
        self.path = path
        self.setting = setting
        self.all: list[Measurement] = []
        if path.exists():
            try:
                found, *lines = map(json.loads, path.read_text().splitlines())
                self.all = [Measurement(**line) for line in lines]
            except (ValueError, TypeError):
                raise BenchmarkError(f"{path} isn't a file of results; name another.") from None
            if found != setting:
                raise BenchmarkError(f"{path} is of another setting, {found}; start a new run.")

    def add(self, measurement: Measurement) -> None:
        self.all.append(measurement)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            if not file.tell():
                print(json.dumps(self.setting), file=file)
            print(json.dumps(asdict(measurement)), file=file)

    def of(self, contestant: str, point: str) -> list[Measurement]:
        return [
            one for one in self.all if (one.contestant, one.point) == (contestant, point) and not one.error
        ]

    def median(self, contestant: str, point: str, figure: str = SPEED) -> float | None:
        values = [one.figures[figure] for one in self.of(contestant, point)]
        return statistics.median(values) if values else None

    def best(self, contestants: list[str], point: str) -> tuple[str, float | None]:
        """The fastest of those that were measured."""
        speeds = {name: speed for name in contestants if (speed := self.median(name, point))}
        return max(speeds.items(), key=lambda item: item[1], default=("none", None))

    def failures(self) -> list[Measurement]:
        """Those that no later try has made good."""
        latest = {(one.contestant, one.point, one.round): one for one in self.all}
        return [one for one in latest.values() if one.error]

    def format(self, point_meaning: str) -> list[str]:
        """A table for each set of figures."""
        tables: dict[tuple[str, ...], list[list[str]]] = {}
        for contestant, point in dict.fromkeys(
            (one.contestant, one.point) for one in self.all if not one.error
        ):
            rounds = self.of(contestant, point)
            main, *others = names = tuple(rounds[0].figures)
            values = [one.figures[main] for one in rounds]
            medians = [format_number(self.median(contestant, point, name)) for name in names]
            spread = f"{format_number(min(values))} to {format_number(max(values))}"
            heading = ["Contestant", point_meaning, "Rounds", main, "Range", *others]
            row = [contestant, point, str(len(rounds)), medians[0], spread, *medians[1:]]
            tables.setdefault(names, [heading]).append(row)
        lines = [line for rows in tables.values() for line in (*markdown_table(rows), "")]
        details = {one.contestant: one.details for one in self.all if one.details}
        lines += [f"{name}: {text}" for name, text in details.items()]
        return lines + [f"{one.contestant} FAILED at {one.point}: {one.error}" for one in self.failures()]


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
