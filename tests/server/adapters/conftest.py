import shutil

import pytest

from tests.support.shard_rig import Shard
from tests.support.tiny_models import write_adapter


@pytest.fixture(scope="session")
def ordinary_adapter(llama, tmp_path_factory):
    """Rank 4 and alpha 8, on every block."""
    targets = ["q_proj", "v_proj", "down_proj"]
    return write_adapter(tmp_path_factory.mktemp("ordinary"), llama, target_modules=targets)


@pytest.fixture
def folder(ordinary_adapter, tmp_path):
    """A copy to change."""
    return shutil.copytree(ordinary_adapter, tmp_path / "adapter")


@pytest.fixture
def shard(llama):
    return Shard(llama)
