"""What all contestants have in common."""

import random
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from benchmarks.machine import GIB, PeakMemory
from benchmarks.results import SPEED, Figures
from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet.commands.bench.traffic import Request, draw_requests


class Contestant(ABC):
    only_point: str | None = None  # if it can't run the others
    memory: PeakMemory

    def __init__(self, name: str, files: ModelFiles, workload: Workload) -> None:
        self.name = name
        self.files = files
        self.workload = workload
        self.details = ""  # Whatever explains its speed, such as kernels or versions.

    def lack(self) -> str | None:
        """What must be done before it can run here, if anything."""
        return None

    @abstractmethod
    def running(self, log: Path) -> AbstractContextManager[None]: ...

    @abstractmethod
    def time(self, requests: list[Request]) -> float:
        """Serve the requests in full, and return the seconds that it took."""

    def warm_up(self, adapters: int) -> None:
        load = replace(self.workload, adapters=adapters).warm_up()
        self.time(draw_requests(load, adapter_names(adapters), self.files.vocab_size, random.Random()))

    def draw(self, adapters: int, rng: random.Random) -> list[Request]:
        return draw_requests(self.workload, adapter_names(adapters), self.files.vocab_size, rng)


def throughput(contestant: Contestant, point: str, rng: random.Random) -> Figures:
    """The usual measurement. Its point is the number of distinct adapters."""
    contestant.warm_up(int(point))
    requests = contestant.draw(int(point), rng)
    speed = sum(request.new_tokens for request in requests) / contestant.time(requests)
    return {SPEED: speed, "peak GiB": contestant.memory.so_far() / GIB}
