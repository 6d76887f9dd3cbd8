"""The checking device catches a planted bug of each kind, and passes the same code without the bug."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from lorikeet_kernels.gpu import pinned
from tests.support.checking_device import CheckingDevice, DeviceFault

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")


@triton.jit
def move(source, target, factor, source_step, target_step):
    program = tl.program_id(0)
    tl.store(target + program * target_step, tl.load(source + program * source_step) * factor)


@triton.jit
def follow(addresses, target):
    tl.store(target, tl.load(tl.load(addresses).to(tl.pointer_type(tl.uint8))))


@pytest.fixture
def device():
    with (device := CheckingDevice()).current():
        yield device


def floats(device, *values):
    return device.send(np.array(values, np.float32))


def fault(planted, message):
    return pytest.raises(DeviceFault, match=message) if planted else nullcontext()


def test_a_replay_sees_new_data_but_keeps_the_values_of_its_capture(device):
    x, y, factors = floats(device, 1, 2), floats(device, 0, 0), [2.0]
    replay = device.capture(lambda: move[(2,)](x + factors[0], y, factors[0], 1, 1))
    factors[0] = 100.0
    device.send(np.array([3, 4], np.float32), x)
    replay()
    assert y.tolist() == [10, 12]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda device, x, host: x.sum().item(), "sync"),
        (lambda device, x, host: x.tolist(), "sync"),
        (lambda device, x, host: x[x > 0], "sync"),
        (lambda device, x, host: device.wait(), "sync"),
        (lambda device, x, host: x + host, "host tensor"),
        (lambda device, x, host: x * torch.tensor(2.0), "host tensor"),
        (lambda device, x, host: move[(2,)](host, x, 1.0, 1, 1), "host tensor"),
        (lambda device, x, host: device.send(np.zeros(2)), "host tensor"),
    ],
)
def test_a_capture_refuses(device, work, message):
    x, host = floats(device, 1, 2), torch.ones(2)
    work(device, x, host)
    with fault(True, message):
        device.capture(lambda: work(device, x, host))


def test_a_graph_keeps_no_tensor_alive(device):
    tensors = [floats(device, 1)]
    replay = device.capture(lambda: tensors[0].add_(1))
    replay()
    assert tensors.pop().item() == 3  # the capture itself ran nothing
    with fault(True, "freed after its capture"):
        replay()


def test_fresh_buffers_and_a_graphs_scratch_hold_nan(device):
    x, results = floats(device, 1), []
    assert x.new_empty(3).isnan().all()
    device.capture(lambda: results.append(x + 1))()
    assert results[-1].isnan().all()


@pytest.mark.parametrize(
    ("in_place", "source_step", "target_step", "message"),
    [(True, 1, 1, None), (False, 1, 0, "race"), (True, 0, 1, "race"), (False, 2, 1, "out of bounds")],
)
def test_programs_may_not_race_or_stray(device, in_place, source_step, target_step, message):
    x = floats(device, 1, 2)
    with fault(message, message):
        move[(2,)](x, x if in_place else floats(device, 0, 0), 2.0, source_step, target_step)


@pytest.mark.parametrize("planted", [False, True])
def test_a_step_may_not_use_an_upload_before_its_event(device, monkeypatch, planted):
    if planted:
        monkeypatch.setattr(device, "wait", lambda: None)
    adapter = device.upload([torch.ones(4, dtype=torch.uint8)])
    with fault(planted, "before the event of the side stream"):
        adapter + 1


@pytest.mark.parametrize("planted", [False, True])
def test_an_adapter_may_not_be_freed_under_a_step(monkeypatch, planted):
    device = CheckingDevice()
    if planted:
        monkeypatch.setattr(device, "free_after_steps", lambda _: None)
    with fault(planted, "freed before the event of the steps' stream"), device.current():
        adapter = device.upload([torch.ones(4, dtype=torch.uint8)])
        follow[(1,)](device.send(np.array([adapter.data_ptr()])), device.send(np.zeros(1, np.uint8)))
        del adapter


@pytest.mark.parametrize("planted", [False, True])
@pytest.mark.parametrize("direction", ["send", "receive"])
def test_a_staging_buffer_may_not_be_touched_before_its_copys_event(device, monkeypatch, planted, direction):
    values = torch.arange(100, dtype=torch.uint8)
    on_device = device.send(values.numpy() * (direction == "receive"))
    monkeypatch.setattr(pinned, "SLOT_BYTES", 16)
    ring = pinned.StagingRing(device.pin(32), (lambda: lambda: None) if planted else device.record_event)
    with fault(planted, "the host uses memory before the event"):
        if direction == "send":
            ring.send(values, on_device)
        first, second = ring.receive(on_device), ring.receive(on_device + 1)  # each laps the ring
        assert second().equal(values + 1) and first().equal(values)
