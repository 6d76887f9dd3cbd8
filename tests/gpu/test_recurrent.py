"""The convolution and the gated delta rule against the reference, on the checking device and in graphs."""

import pytest
import torch

from lorikeet_kernels.gpu.backend import GpuBackend
from tests.support.recurrent_cases import MIXED, ConvolutionCase, DeltaCase, piece


@pytest.fixture(scope="module")
def dtype():
    return torch.float32  # the rig's rows are float32 whatever the model's type


@pytest.mark.parametrize("case", [(130, 4, False, True), (7, 16, True, False)], ids=str)
def test_convolution(native, reference, case):
    ConvolutionCase(*case).check(native, reference)


def test_delta_rule(native, reference):
    DeltaCase(key_heads=1, heads=2, key_size=12, value_size=18).check(native, reference)


@pytest.mark.parametrize("make", [ConvolutionCase, lambda: DeltaCase(heads=1)], ids=["conv", "delta"])
def test_a_graph_takes_its_slots_from_each_step_and_its_padding_touches_none(checked, reference, make):
    case, backend = make(), GpuBackend(torch.float32, checked, graph_sizes=[4])
    steps = [MIXED[0], [piece([21], 1, 8, [(1, 8)]), piece([22], 19, 3, [(1, 4)])], [piece([23], 20, 4)]]
    steps.append([piece([24], 2, 0), piece([25], 2, 8)])
    (state,), tables = backend.make_states([case.shape], 9), list(map(backend.pack, case.inputs))
    forward = case.forward(backend.pack_vector, state)
    step = backend.compile(lambda ops: ops.keep_outputs(forward(ops, *map(ops.embed, tables))), None, 20)
    found = []
    for chunks in steps:
        rows = step([chunk._replace(outputs=1) for chunk in chunks])
        backend.wait()
        found.append(rows.to("cpu", copy=True))
    assert backend.eager_fallbacks == 0
    torch.testing.assert_close(torch.cat(found), case.run(reference, steps)[18:])
