"""A tiny Phi-3 through the whole back end, from the graphs' fixed buffers and without them."""

import pytest
import torch

from lorikeet_kernels.gpu import backend, graphs, segments
from lorikeet_proto.shard_pb2 import StepRequest
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, prompt, write_adapter, write_model

OPTIONS = [
    {"r": 1},
    {"r": 70, "target_modules": ["qkv_proj", "down_proj"]},
    {"r": 8, "target_modules": ["o_proj", "gate_up_proj"], "layers_to_transform": [1]},
]


@pytest.fixture(scope="module")
def adapters(phi3, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), phi3, **options) for options in OPTIONS]


@pytest.fixture
def replays(monkeypatch):
    """For each step, whether a graph ran it."""
    replay, seen = graphs.Graphs.replay, []

    def watched(self, *arguments):
        logits = replay(self, *arguments)
        seen.append(logits is not None)
        return logits

    monkeypatch.setattr(graphs.Graphs, "replay", watched)
    return seen


def check(shard, phi3, adapters, new_tokens=3, chunk=None):
    requests = [Request(prompt(15 + 4 * index, index), adapter) for index, adapter in enumerate(adapters)]
    for adapter, answer in zip(adapters, shard.generate(requests, new_tokens, chunk), strict=True):
        assert answer.distance(Judge(phi3, adapter)) < FLOAT32_TOLERANCE
        assert adapter is None or answer.distance(Judge(phi3)) > CLEARLY_WRONG


@pytest.mark.usefixtures("checked_shards")
@pytest.mark.parametrize("sizes", [[], [8]], ids=["graphs off", "graphs on"])
def test_mixed_adapters_match_peft(phi3, adapters, replays, sizes):
    shard = Shard(phi3, "gpu", warm_up=bool(sizes), graph_sizes=sizes, prefill_tokens=8)
    replays.clear()
    check(shard, phi3, [adapters[0], None, adapters[1], adapters[2], adapters[0]], 2, chunk=6)
    assert replays == [True] * 7 * len(sizes)
    assert shard.model.backend.eager_fallbacks == 0


@pytest.mark.usefixtures("checked_shards")
def test_one_graph_serves_adapters_that_come_after_its_capture(phi3, adapters, replays):
    shard = Shard(phi3, "gpu", graph_sizes=[2], prefill_tokens=40)
    for mix in ([None], adapters[:2], adapters[2:], [None, None]):
        check(shard, phi3, mix, new_tokens=2)
    assert replays == [True] * 8


@pytest.mark.parametrize(
    ("module", "limits", "rows", "captures"),
    [
        (None, {}, 3, False),
        (segments, {"RANK_PER_ROW": 16, "RANK_PER_SEQUENCE": 16}, 2, False),
        (segments, {"RANK_PER_ROW": 16, "RANK_PER_SEQUENCE": 16}, 2, True),
        (backend, {"BLOCK_TABLE_LENGTH": 100}, 2, False),
    ],
    ids=["sequences", "ranks", "ranks at captured sites", "blocks"],
)
def test_a_step_that_outgrows_the_buffers_runs_eagerly_and_is_counted(
    phi3, adapters, replays, monkeypatch, request, module, limits, rows, captures
):
    if captures:
        request.getfixturevalue("checked_shards")
    for limit, value in limits.items():
        monkeypatch.setattr(module, limit, value)
    shard = Shard(phi3, "gpu", graph_sizes=[2], prefill_tokens=40)  # a larger graph would hold these ranks
    check(shard, phi3, adapters[:rows], new_tokens=2)
    assert not any(replays)
    assert shard.step(StepRequest()).eager_fallbacks == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_no_further_from_float32_than_transformers_own(tmp_path, dtype):
    # Weights in float32 would be rounded alike on both sides, and that error would hide the arithmetic's.
    narrow = getattr(torch, dtype)
    base = write_model(tmp_path / "base", sliding_window=20, stored_as=narrow)
    adapters = [write_adapter(tmp_path / str(each["r"]), base, stored_as=narrow, **each) for each in OPTIONS]
    # The errors of one sequence's tokens go together, so the mean needs many sequences and few tokens.
    requests = [Request(prompt(30, index), adapter) for index, adapter in enumerate(2 * [None, *adapters])]
    ours = theirs = 0
    for request, answer in zip(requests, Shard(base, "gpu", dtype=dtype).generate(requests, 3), strict=True):
        tokens = request.prompt + answer.tokens[:-1]
        exact, rival = (
            Judge(base, request.adapter, each).logprobs(tokens)[29:] for each in (torch.float32, narrow)
        )
        ours += (answer.logprobs - exact).abs().mean()
        theirs += (rival - exact).abs().mean()
    assert 0 < ours <= theirs
