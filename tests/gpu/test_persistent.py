"""Overlapping steps and the state that they keep, on the checking device if there is no GPU."""

import weakref

import numpy as np
import pytest
import torch

from lorikeet_kernels.gpu import backend, persistent, pinned
from lorikeet_kernels.gpu.graphs import graph_buckets
from lorikeet_kernels.interface import Chunk, DiskTable, LowRank, Update
from lorikeet_proto.shard_pb2 import Start, StepRequest, Work
from tests.support.shard_rig import (
    CLEARLY_WRONG,
    EVERY_TOKEN,
    FLOAT32_TOLERANCE,
    Generation,
    Request,
    Shard,
    sampling,
)
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter

pytestmark = pytest.mark.usefixtures("checked_shards")


def start(number, tokens, adapter=None, **parameters):
    chosen = sampling(top_n=EVERY_TOKEN, **parameters)
    return Start(sequence=number, tokens=tokens, prompt_length=len(tokens), sampling=chosen, adapter=adapter)


def work(number, position, count, *blocks, drafts=()):
    return Work(
        sequence=number, position=position, count=count, new_blocks=blocks, sample=True, drafts=drafts
    )


def test_steps_that_are_enqueued_before_any_is_read_match_peft(phi3, tmp_path):
    good, broken = write_adapter(tmp_path / "good", phi3), write_adapter(tmp_path / "broken", phi3)
    edit_json(broken / "adapter_config.json", lora_alpha=1e200)
    shard, prompts = Shard(phi3, "gpu", graph_sizes=[4], prefill_tokens=8), [prompt(15), prompt(3), prompt(5)]
    first = [start(0, prompts[0], shard.load(good)), start(1, prompts[1], shard.load(broken))]
    steps = [
        StepRequest(starts=first, work=[work(0, 0, 15, 7), work(1, 0, 3, 2)]),
        # The rows change places, and the failure of sequence 1 isn't known yet.
        StepRequest(starts=[start(2, prompts[2])], work=[work(0, 15, 1), work(1, 3, 1), work(2, 0, 5, 4)]),
        StepRequest(work=[work(0, 16, 1, 2), work(2, 5, 1)]),
        StepRequest(releases=[0], work=[work(2, 6, 1)]),
    ]
    device = shard.model.backend._device
    device.waits = 0
    responders = list(map(shard.runner.enqueue, steps))
    assert device.waits == 0  # the checking device counts each time that it is left with nothing to do
    answers = list(map(Generation, prompts))
    for respond in responders:
        for outcome in respond().outcomes:
            answers[outcome.sequence].outcomes.append(outcome)

    assert [len(answer.outcomes) for answer in answers] == [3, 2, 3]
    assert answers[0].distance(Judge(phi3, good)) < FLOAT32_TOLERANCE
    assert answers[0].distance(Judge(phi3)) > CLEARLY_WRONG
    assert "NaN" in answers[1].outcomes[0].error and "lost" in answers[1].error
    assert answers[2].distance(Judge(phi3)) < FLOAT32_TOLERANCE
    assert shard.model.backend.eager_fallbacks == 0

    number = shard.load(good)
    shard.step(StepRequest(starts=[start(3, [5], number)], work=[work(3, 0, 1, 9)]))
    unloaded = weakref.ref(shard._adapters.pop(number).packed)
    shard.step(StepRequest(releases=[3]))
    assert unloaded() is None


def test_drafts_are_replayed_and_penalties_see_tokens_that_were_fed_on_the_device(phi3):
    tokens, penalty = prompt(6), {"presence_penalty": -50}  # which repeats the first token
    (expected,) = Shard(phi3, "reference").generate([Request(tokens, sampling=penalty)], 5)
    shard = Shard(phi3, "gpu", graph_sizes=[4], prefill_tokens=8)
    steps = [
        StepRequest(starts=[start(0, tokens, **penalty)], work=[work(0, 0, 6, 3)]),
        StepRequest(work=[work(0, 6, 1)]),
        StepRequest(work=[work(0, 7, 1, drafts=expected.tokens[2:4])]),
    ]
    answer = Generation(tokens, [outcome for step in steps for outcome in shard.step(step).outcomes])
    assert answer.tokens == expected.tokens
    assert answer.distance(Judge(phi3)) < FLOAT32_TOLERANCE
    assert shard.model.backend.eager_fallbacks == 0


@pytest.mark.parametrize("sizes", [[], [2]], ids=["graphs off", "graphs on"])
def test_a_disk_table_is_read_only_for_a_steps_tokens_also_those_on_the_device(checked, sizes):
    values, asked = torch.randn(50, 6).bfloat16(), set()
    table = DiskTable(50, 6, lambda rows: asked.update(rows) or values[list(rows)])
    gpu = backend.GpuBackend(torch.float32, checked, sizes)
    step = gpu.compile(lambda ops: ops.keep_outputs(ops.scale(ops.look_up(table), 2)), None, 8)
    found = []
    for tokens, sampled in ([[3, 4], [5]], [0]), ([[~1], [~0]], [7, 9]), ([[6, 8], [~2]], [1, 2, 30]):
        with checked.current():
            rows = step([Chunk(each, 0, (), None, 1) for each in tokens], checked.send(np.array(sampled)))
            found.append(checked.receive(rows))
    assert torch.cat([read() for read in found]).equal(2 * values[[4, 5, 9, 7, 8, 30]].float())
    assert asked <= {0, 3, 4, 5, 6, 7, 8, 9, 30} and gpu.eager_fallbacks == 0


def test_only_new_blocks_are_sent_and_tables_survive_moving(checked, monkeypatch):
    monkeypatch.setattr(persistent, "_SPARE_BLOCKS", 2)
    monkeypatch.setattr(backend, "BLOCK_TABLE_LENGTH", 60)
    seen = []
    monkeypatch.setattr(backend.GpuOps, "__init__", lambda _, batch, *__, **___: seen.append(batch))
    rows = type("Rows", (), {"settled": lambda _: torch.zeros(1)})()
    step = backend.GpuBackend(torch.float32, checked).compile(lambda ops: rows)
    tables = [[1], [2, 3]]
    for block in range(4, 24):
        tables[block % 2].append(block)
        step([Chunk([0], 0, table, None, 1) for table in tables])
        for table, first in zip(tables, seen[-1].decodes[:, 3].tolist(), strict=True):
            assert seen[-1].block_table[first : first + len(table)].tolist() == table

    fresh, table, writes = persistent.BlockTables(checked, 9), [5, 6], ([], [])
    fresh.place(table, [], [])
    table.append(7)
    assert fresh.place(table, *writes) == 0 and writes == ([2], [7])


def test_a_synced_table_sends_only_the_rows_that_changed(checked, monkeypatch):
    send, sent = checked.send, []
    monkeypatch.setattr(
        checked, "send", lambda values, *into: sent.append(len(values)) or send(values, *into)
    )
    table = persistent.SyncedTable(checked)
    for column in ([1, 2, 3], [1, 2, 3], [1, 5, 3], [1, 5], [1, 5, 3, 4]):
        with checked.current():
            assert table.update(np.array(column)[:, None]).flatten().tolist() == column
    assert sent == [3, 1, 4]


def test_adapters_fill_the_arena_then_ordinary_memory_and_give_their_pages_back(checked, monkeypatch):
    monkeypatch.setattr(pinned, "PAGE_BYTES", 1024)
    gpu = backend.GpuBackend(torch.float32, checked)
    updates = {0: Update((LowRank(torch.randn(4, 100), {0: torch.randn(100, 4)}, 1.0),))}
    expected = gpu.pack_adapter(updates).data
    gpu.pin_host_memory(5000)
    held = [gpu.pack_adapter(updates) for _ in range(3)]
    assert [len(each.pages) for each in held] == [3, 1, 0]
    assert all(gpu.upload_adapter(each).data.cpu().equal(expected) for each in held)
    del held[0]
    assert len(gpu.pack_adapter(updates).pages) == 3


def test_every_mixed_step_has_a_bucket_that_pads_it_little():
    sizes = [bucket.rows for bucket in graph_buckets([1, 32], 8192) if not bucket.decode]
    assert max(sizes) >= 8192 + 32
    assert all(
        min(size for size in sizes if size >= rows) <= max(rows + 31, 1.125 * rows) for rows in range(2, 8225)
    )
    assert graph_buckets([], 8192) == []
