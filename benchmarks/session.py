"""One run of a scenario: its sizes, its files, and the contestants' turns."""

import random
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from benchmarks.checkpoints import LORA_RANK, prepare_files
from benchmarks.contestants.contestant import Contestant
from benchmarks.contestants.lorikeet import Lorikeet
from benchmarks.limits import MACHINE, measure_limits
from benchmarks.results import Figures, Measurement, Results, format_number
from benchmarks.workloads import WORKLOADS, ModelFiles, Workload
from lorikeet.commands.bench.errors import BenchmarkError

C = TypeVar("C", bound=Contestant)
T = TypeVar("T")

Measure = Callable[[C, str, random.Random], Figures]


class Session:
    def __init__(self, args: Namespace, results: Results) -> None:
        self.results = results
        self.is_interrupted = False
        self.server_args: list[str] = args.server_args
        self._args = args

    def size(self, full: T, toy: T) -> T:
        return toy if self._args.toy else full

    def workload(self, usual: str, toy: str = "phi-3-toy") -> Workload:
        """The one that --workload names. `toy` is the model under --toy."""
        return self.size(WORKLOADS[self._args.workload or usual], replace(WORKLOADS["toy"], model=toy))

    def prepare(self, workload: Workload, ranks: Sequence[int] = (LORA_RANK,)) -> ModelFiles:
        _say(str(workload))
        return prepare_files(workload, self._args.work_dir, ranks)

    def lorikeet(
        self, files: ModelFiles, workload: Workload, *flags: str, name: str = "lorikeet"
    ) -> Lorikeet:
        return Lorikeet(name, files, workload, [*flags, *self.server_args])

    def take_turns(
        self,
        contestants: Sequence[C],
        points: Sequence[str],
        measure: Measure[C],
        *,
        on_request: Sequence[str] = (),
        with_limits: bool = False,
    ) -> None:
        """In each round each contestant is started, measured at each point, and stopped.

        So a slow spell of the machine hits them all, and none has to share the cores or the memory. The
        points `on_request` are measured only if --points names them.
        """
        names = _selected("--only", self._args.only, [contestant.name for contestant in contestants])
        points = (
            _selected("--points", self._args.points, [*points, *on_request]) if self._args.points else points
        )
        racing = [one for one in contestants if one.name in names and self._is_installed(one)]
        try:
            for number in range(1, self._args.rounds + 1):
                if with_limits and self._is_due(MACHINE, "", number):
                    self._record(MACHINE, "", number, lambda: measure_limits(self._args.work_dir))
                racing = [one for one in racing if self._take_turn(one, points, number, measure)]
        except KeyboardInterrupt:  # What is there is still reported.
            self.is_interrupted = True

    def _is_installed(self, contestant: Contestant) -> bool:
        if (lack := contestant.lack()) and self._args.only:
            raise BenchmarkError(f"{contestant.name} can't run; {lack}.")
        if lack:
            _say(f"{contestant.name} is left out; {lack}.")
        return not lack

    def _is_due(self, contestant: str, point: str, number: int) -> bool:
        taken = self.results.of(contestant, point)
        has_time = sum(one.seconds for one in taken) < self._args.budget
        return has_time and all(one.round != number for one in taken)

    def _take_turn(self, contestant: C, points: Sequence[str], number: int, measure: Measure[C]) -> bool:
        """Return whether it stays in the race."""
        name = contestant.name
        due = [p for p in points if contestant.only_point in (None, p) and self._is_due(name, p, number)]
        if not due:
            return True
        log = self._args.work_dir / "logs" / f"{name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        point = due[0]
        try:
            with contestant.running(log):
                for point in due:
                    rng = random.Random(f"{number} {point}")  # the same prompts for every contestant
                    self._record(
                        name, point, number, partial(measure, contestant, point, rng), contestant.details
                    )
        except BenchmarkError as error:
            self.results.add(Measurement(name, point, number, 0, error=f"{error} (see {log})"))
            _say(f"{name} is out: {self.results.all[-1].error}")
            return False
        return True

    def _record(
        self, name: str, point: str, number: int, take: Callable[[], Figures], details: str = ""
    ) -> None:
        began = time.perf_counter()
        figures = take()
        self.results.add(Measurement(name, point, number, time.perf_counter() - began, figures, details))
        shown = "; ".join(f"{figure} {format_number(value)}" for figure, value in figures.items())
        _say(f"Round {number} of {self._args.rounds}, {name}{point and f' at {point}'}: {shown}")


def _selected(flag: str, wanted: list[str] | None, offered: list[str]) -> list[str]:
    if unknown := set(wanted or ()) - set(offered):
        raise BenchmarkError(f"{flag} has no {min(unknown)!r} here; choose from: {' '.join(offered)}")
    return wanted or offered


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
