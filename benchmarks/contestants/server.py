"""A contestant that is reached over HTTP, on loopback."""

import asyncio
import os
import shlex
import signal
import socket
import subprocess
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from benchmarks.contestants.contestant import Contestant
from benchmarks.machine import PeakMemory
from lorikeet.commands.bench.completions import Reply, Target, read_reply
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Address, Exchange
from lorikeet.commands.bench.load import run_client, run_load
from lorikeet.commands.bench.summary import summarize
from lorikeet.commands.bench.traffic import Request

HOST = "127.0.0.1"
MODEL_NAME = "base"
PATIENCE_SECONDS = 3600  # for a start or a request; only against a hang
STOP_SECONDS = 30
POLL_SECONDS = 0.02


class Server(Contestant):
    health_path = "/health"
    target: Target
    process: subprocess.Popen[bytes]
    launched_at: float  # on `time.perf_counter`

    @abstractmethod
    def command(self, port: int) -> list[str]:
        """Also makes any files that the command needs."""

    def environment(self) -> dict[str, str]:
        return {}

    def make_target(self, address: Address) -> Target:
        return Target(address, MODEL_NAME)

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        port = free_port()
        command, self.target = self.command(port), self.make_target(Address(HOST, port))
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | self.environment()
        log.write_text(shlex.join(command) + "\n")
        with log.open("ab") as output:
            self.launched_at = time.perf_counter()
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            with closing(PeakMemory(self.process.pid)) as self.memory:
                run_client(self._wait_until_ready(log))
                yield
        finally:
            self._stop()

    def time(self, requests: list[Request]) -> float:
        return summarize(self.send(requests)).seconds

    def send(self, requests: list[Request], concurrency: int | None = None) -> list[Reply]:
        """A figure counts only if every request was computed in full."""
        pace = concurrency or self.workload.concurrency
        replies = run_load(self.target, requests, pace, PATIENCE_SECONDS, self.name)
        if flaws := summarize(replies).flaws():
            raise BenchmarkError(flaws[0])
        return replies

    async def ask(self, request: Request) -> Reply:
        exchange = self.target.exchange(request)
        await exchange.run(PATIENCE_SECONDS)
        reply = read_reply(request, exchange)
        if flaws := summarize([reply]).flaws():
            raise BenchmarkError(flaws[0])
        return reply

    @asynccontextmanager
    async def background(self, requests: list[Request]) -> AsyncIterator[list[Exchange]]:
        """Sends them all at once. Leaving the block hangs up on those that still run."""
        exchanges = [self.target.exchange(request) for request in requests]
        tasks = [asyncio.create_task(exchange.run(PATIENCE_SECONDS)) for exchange in exchanges]
        try:
            yield exchanges
            for request, exchange in zip(requests, exchanges, strict=True):
                if exchange.ended and (error := read_reply(request, exchange).error):
                    raise BenchmarkError(f"a request in the background failed: {error}")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_until_ready(self, log: Path) -> None:
        while time.perf_counter() < self.launched_at + PATIENCE_SECONDS and self.process.poll() is None:
            health = Exchange(self.target.address, self.health_path)
            await health.run(STOP_SECONDS)
            if health.status == 200:
                return
            await asyncio.sleep(POLL_SECONDS)
        raise BenchmarkError(f"it did not start: {last_line(log.read_text(errors='replace'))}")

    def _stop(self) -> None:
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS's way to say that all have gone
                os.killpg(self.process.pid, signal.SIGKILL)  # with any workers that it has left
            self.process.wait()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]
