"""Stage 1: the tests of the GPU back end.

pytest loads this module as a plugin, to pick them, and takes every function named `pytest_*` for a hook.
"""

import sys

import pytest

from benchmarks.gpu.requirements import is_installed

MOST_WORKERS = 16  # Each holds a CUDA context.
# `make test` has run them all under the interpreter already.
TOY_TESTS = "test_mixed_adapters_match_peft or test_bad_work_fails_alone"


def parity_arguments(toy: bool) -> list[str]:
    arguments = ["-m", "pytest", "tests/gpu", "tests/server", "-p", __name__, "-p", "no:cacheprovider"]
    arguments += ["-q", "--tb=short", "--color=no", "--durations=5", "--continue-on-collection-errors"]
    if toy:
        arguments += ["-k", TOY_TESTS]
    else:
        arguments += ["-m", ""]  # also the tests that `make test` leaves to `make test-quantized`
    if is_installed("xdist"):  # Most of the time goes to Triton's compiler, on one core for each process.
        arguments += ["--numprocesses=logical", f"--maxprocesses={MOST_WORKERS}", "--dist=worksteal"]
    return arguments


def pytest_configure() -> None:
    # A test that needs the native build must fail also where there is one.
    sys.modules["lorikeet_kernels._native"] = None  # type: ignore[assignment]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_uses_gpu_kernels, items)


def _uses_gpu_kernels(item: pytest.Item) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.nodeid.startswith("tests/gpu/") or parameters.get("kernels") == "gpu"
