"""How many threads and how much memory this process may use. Containers narrow both through cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups v2 and v1: the files with the limit and the usage, and the reclaimable part of that usage.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def thread_count(root: Path = Path("/")) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdigit() for word in words):
            # Rounded down, since a thread pool that overruns its quota is stopped in the middle of a step.
            count = min(count, int(words[0]) // int(words[1]))
    return max(1, count)


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process may still take. The page cache counts as free."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            words = _words(group / limit_file, group / usage_file)
            if len(words) == 2 and all(word.isdigit() for word in words):
                stat = _words(group / "memory.stat")
                counts = dict(zip(stat[::2], stat[1::2], strict=False))
                cached = sum(int(counts.get(name, 0)) for name in reclaimable)
                free = min(free, int(words[0]) - int(words[1]) + cached)
    return max(0, free)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and those above them, each of which can set a limit. None outside Linux."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # Under v1 the mount may list its controllers in another order, but each name links to it.
            for mount in {controllers, controller} if controllers else {""}:
                yield from (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents))


def _words(*paths: Path) -> list[str]:
    try:
        return [word for path in paths for word in path.read_text().split()]
    except OSError:
        return []
