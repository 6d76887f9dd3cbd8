"""Compiles, for real GPUs, every kernel variant that the parity tests launch. It needs no GPU.

As a pytest plugin, this module records the tests' launches in FOLDER, so the list of variants can't drift
from the tests. As a program, it compiles them with whichever Triton is on the path:

    pytest -p tests.gpu.compile_variants --record-launches=FOLDER ...
    python -m tests.gpu.compile_variants FOLDER ARCH...
"""

import os
import pickle
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import pytest

# The most shared memory that a program may have.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def pytest_addoption(parser):
    parser.addoption("--record-launches", type=Path, help="a folder for the launches of the GPU's kernels")


@pytest.fixture(autouse=True, scope="session")
def recorded_launches(request):
    # Triton must not be imported before conftest.py has chosen its interpreter.
    from triton.runtime.jit import KernelInterface

    from tests.support.gpu_compiler import Launch

    launches, with_grid = set(), KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*args, **options):
            if kernel.fn.__module__.startswith("lorikeet_kernels."):  # and no test's planted fault
                launches.add(Launch.of(kernel, args, options))
            return with_grid(kernel, grid)(*args, **options)

        return launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", recording)
        yield
    folder = request.config.getoption("--record-launches")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{os.getpid()}.pickle").write_bytes(pickle.dumps(launches))


def main(folder, *archs):
    os.environ |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    import triton

    launches = set().union(*(pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.pickle")))
    variants = dict(sorted({launch.variant(): launch for launch in launches}.items()))
    if not variants:
        sys.exit(f"{folder} has no launches; run 'make test-triton' first.")
    print(
        f"Triton {triton.__version__}: {dict(Counter(each.kernel for each in variants.values()))}", flush=True
    )
    failures = 0
    for arch in map(int, archs):
        began = time.monotonic()
        for variant, launch in variants.items():
            try:
                shared = launch.build(arch).metadata.shared
                assert shared <= SHARED_BYTES[arch], f"it needs {shared} bytes of shared memory"
            except Exception:
                failures += 1
                print(f"FAILED for sm_{arch}: {variant}\n{traceback.format_exc(limit=-1)}", flush=True)
        print(f"sm_{arch}: {len(variants)} variants in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"{failures} failed" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
