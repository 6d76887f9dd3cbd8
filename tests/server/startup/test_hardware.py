"""The choice of back end, and the pools of the gpu one."""

import sys

import pytest
import torch

from lorikeet_server.errors import RefusalError
from lorikeet_server.startup import hardware, loading
from lorikeet_server.startup.hardware import choose_hardware
from tests.support.shard_rig import Shard, settings

pytest.importorskip("triton")
MIB = 1 << 20


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have GPUs of these capabilities. Returns the indices of those that are then opened."""
    from lorikeet_kernels.gpu import device
    from lorikeet_kernels.gpu.kernels import numerics

    def pretend(*capabilities, interpreted=False):
        opened = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
        monkeypatch.setattr(device, "Cuda", lambda index: opened.append(index) or device.Interpreter())
        monkeypatch.setattr(torch.cuda, "set_device", opened.append)
        monkeypatch.setattr(numerics, "INTERPRETED", interpreted)
        return opened

    return pretend


def choose(device="auto", kernels="auto", **others):
    return choose_hardware(settings("", kernels, device=device, **others))


@pytest.mark.parametrize(
    ("gpus", "asked", "chosen", "opened"),
    [
        (0, {}, "cpu", []),
        (0, {"kernels": "gpu"}, "gpu", []),
        (1, {}, "gpu", [0]),
        (1, {"device": "cuda"}, "gpu", [0]),
        (2, {"shards": 2, "rank": 1}, "gpu", [1]),
        (1, {"device": "cpu"}, "cpu", []),
        (1, {"kernels": "cpu"}, "cpu", []),
        (1, {"kernels": "reference"}, "reference", [0]),
        (1, {"kernels": "reference", "device": "cpu"}, "reference", []),
    ],
    ids=str,
)
def test_the_choice(machine, gpus, asked, chosen, opened):
    seen = machine(*[(9, 0)] * gpus, interpreted=not gpus)
    assert choose(**asked).backend.description.split()[0] == chosen
    assert seen == opened


@pytest.mark.parametrize(
    ("gpus", "interpreted", "asked", "reason"),
    [
        ([], True, {"device": "cuda"}, "finds no GPU"),
        ([], False, {"kernels": "gpu"}, "TRITON_INTERPRET=1"),
        ([(9, 0)], False, {"kernels": "gpu", "device": "cpu"}, "TRITON_INTERPRET=1"),
        ([(9, 0)], True, {}, "unset TRITON_INTERPRET"),
        ([(9, 0)], False, {"device": "cuda", "kernels": "cpu"}, "don't run on a GPU"),
        ([(9, 0)], False, {"shards": 2}, "a GPU each"),
        ([(7, 5)], False, {}, "Tesla T4 is older than Ampere"),
    ],
    ids=str,
)
def test_what_cannot_be_had_is_refused_and_not_replaced(machine, gpus, interpreted, asked, reason):
    machine(*gpus, interpreted=interpreted)
    with pytest.raises(RefusalError, match=reason):
        choose(**asked)


def test_without_triton(machine, monkeypatch):
    machine()
    monkeypatch.setitem(sys.modules, "lorikeet_kernels.gpu.kernels.numerics", None)
    with pytest.raises(RefusalError, match="need Triton"):
        choose(kernels="gpu")
    with pytest.raises(RefusalError, match="finds no GPU"):
        choose(device="cuda")


@pytest.mark.parametrize(("kernels", "dtype"), [("cpu", torch.bfloat16), ("gpu", torch.float16)])
def test_float16_is_for_the_gpu_kernels(machine, caplog, kernels, dtype):
    machine(interpreted=True)
    with caplog.at_level("INFO", hardware.__name__):
        assert choose(kernels=kernels, dtype="float16").dtype == dtype
    assert ("Using bfloat16" in caplog.text) == (kernels == "cpu")


@pytest.mark.parametrize(
    ("batch_size", "graphs"), [(1, "up to 1 "), (5, "up to 8 "), (8, "up to 8 "), (99, "up to 32 ")]
)
def test_no_graph_is_larger_than_a_full_batch_needs(machine, batch_size, graphs):
    machine(interpreted=True)
    assert graphs in choose(kernels="gpu", graph_sizes=[32, 1, 8], batch_size=batch_size).backend.description


@pytest.mark.parametrize(("fraction", "left"), [(1, 70 * MIB), (0.75, 45 * MIB)])
def test_the_pools_share_what_the_fraction_and_the_largest_step_leave(
    phi3, machine, monkeypatch, fraction, left
):
    from lorikeet_kernels.gpu.device import Interpreter

    machine(interpreted=True)
    monkeypatch.setattr(Interpreter, "memory", lambda _: (80 * MIB, 100 * MIB))
    monkeypatch.setattr(Interpreter, "peak_memory", lambda *_: 10 * MIB)
    model = Shard(phi3, "gpu", cache_tokens=None, adapter_memory=None, cuda_memory_fraction=fraction).model
    assert model.info.adapter_memory == left // 5
    assert model.info.block_count == left * 3 // 4 // 4096


@pytest.mark.triton
def test_the_warm_up_runs_the_largest_step(phi3, monkeypatch):
    steps, warm_up = [], loading.warm_up

    def watched(model, *others):
        forward = model.forward
        model.forward = lambda chunks: steps.append(chunks) or forward(chunks)
        warm_up(model, *others)

    monkeypatch.setattr(loading, "warm_up", watched)
    info = Shard(phi3, "gpu", warm_up=True, batch_size=2, prefill_tokens=9, graph_sizes=[]).model.info
    assert info.step_tokens == 9
    assert max(sum(len(chunk.tokens) for chunk in chunks) for chunks in steps) == 9 + 2
    assert max(sum(chunk.outputs for chunk in chunks) for chunks in steps) == 2


@pytest.mark.parametrize(("cores", "shards", "threads"), [(2, 1, 2), (15, 1, 15), (16, 1, 15), (17, 2, 8)])
def test_a_large_machine_leaves_a_core_to_the_router(monkeypatch, cores, shards, threads):
    monkeypatch.setattr(hardware, "thread_count", lambda: cores)
    assert f" {threads} threads" in choose("cpu", "cpu", shards=shards).backend.description
