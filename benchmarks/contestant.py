"""What the two sides have in common: a process that is started, timed and stopped."""

import time
from abc import ABC, abstractmethod

from benchmarks.machine import PeakMemory
from benchmarks.workloads import Request


class Contestant(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.start_seconds = 0.0
        self.peak_bytes = 0
        self.details: dict[str, str] = {}  # Whatever explains its speed, such as kernels or versions.
        self._memory: PeakMemory | None = None

    @property
    def is_running(self) -> bool:
        return self._memory is not None

    def start(self) -> None:
        started = time.perf_counter()
        self._memory = PeakMemory(self._launch())
        self._wait_until_ready()
        self.start_seconds = time.perf_counter() - started

    def stop(self) -> None:
        if self._memory is not None:
            self.peak_bytes = max(self.peak_bytes, self._memory.finish())
            self._memory = None
            self._terminate()

    @abstractmethod
    def run(self, requests: list[Request]) -> float:
        """Serve the requests in full, and return the seconds that it took."""

    @abstractmethod
    def _launch(self) -> int:
        """Start the process, and return its id."""

    @abstractmethod
    def _wait_until_ready(self) -> None: ...

    @abstractmethod
    def _terminate(self) -> None: ...
