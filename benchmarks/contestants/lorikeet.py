"""Lorikeet as users run it: `lorikeet serve`."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.contestants.server import HOST, MODEL_NAME, Server
from benchmarks.workloads import ModelFiles, Workload
from lorikeet.commands.bench.discovery import get
from lorikeet.commands.bench.errors import BenchmarkError

ALL_INT8 = ("--quantize", "int8", "--adapter-dtype", "int8", "--kv-cache-dtype", "int8")


def lorikeet_command(name: str, files: ModelFiles, adapter_cache: str) -> list[str]:
    command = [sys.executable, "-m", "lorikeet", name, "--model-id", str(files.model)]
    command += ["--adapter-root", str(files.adapter_root), "--adapter-cache", adapter_cache]
    return [*command, "--served-model-name", MODEL_NAME, "--device", "cpu", "--dtype", "bfloat16"]


class Lorikeet(Server):
    def __init__(self, name: str, files: ModelFiles, workload: Workload, flags: Sequence[str]) -> None:
        super().__init__(name, files, workload)
        self._flags = flags

    def command(self, port: int) -> list[str]:
        address = ["--hostname", HOST, "--port", str(port)]
        return [*lorikeet_command("serve", self.files, self._cache), *address, *self._flags]

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        # A disk cache of its own, so that no start finds what an earlier one has copied.
        with (
            tempfile.TemporaryDirectory(prefix="cache-", dir=log.parent) as self._cache,
            super().running(log),
        ):
            for flag in self._flags:
                if f"{flag} is ignored" in log.read_text(errors="replace"):
                    raise BenchmarkError(f"the server ignores {flag}")
            kernels = get(self.target.address, "/info")["kernels"]
            self.details = " ".join([f"kernels {kernels}", *self._flags])
            yield

    def count_loaded(self) -> int:
        return sum(card["tier"] == "device" for card in get(self.target.address, "/adapters")["adapters"])
