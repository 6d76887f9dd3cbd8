import gc
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

# The tests' products are small and their processes many, so torch's and numpy's threads would only spin while
# they wait for each other. Both read this on import, here and in each process that a test starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(10_000)  # at the default of 700, collecting takes a tenth of the time

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    if find_spec("triton"):
        import tests.support.fast_interpreter  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="a folder of real configs, tokenizers and adapter configs")
    parser.addoption("--real-phi", action="store_true", help="download and test Phi-3-mini-128k (8 GB)")


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.nodeid.startswith("tests/gpu/") or parameters.get("kernels") == "gpu":
            item.add_marker("triton")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def corpus(request):
    folder = request.config.getoption("--corpus")
    if folder is None:
        pytest.skip("needs --corpus")
    assert folder.is_dir(), f"--corpus {folder} is not a folder"
    return folder.resolve()


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and the tests that press it would then hang."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
