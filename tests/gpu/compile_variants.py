"""Compiles, for real GPUs, the kernel variants that the parity tests launch. It needs no GPU.

As a pytest plugin, this module records the tests' launches in FOLDER, so the list of variants can't drift
from the tests. As a program, it compiles them with whichever Triton is on the path:

    pytest -p tests.gpu.compile_variants --record-launches=FOLDER ...
    python -m tests.gpu.compile_variants FOLDER --all ARCH... --some ARCH...
"""

import argparse
import os
import pickle
import re
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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

    from lorikeet_kernels.gpu.cross_compile import Launch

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


def representatives(variants):
    """A few variants in which each argument of each kernel still has each of its forms, with each type.

    A variant is Triton's key: the kernel, a pair in brackets for each argument, and the options in braces.
    The first argument is a tensor, which has the model's type in most kernels.
    """

    def traits(variant):
        arguments = re.findall(r"\(.*?\)|{.*}", variant)
        return {(variant.split()[0], arguments[0].split(",")[0], *each) for each in enumerate(arguments)}

    missing, chosen = {variant: traits(variant) for variant in variants}, []
    while covered := missing[best := max(missing, key=lambda variant: len(missing[variant]))]:
        chosen.append(best)
        missing = {variant: own - covered for variant, own in missing.items()}
    return chosen


def failure(launch, arch):
    try:
        shared = launch.build(arch).metadata.shared
        assert shared <= SHARED_BYTES[arch], f"it needs {shared} bytes of shared memory"
    except Exception:
        return traceback.format_exc(limit=-1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", type=int, nargs="+", default=[], help="targets for every variant")
    parser.add_argument("--some", type=int, nargs="+", default=[], help="targets for the representatives")
    args = parser.parse_args()
    os.environ |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    import triton

    launches = set().union(*(pickle.loads(file.read_bytes()) for file in args.folder.glob("*.pickle")))
    variants = dict(sorted({launch.variant(): launch for launch in launches}.items()))
    if not variants:
        sys.exit(f"{args.folder} has no launches; run 'make test-triton' first.")
    print(
        f"Triton {triton.__version__}: {dict(Counter(each.kernel for each in variants.values()))}", flush=True
    )
    targets = dict.fromkeys(args.some, representatives(variants)) | dict.fromkeys(args.all, variants)
    failures = 0
    with ProcessPoolExecutor(min(4, os.cpu_count())) as pool:
        for arch, chosen in targets.items():
            began = time.monotonic()
            errors = pool.map(partial(failure, arch=arch), map(variants.get, chosen))
            for variant, error in zip(chosen, errors, strict=True):
                if error:
                    failures += 1
                    print(f"FAILED for sm_{arch}: {variant}\n{error}", flush=True)
            print(f"sm_{arch}: {len(chosen)} variants in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"{failures} failed" if failures else 0)


if __name__ == "__main__":
    main()
