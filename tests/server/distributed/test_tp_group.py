import os
from unittest import mock

import pytest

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
