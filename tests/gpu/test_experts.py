import pytest
import torch

from lorikeet_kernels.gpu import segments
from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.kernels.routing import group
from tests.support.expert_cases import FAMILIES, UP, Mixture
from tests.support.kernel_rig import Rig, assert_same_bits, assert_within, chunk, update

SMALL = {"experts": 3, "hidden": 80, "inner": 48}


def rigs(device, dtype, **options):
    rounding = 0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    backends = GpuBackend(dtype, device, **options), GpuBackend(torch.float32, device)
    return Rig(*backends, rounding, rounding), Rig.reference(dtype)


def mixed_segments(mixture):
    fused, separate, uneven = mixture.adapters()
    return [(1, fused), (1, separate), (2, None), (mixture.rows - 4, uneven)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_adapters_in_each_layout(device, family):
    mixture = Mixture(8, **SMALL | {"experts": 4}, **FAMILIES[family])
    mixture.logits = (4 * mixture.logits).round() / 4  # with ties
    mixture.check(*rigs(device, torch.float32), mixed_segments(mixture))


@pytest.mark.parametrize(
    ("weights", "dtype", "rows"),
    [
        ("floats", torch.bfloat16, 100),
        ("int8", torch.bfloat16, 8),
        ("int4", torch.float16, 8),
        ("mxfp4", torch.bfloat16, 30),
    ],
)
def test_each_format_of_weights(device, weights, dtype, rows):
    """Both the first and the last have tall tiles."""
    mixture = Mixture(rows, experts=3, hidden=96, inner=32, weights=weights, biased=True)
    rounding = 1 / 254 if weights.startswith("int") else 0  # of the inputs, on either side
    mixture.check(*rigs(device, dtype), mixed_segments(mixture), rounding=rounding)


@pytest.mark.parametrize(("choices", "experts"), [(2, 9), (40, 5), (2100, 3)])
def test_tiles_hold_each_choice_once_and_in_order(device, choices, experts):
    chosen = (torch.rand(choices // 2, 2) ** 3 * experts).int()
    groups = group(chosen.to(device.torch_device), experts, 16)
    order = groups.order.tolist()
    tiled = [
        (expert, each)
        for expert, first, rows, _ in groups.tiles.tolist()
        for each in order[first : first + rows]
    ]
    assert tiled == sorted((expert, each) for each, expert in enumerate(chosen.flatten().tolist()))
    assert groups.tiles[:, 2].max() <= 16


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_adapter_or_logit_spoils_only_its_own_row(device):
    native, mixture = rigs(device, torch.float32)[0], Mixture(4, **SMALL)
    clean, term = mixture.run(native, [(4, None)]), mixture.term(UP, 2, (0,))
    term.b[0].fill_(torch.inf)
    mixture.logits[1, 2] = torch.nan
    mixed = mixture.run(native, [(1, {UP: update(term)}), (3, None)])
    assert mixed[:2].isnan().all()
    assert_same_bits(mixed[2:], clean[2:])


def test_one_graph_serves_any_routing_and_adapters(checked, monkeypatch):
    monkeypatch.setattr(segments, "EXPERT_RANK", 16)
    (native, reference), mixture = rigs(checked, torch.float32, graph_sizes=[3]), Mixture(5, **SMALL)
    fused, too_high, uneven = mixture.adapters()
    step, expected = mixture.compile(native), mixture.compile(reference)
    for rows, adapters, fallbacks in [
        ((0, 1, 2), (fused, None, uneven), 0),
        ((3, 4), (uneven, fused), 0),
        ((0,), (too_high,), 1),
    ]:
        ours, theirs = (
            [
                chunk([row], adapter=each and rig.adapter(each), outputs=1)
                for row, each in zip(rows, adapters, strict=True)
            ]
            for rig in (native, reference)
        )
        assert_within(step(ours), expected(theirs), 1e-4)
        assert native.backend.eager_fallbacks == fallbacks
