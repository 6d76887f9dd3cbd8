"""Lorikeet's router alone: its shard only waits."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.contestants.server import Server
from benchmarks.results import SPEED, Figures
from benchmarks.workloads import ModelFiles, Workload
from lorikeet.commands.bench.traffic import draw_requests

CPU = "router's CPU, us a token"
BUSY = "shard busy, share"


class Router(Server):
    def __init__(self, files: ModelFiles, workload: Workload, step_ms: float, row_ms: float) -> None:
        super().__init__("router", files, workload)
        self.details = f"a step waits {step_ms:g} ms, and {row_ms:g} ms for each sequence"
        self._flags = [
            "--step-ms",
            str(step_ms),
            "--row-ms",
            str(row_ms),
            "--streams",
            str(workload.concurrency),
        ]

    def command(self, port: int) -> list[str]:
        command = [sys.executable, "-m", "benchmarks.simulated", "--port", str(port), *self._flags]
        return [*command, "--tokenizer", str(self.files.model), "--steps", str(self._steps)]

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        self._steps = log.with_suffix(".steps")
        with super().running(log):
            yield

    def measure(self, point: str, rng: random.Random) -> Figures:
        """The point is the number of streams."""
        load, process = replace(self.workload, concurrency=int(point)), psutil.Process(self.process.pid)
        self.warm_up(0)
        requests, cpu_before = (
            draw_requests(load, [], self.files.vocab_size, rng),
            sum(process.cpu_times()[:2]),
        )
        replies = self.send(requests, load.concurrency)
        cpu, tokens = sum(process.cpu_times()[:2]) - cpu_before, load.requests * load.new_tokens
        began, ended = replies[0].began, max(reply.ended for reply in replies)
        times = [tuple(map(float, line.split())) for line in self._steps.read_text().splitlines()]
        steps = [(start, end) for start, end in times if start > began]
        busy = sum(end - start for start, end in steps) / (steps[-1][1] - steps[0][0])
        return {CPU: 1e6 * cpu / tokens, BUSY: busy, SPEED: tokens / (ended - began)}
