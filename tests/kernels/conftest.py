import pytest
import torch

from lorikeet_kernels.cpu.backend import CpuBackend, variants
from lorikeet_kernels.reference import ReferenceBackend
from tests.support.kernel_rig import Rig

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@pytest.fixture(autouse=True)
def seeded_and_serial():
    """PyTorch's threads only slow down products this small, and they spin against the kernels' own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=variants())
def variant(request):
    return request.param


@pytest.fixture(scope="module", params=DTYPES)
def dtype(request):
    return DTYPES[request.param]


@pytest.fixture(scope="module")
def native(variant, dtype):
    return Rig.native(variant, dtype)


@pytest.fixture(scope="module")
def reference(dtype):
    return Rig.reference(dtype)


@pytest.fixture(scope="module", params=["reference", *variants()])
def sampler(request):
    if request.param == "reference":
        return ReferenceBackend(torch.float32)
    return CpuBackend(torch.float32, 2, request.param)
