import os
from unittest import mock

import pytest
import torch

from lorikeet_kernels.interface import Chunk
from lorikeet_server.distributed import tp_group
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec


@pytest.mark.parametrize(("asked", "chosen"), [({}, "0"), ({"NCCL_GRAPH_REGISTER": "1"}, "1")])
def test_nccl_registers_no_buffer_of_a_graph_unless_asked(phi3, tmp_path, monkeypatch, asked, chosen):
    at_start = {}
    monkeypatch.setattr(
        tp_group.distributed, "init_process_group", lambda *_, **__: at_start.update(os.environ)
    )
    with mock.patch.dict(os.environ, asked, clear=True):
        tp_group.TpGroup(Partition(read_spec(phi3), 0, 2), "cuda", tmp_path)
    assert at_start["NCCL_GRAPH_REGISTER"] == chosen


@pytest.mark.parametrize("rank", [0, 1])
def test_tokens_that_stay_on_the_device_get_the_same_rows_as_those_from_the_host(
    phi3, tmp_path, monkeypatch, rank
):
    monkeypatch.setattr(tp_group.distributed, "init_process_group", lambda *_, **__: None)
    partition = Partition(read_spec(phi3), rank, 2)
    with mock.patch.dict(os.environ):
        forward = tp_group.TpGroup(partition, "cpu", tmp_path).with_local_tokens(lambda *inputs: inputs)
    ids = list(range(partition.spec.vocab_size))
    (chunk,), sampled = forward([Chunk([*ids, ~3], 0, (), None, 1)], torch.tensor(ids))
    assert chunk.tokens == [*sampled.tolist(), ~3]
    assert chunk.tokens[:-1] != ids
