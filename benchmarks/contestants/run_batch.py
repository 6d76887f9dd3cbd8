"""`lorikeet run-batch`, timed by its own log from reading the input to the finished output file."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.contestants.contestant import Contestant
from benchmarks.contestants.lorikeet import lorikeet_command
from benchmarks.contestants.server import PATIENCE_SECONDS, last_line
from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request


class RunBatch(Contestant):
    def __init__(self, files: ModelFiles, workload: Workload, flags: Sequence[str]) -> None:
        super().__init__("run-batch", files, workload)
        self._flags = [*flags]

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        self._log = log
        yield

    def warm_up(self, adapters: int) -> None:
        """Every run is a new process, so the nearest thing is to load the adapters at its start."""
        self._preloaded = [f"--preloaded-adapter-ids={name}" for name in adapter_names(adapters)]

    def time(self, requests: list[Request]) -> float:
        with tempfile.TemporaryDirectory(prefix="batch-", dir=self._log.parent) as folder:
            given, answered = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            given.write_text("".join(_line(*numbered) for numbered in enumerate(requests)))
            command = [*lorikeet_command("run-batch", self.files, f"{folder}/cache"), *self._preloaded]
            command += ["-i", str(given), "-o", str(answered), *self._flags]
            with self._log.open("wb") as log:
                subprocess.run(command, stdout=log, stderr=log, timeout=PATIENCE_SECONDS)
            if not (finished := re.search(r"Finished .* in ([\d.]+) s", said := self._log.read_text())):
                raise BenchmarkError(last_line(said))
            for request, text in zip(requests, answered.read_text().splitlines(), strict=True):
                if error := (result := json.loads(text))["error"]:
                    raise BenchmarkError(error["message"])
                if result["response"]["body"]["usage"]["completion_tokens"] != request.new_tokens:
                    raise BenchmarkError("an answer is shorter than was asked for")
        return float(finished[1])


def _line(number: int, request: Request) -> str:
    body = {"model": request.adapter, "prompt": request.prompt, "max_tokens": request.new_tokens}
    body |= {"temperature": 0, "ignore_eos": request.ignore_end}
    return json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}) + "\n"
