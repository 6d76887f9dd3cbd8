"""Prometheus' text format.

prometheus_client is not used: it renames LoRAX's counters, and an inference gateway scrapes every 50 ms,
so a page must take the event loop well under a millisecond.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def labels(**values: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items())


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._edges = [*(f"{bound:.10g}" for bound in bounds), "+Inf"]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def lines(self, name: str, labelled: str) -> list[str]:
        opening = f'{name}_bucket{{{labelled}{"," if labelled else ""}le="'
        counts = list(accumulate(self._counts))
        return [
            *[f'{opening}{edge}"}} {count}' for edge, count in zip(self._edges, counts, strict=True)],
            _line(f"{name}_sum", labelled, self._sum),
            _line(f"{name}_count", labelled, counts[-1]),
        ]


class Page:
    """A page of metrics. Each method adds one metric, as a single series or a mapping from `labels`."""

    def __init__(self) -> None:
        self.common = ""  # labels for every series that is added from now on
        self._metrics: dict[str, list[str]] = {}  # the format wants each metric's lines together

    def gauge(self, name: str, about: str, series: float | Mapping[str, float]) -> None:
        self._numbers(name, "gauge", about, series)

    def counter(self, name: str, about: str, series: float | Mapping[str, float]) -> None:
        """Only a name that ends in `_total` may have the type counter. Queries work on any type."""
        self._numbers(name, "counter" if name.endswith("_total") else "untyped", about, series)

    def histogram(self, name: str, about: str, series: Histogram | Mapping[str, Histogram]) -> None:
        lines = self._lines_of(name, "histogram", about)
        for labelled, one in series.items() if isinstance(series, Mapping) else [("", series)]:
            lines += one.lines(name, self._with_common(labelled))

    def text(self) -> str:
        return "\n".join(chain.from_iterable(self._metrics.values())) + "\n"

    def _numbers(self, name: str, kind: str, about: str, series: float | Mapping[str, float]) -> None:
        lines = self._lines_of(name, kind, about)
        pairs = series.items() if isinstance(series, Mapping) else [("", series)]
        lines += [_line(name, self._with_common(labelled), value) for labelled, value in pairs]

    def _lines_of(self, name: str, kind: str, about: str) -> list[str]:
        return self._metrics.setdefault(name, [f"# HELP {name} {about}", f"# TYPE {name} {kind}"])

    def _with_common(self, labelled: str) -> str:
        return f"{self.common},{labelled}" if self.common and labelled else self.common or labelled


def _line(name: str, labelled: str, value: float) -> str:
    return f"{name}{{{labelled}}} {value}" if labelled else f"{name} {value}"
