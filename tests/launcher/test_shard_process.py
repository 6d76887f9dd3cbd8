import tempfile
from pathlib import Path

import pytest

from lorikeet.shard_process import start_shards
from lorikeet_proto.shard_pb2 import Settings


@pytest.mark.parametrize("name", ["plain", "long" * 20, "a%20b", "a#b", "a?b"])
def test_the_socket_is_private_and_avoids_a_temp_folder_that_grpc_cannot_use(monkeypatch, name):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        (temp := Path(parent, name)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        with start_shards(Settings(shards=1)) as shards:
            folder = shards.socket_paths[0].parent
            assert folder.parent == (temp if name == "plain" else Path("/tmp"))
            assert folder.stat().st_mode & 0o777 == 0o700
        assert not folder.exists()
