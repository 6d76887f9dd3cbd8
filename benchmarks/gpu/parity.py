"""Stage 1: the tests of the GPU back end.

pytest loads this module as a plugin, to pick them, and takes every function named `pytest_*` for a hook.
"""

import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu.requirements import is_installed

MOST_WORKERS = 16  # Each holds a CUDA context.
TOY_TESTS_PER_FILE = 2  # In test_graphs.py, those are graphs off and on.


def parity_arguments(toy: bool) -> list[str]:
    arguments = ["-m", "pytest", "tests/gpu", "tests/server", "-p", __name__, "-p", "no:cacheprovider"]
    arguments += ["-q", "--tb=short", "--color=no", "--durations=5", "--continue-on-collection-errors"]
    if toy:
        arguments.append(f"--tests-per-file={TOY_TESTS_PER_FILE}")
    else:
        arguments += ["-m", ""]  # also the tests that `make test` leaves to `make test-quantized`
    if is_installed("xdist"):  # Most of the time goes to Triton's compiler, on one core for each process.
        arguments += ["--numprocesses=logical", f"--maxprocesses={MOST_WORKERS}", "--dist=worksteal"]
    return arguments


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tests-per-file", type=int, default=sys.maxsize, help="run only each file's first N")


def pytest_configure() -> None:
    # A test that needs the native build must fail also where there is one.
    sys.modules["lorikeet_kernels._native"] = None  # type: ignore[assignment]


@pytest.hookimpl(tryfirst=True)  # before pytest reorders them by fixture
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    counts, chosen = Counter[Path](), []
    for item in filter(_uses_gpu_kernels, items):
        counts[item.path] += 1
        if counts[item.path] <= config.getoption("--tests-per-file"):
            chosen.append(item)
    items[:] = chosen


def _uses_gpu_kernels(item: pytest.Item) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.nodeid.startswith("tests/gpu/") or parameters.get("kernels") == "gpu"
