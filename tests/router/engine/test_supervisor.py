import asyncio
import errno
from unittest.mock import AsyncMock, Mock

import pytest

from lorikeet_proto.shard_pb2 import InfoResponse, Settings
from lorikeet_router.engine import processes as shard_process
from lorikeet_router.engine import supervisor
from lorikeet_router.engine.shard_client import ShardLostError
from lorikeet_router.errors import LaunchError


def test_a_process_that_cannot_be_made_is_a_failed_start_like_any_other(monkeypatch, tmp_path):
    spawn, sleep = Mock(side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")), AsyncMock()
    monkeypatch.setattr(shard_process, "_spawn", spawn)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    processes = shard_process.ShardProcesses(Settings(shards=1, model_folder=str(tmp_path)))
    restart = supervisor.Supervisor(processes, InfoResponse(), timeout=1).restart
    with pytest.raises(LaunchError, match=r"failed to start 5 times.*Cannot allocate memory"):
        asyncio.run(restart(ShardLostError("it hung")))
    assert [call.args[0] for call in sleep.call_args_list] == [0, 1, 2, 4, 8]
    processes.stop()
