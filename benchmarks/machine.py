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

MIB = 2**20
GIB = 2**30


def describe_hardware() -> str:
    if sys.platform == "linux":
        cpuinfo = Path("/proc/cpuinfo").read_text()
        model = re.search(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)
        name = model[1] if model else platform.machine()
        cpu = f"{name} ({'with' if has_bf16() else 'no'} bf16 instructions)"
    else:
        cpu = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    memory = psutil.virtual_memory().total / GIB
    return f"{cpu}, {len(usable_cores())} logical cores, {memory:.0f} GiB, {platform.system()}"


def has_bf16() -> bool:
    flags = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return re.search(r"\b(avx512_|amx_)?bf16\b", flags) is not None


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants, now. A library that several have mapped counts for each."""
    root = psutil.Process(pid)
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))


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

    def so_far(self) -> int:
        """The peak in bytes. Call it while the processes are still alive."""
        self._sample()
        return sum(self._peaks.copy().values())

    def close(self) -> None:
        self._finished.set()
        self._sampler.join()

    def _keep_sampling(self) -> None:
        while sys.platform != "linux" and not self._finished.wait(0.1):
            self._sample()

    def _sample(self) -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            for process in (self._root, *self._root.children(recursive=True)):
                self._peaks[process.pid] = max(self._peaks.get(process.pid, 0), _peak_bytes(process))


def _peak_bytes(process: psutil.Process) -> int:
    if sys.platform != "linux":
        return int(process.memory_info().rss)
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(peak[1]) * 1024 if peak else 0  # A process that has exited has no such line.
