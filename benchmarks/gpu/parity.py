"""The tests of the GPU back end: a few as a smoke test, and all for parity.

pytest loads this module as a plugin, to pick them, and takes every function named `pytest_*` for a hook.
"""

import sys

import pytest

from benchmarks.gpu.requirements import is_installed

MOST_WORKERS = 16  # Each holds a CUDA context.
# `make test` has run them all under the interpreter already.
TOY_TESTS = "test_a_sequence_may_begin_on_blocks_that_another_computed"
# A tiny model with adapters against PEFT: through graphs in float32, and in the type that is timed.
SMOKE_TESTS = [
    "tests/gpu/test_graphs.py::test_one_graph_serves_adapters_that_come_after_its_capture",
    "tests/gpu/test_graphs.py::test_16_bits_are_no_further_from_float32_than_transformers_own[bfloat16]",
]
_PYTEST = ["-m", "pytest", "-p", __name__, "-p", "no:cacheprovider", "-q", "--tb=short", "--color=no"]


def smoke_arguments(toy: bool) -> list[str]:
    return [*_PYTEST, *SMOKE_TESTS[: 1 if toy else None]]


def parity_arguments(toy: bool) -> list[str]:
    arguments = [*_PYTEST, "tests/gpu", "tests/server", "--durations=5", "--continue-on-collection-errors"]
    arguments += ["--ignore=tests/gpu/test_compiles.py"]  # They need no GPU.
    if toy:
        arguments += ["-k", TOY_TESTS]
    else:
        arguments += ["-m", ""]  # also the tests that `make test` leaves to `make test-quantized`
    if is_installed("xdist") and not toy:  # Triton's compiler takes most of the time, on one core a process.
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
