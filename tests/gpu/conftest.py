"""These tests run on a GPU if there is one, and under Triton's interpreter otherwise."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.kernel_rig import Rig
from tests.support.tiny_models import write_model

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # Triton is for Linux only


@pytest.fixture(autouse=True)
def seeded_and_serial():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def device():
    from lorikeet_kernels.gpu.device import Cuda, Interpreter

    return Cuda(0) if torch.cuda.is_available() else Interpreter()


@pytest.fixture
def checked(device):
    """The checking device, or else the GPU."""
    from tests.support.checking_device import CheckingDevice

    return device if torch.cuda.is_available() else CheckingDevice()


@pytest.fixture
def checked_shards(monkeypatch):
    """Shards that start without a GPU get the checking device."""
    from tests.support.checking_device import CheckingDevice

    monkeypatch.setattr("lorikeet_kernels.gpu.device.Interpreter", CheckingDevice)


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="module")
def native(device, dtype):
    from lorikeet_kernels.gpu.backend import GpuBackend

    rounding = 0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    return Rig(GpuBackend(dtype, device), GpuBackend(torch.float32, device), rounding, rounding)


@pytest.fixture(scope="module")
def reference(dtype):
    return Rig.reference(dtype)


@pytest.fixture(scope="session")
def phi3(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("phi3"), "phi3", sliding_window=20)
