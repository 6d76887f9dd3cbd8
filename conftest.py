import os
import signal
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    if find_spec("triton"):
        from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

        # A third of the interpreter's time goes to checks whose result it ignores outside its debug mode.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
        # Each call of a helper patches Triton's language again, which is needed only once for each module.
        patching_call, patched = InterpretedFunction.__call__, set()

        def call_helper(helper, *args, **kwargs):
            call = helper.rewrite() if helper.fn.__module__ in patched else partial(patching_call, helper)
            patched.add(helper.fn.__module__)
            return call(*args, **kwargs)

        InterpretedFunction.__call__ = call_helper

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
