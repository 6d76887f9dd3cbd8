"""Lorikeet as users run it: `lorikeet serve`, reached over HTTP."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.contestant import Contestant
from benchmarks.http_load import HOST, run_load
from benchmarks.workloads import BenchmarkError, ModelFiles, Request

READY_LINE = re.compile(r"Ready on http://[\d.]+:(\d+)\s")
START_TIMEOUT_SECONDS = 900
STOP_TIMEOUT_SECONDS = 30


class LorikeetSide(Contestant):
    def __init__(self, files: ModelFiles, concurrency: int, server_args: list[str], log: Path) -> None:
        super().__init__("Lorikeet")
        self._concurrency = concurrency
        self._log = log
        self._command = [sys.executable, "-m", "lorikeet", "serve", "--model-id", str(files.model)]
        self._command += ["--adapter-root", str(files.adapter_root), "--hostname", HOST, "--port", "0"]
        self._command += ["--device", "cpu", "--dtype", "bfloat16", *server_args]

    def run(self, requests: list[Request]) -> float:
        try:
            return run_load(self._port, requests, self._concurrency)
        except BenchmarkError as error:
            raise BenchmarkError(f"{error}\nThe server's log is {self._log}") from error

    def _launch(self) -> int:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        return self._process.pid

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (ready := READY_LINE.search(self._read_log())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"The server did not start:\n{self._read_log()}")
            time.sleep(0.05)
        self._port = int(ready[1])
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=30)) as connection:
            connection.request("GET", "/info")
            info = json.load(connection.getresponse())
        self.details = {"kernels": str(info["kernels"]), "dtype": str(info["model_dtype"])}

    def _terminate(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace")
