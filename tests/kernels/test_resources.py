"""Memory is what was promised, and threads are there only while they are needed."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lorikeet_kernels.cpu.backend import CpuBackend, variants
from lorikeet_kernels.interface import Attention, CacheShape, SamplingMetadata
from tests.support.kernel_rig import Rig, assert_same_bits, chunk, term, update

TASKS = Path("/proc/self/task")


def some_updates(rank):
    columns = (70, 16, 33)
    return {0: update(term(rank, 37, columns), term(5, 37, columns, [1])), 4: update(term(rank, 64, [1]))}


@pytest.mark.parametrize("rank", [1, 16, 17, 300])
def test_adapter_bytes_is_what_packing_takes(dtype, reference, rank):
    with torch.device("meta"):
        shapes = some_updates(rank)
    backend = CpuBackend(dtype, 1)
    assert backend.pack_adapter(some_updates(rank)).bytes == backend.adapter_bytes(shapes)

    packed = reference.backend.pack_adapter(some_updates(rank))
    held = [m.nbytes for each in packed.values() for low in each.terms for m in (low.a, *low.b.values())]
    assert sum(held) == reference.backend.adapter_bytes(shapes)


@pytest.mark.parametrize(
    "shape", [CacheShape(1, 1, 6), CacheShape(3, 2, 64), CacheShape(2, 5, 81), CacheShape(2, 3, 40, True)]
)
def test_block_bytes_is_what_a_cache_takes(dtype, reference, shape):
    backend = CpuBackend(dtype, 1)
    assert backend.make_cache(shape, 7).bytes == 7 * backend.block_bytes(shape)
    cache = reference.backend.make_cache(shape, 7)
    assert cache.heads.nbytes + (
        cache.scales.nbytes if shape.quantized else 0
    ) == 7 * reference.backend.block_bytes(shape)


def embedding(backend, packed):
    return backend.compile(lambda ops: ops.embed(packed))


def test_a_step_outlives_its_back_end_and_a_result_its_step():
    table, backend = torch.randn(4, 8), CpuBackend(torch.float32, 2)
    step = embedding(backend, backend.pack(table))
    del backend
    gc.collect()
    result = step([chunk(range(4))])
    del step
    gc.collect()
    assert_same_bits(result, table)


def test_weights_can_be_packed_from_several_threads():
    backend, tables = CpuBackend(torch.float32, 1), torch.randn(200, 4, 8)
    with ThreadPoolExecutor(4) as pool:
        for packed, table in zip(pool.map(backend.pack, tables), tables, strict=True):
            assert_same_bits(embedding(backend, packed)([chunk(range(4))]), table)


@pytest.mark.parametrize("threads", [2, 5])
def test_the_team_loses_no_task_in_many_quick_jobs(threads):
    backend, table = CpuBackend(torch.float32, threads), torch.arange(64.0)[:, None]
    step = embedding(backend, backend.pack(table))
    for job in range(3000):
        tokens = [(job + row) % 64 for row in range(1 + job % 11)]
        assert step([chunk(tokens)]).flatten().tolist() == tokens


def eventually(condition):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.skipif(not TASKS.is_dir(), reason="needs Linux's view of threads")
def test_idle_threads_sleep_and_end_with_their_back_end():
    before = set(TASKS.iterdir())
    backend = CpuBackend(torch.float32, 4)
    workers = set(TASKS.iterdir()) - before
    assert len(workers) == 3  # the caller is the fourth
    for _ in range(3):
        assert [row.token for row in backend.sample(torch.eye(20), [SamplingMetadata()] * 20)] == list(
            range(20)
        )
        # A thread that spins is always runnable, however busy the machine is.
        eventually(lambda: all("State:\tS" in (worker / "status").read_text() for worker in workers))
    del backend
    eventually(lambda: not any(worker.exists() for worker in workers))


@pytest.mark.skipif(not TASKS.is_dir(), reason="needs Linux's view of threads")
def test_a_cache_touches_a_little_ahead_of_its_use_on_an_idle_thread():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    rig, shape = (
        Rig.native(variants()[0], torch.float32, threads=1),
        CacheShape(512, 1, 16),
    )  # blocks of 1 MiB
    attention = Attention(rig.backend.make_cache(shape, 1000), 0, 1.0, None)
    step = rig.compile(
        lambda ops, x, attention=attention: ops.attend(x, x, x, None, attention), torch.ones(1, 16)
    )
    step([chunk([0], 0, [0])])
    threads, before = set(TASKS.iterdir()), resident()
    step([chunk([0], 0, [15])])
    (toucher,) = set(TASKS.iterdir()) - threads
    eventually(lambda: resident() - before > 15 << 20 and "State:\tS" in (toucher / "status").read_text())
    assert resident() - before < 32 << 20 and os.sched_getscheduler(int(toucher.name)) == os.SCHED_IDLE
    assert step([chunk([0], 1, [15])]).eq(1).all()
    del step, attention
    gc.collect()
    eventually(lambda: not toucher.exists())
