import pytest
import torch

from tests.support.shard_rig import KERNELS
from tests.support.tiny_models import write_model


@pytest.fixture(autouse=True)
def serial():
    """Loading a model sets PyTorch's thread count, which must not reach other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=KERNELS)
def kernels(request):
    return request.param


@pytest.fixture(scope="session")
def phi3(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("phi3"), "phi3")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), "llama")
