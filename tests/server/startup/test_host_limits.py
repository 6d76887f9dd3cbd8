import os
from types import SimpleNamespace

import psutil
import pytest

from lorikeet_server.startup.host_limits import free_memory, thread_count

V2 = "0::/pod/app\n"
V1 = "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n3:cpuset:/other\n1:name=systemd:/\n0::/\n"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """8 usable processors of 64, and 10,000 bytes free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))


def write_root(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
    return root


def v1_quota(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "3200000 100000"}, 8),
        (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "300000 100000"}, 3),
        (V2, {"pod/other/cpu.max": "100000 100000"}, 8),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        (V1, v1_quota("cpu,cpuacct/pod/app", -1), 8),
        (V1, v1_quota("cpu,cpuacct/pod/app", 300_000), 3),
        (V1, v1_quota("cpu,cpuacct", 300_000), 3),  # a container has its own group mounted as the root
        # The kernel and the mount may order the controllers differently; `cpu` is a link to the mount.
        ("4:cpuacct,cpu:/pod\n", v1_quota("cpu/pod", 300_000), 3),
    ],
)
def test_threads_follow_the_affinity_and_the_tightest_quota(tmp_path, membership, files, expected):
    assert thread_count(write_root(tmp_path, membership, files)) == expected


V2_USED = {"pod/app/memory.max": 5000, "pod/app/memory.current": 3000}
V1_USED = {"memory/pod/memory.limit_in_bytes": 5000, "memory/pod/memory.usage_in_bytes": 3000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, V2_USED, 2000),
        (V2, V2_USED | {"pod/app/memory.max": "max"}, 10_000),
        (V2, V2_USED | {"pod/app/memory.max": 50_000}, 10_000),
        (V2, V2_USED | {"pod/app/memory.current": 5001}, 0),
        (V2, V2_USED | {"pod/app/memory.stat": "anon 2000\nactive_file 100\ninactive_file 20\n"}, 2120),
        (V2, V2_USED | {"pod/memory.max": 6000, "pod/memory.current": 5500}, 500),
        (V1, V1_USED, 2000),
        (V1, V1_USED | {"memory/pod/memory.limit_in_bytes": 2**63 - 4096}, 10_000),
        (V1, V1_USED | {"memory/pod/memory.stat": "active_file 1\ntotal_active_file 100\n"}, 2100),
    ],
)
def test_free_memory_follows_the_tightest_limit(tmp_path, membership, files, expected):
    assert free_memory(write_root(tmp_path, membership, files)) == expected


def test_without_proc_or_affinity_as_on_macos(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert (thread_count(tmp_path), free_memory(tmp_path)) == (64, 10_000)
    monkeypatch.setattr(os, "cpu_count", lambda: None)
    assert thread_count(tmp_path) == 1
