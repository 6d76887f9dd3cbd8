"""OpenVINO GenAI's continuous batching, from the virtual environment that BENCH_OPENVINO names.

It can't batch different adapters, so it runs with none. It also pays for no HTTP and no text.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.checkpoints import new_folder
from benchmarks.contestants.contestant import Contestant
from benchmarks.contestants.environment import Environment
from benchmarks.machine import PeakMemory
from benchmarks.workloads import ModelFiles, Workload
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request

_WORKER = Path(__file__).with_name("openvino_worker.py")


class OpenVino(Contestant):
    only_point = "0"

    def __init__(self, files: ModelFiles, workload: Workload, weights: str = "fp16") -> None:
        """`weights` is a value of optimum-cli's --weight-format."""
        super().__init__("openvino" if weights == "fp16" else f"openvino-{weights}", files, workload)
        self._weights = weights
        self._environment = Environment("BENCH_OPENVINO", "openvino_genai")
        self.details = f"{self._environment.version} {weights}"

    def lack(self) -> str | None:
        return self._environment.lack("openvino-genai, optimum-intel and nncf")

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        exported = self.files.adapter_root.with_name(f"openvino-{self._weights}")
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
        with log.open("w") as output:
            if not exported.exists():
                with new_folder(exported) as folder:
                    command = [self._environment.program("optimum-cli"), "export", "openvino", str(folder)]
                    command += ["--model", str(self.files.model), "--task", "text-generation-with-past"]
                    command += ["--weight-format", self._weights]
                    if subprocess.call(command, env=variables, stdout=output, stderr=output):
                        raise BenchmarkError("the model's export failed")
            # With -P, the script's own folder doesn't hide the package `openvino`.
            command = [self._environment.program("python"), "-P", str(_WORKER), str(exported)]
            command += [str(self.workload.concurrency), str(self.files.cache_gib(self.workload))]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=output)
        with self._process, closing(PeakMemory(self._process.pid)) as self.memory:
            try:
                yield
            finally:
                self._process.kill()

    def time(self, requests: list[Request]) -> float:
        assert self._process.stdin and self._process.stdout
        line = json.dumps([(request.prompt, request.new_tokens) for request in requests])
        try:
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
            return float(self._process.stdout.readline())
        except (ValueError, BrokenPipeError):
            raise BenchmarkError("it gave no answer") from None
