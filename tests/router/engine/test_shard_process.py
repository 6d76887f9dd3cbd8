import errno
import tempfile
from pathlib import Path

import pytest

from lorikeet_proto.shard_pb2 import Settings
from lorikeet_router.engine import processes as shard_process
from lorikeet_router.engine.processes import start_shards
from lorikeet_router.errors import LaunchError


@pytest.mark.parametrize("name", ["plain", "long" * 20, "a%20b", "a#b", "a?b"])
def test_the_socket_is_private_and_avoids_a_temp_folder_that_grpc_cannot_use(monkeypatch, name):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        (temp := Path(parent, name)).mkdir()
        monkeypatch.setenv("TMPDIR", str(temp))
        with start_shards(Settings(shards=1)) as shards:
            folder = shards.socket_paths[0].parent
            assert folder.parent == (temp if name == "plain" else Path("/tmp"))
            assert folder.stat().st_mode & 0o777 == 0o700
        assert not folder.exists()


def test_a_full_disk_is_passed_over_and_named_if_there_is_no_other(monkeypatch):
    def write(path, data):
        if path.is_relative_to(full):
            raise OSError(errno.ENOSPC, "No space left on device")
        path.touch()

    with tempfile.TemporaryDirectory(dir="/tmp") as full:
        monkeypatch.setenv("TMPDIR", full)
        monkeypatch.setattr(Path, "write_bytes", write)
        with start_shards(Settings(shards=1)) as shards:
            assert not shards.socket_paths[0].is_relative_to(full)
        monkeypatch.setattr(shard_process, "_SPARE_TEMP_FOLDERS", (f"{full}/gone",))
        with pytest.raises(LaunchError, match=f"{full}: No space left.*{full}/gone: No such file"):
            shard_process.ShardProcesses(Settings(shards=1)).start()
        assert not list(Path(full).iterdir())
