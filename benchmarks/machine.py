"""Facts about the machine: its hardware, and how much memory a process tree has needed."""

import os
import platform
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

GIB = 2**30


def describe_hardware() -> str:
    if sys.platform == "linux":
        cpuinfo = Path("/proc/cpuinfo").read_text()
        model = re.search(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)
        has_bf16 = re.search(r"\b(avx512_|amx_)?bf16\b", cpuinfo)
        name = model[1] if model else platform.machine()
        cpu = f"{name} ({'with' if has_bf16 else 'no'} bf16 instructions)"
        cores = len(os.sched_getaffinity(0))
    else:
        cpu = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        cores = psutil.cpu_count()
    return f"{cpu}, {cores} logical cores, {psutil.virtual_memory().total / GIB:.0f} GiB, {platform.system()}"


class PeakMemory:
    """The sum of the peak resident sizes of a process and its descendants.

    Linux records each peak itself. Elsewhere a thread samples, and can miss a brief one.
    """

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._peaks: dict[int, int] = {}
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()

    def finish(self) -> int:
        """The peak in bytes. Call it while the processes are still alive."""
        self._finished.set()
        self._sampler.join()
        self._sample()
        return sum(self._peaks.values())

    def _keep_sampling(self) -> None:
        while sys.platform != "linux" and not self._finished.wait(0.1):
            self._sample()

    def _sample(self) -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            for process in (self._root, *self._root.children(recursive=True)):
                self._peaks[process.pid] = max(self._peaks.get(process.pid, 0), _resident_bytes(process))


def _resident_bytes(process: psutil.Process) -> int:
    if sys.platform != "linux":
        return int(process.memory_info().rss)
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(peak[1]) * 1024 if peak else 0  # A process that has exited has no such line.
