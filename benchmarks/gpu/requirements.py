"""What the check needs of its machine, and the versions that it finds there."""

import platform
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

# A package's name, and its module. What transformers and PEFT depend on comes with them.
NEEDED = {
    "torch": "torch",
    "triton": "triton",
    "numpy": "numpy",
    "grpcio": "grpc",
    "protobuf": "google.protobuf",
    "psutil": "psutil",
    "regex": "regex",
    "transformers": "transformers",
    "peft": "peft",
    "pytest": "pytest",
    "hypothesis": "hypothesis",
}
OPTIONAL = ["pytest-xdist", "flash-attn", "vllm"]


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # of its parent
        return False


def unmet_requirement(toy: bool) -> str | None:
    if sys.version_info < (3, 11):  # noqa: UP036  # No installer has checked it.
        return "The check needs Python 3.11 or later; name one, as in 'make gpu-check PYTHON=python3.12'."
    if missing := [name for name, module in NEEDED.items() if not is_installed(module)]:
        return f"The check needs packages that {sys.executable} lacks ({' '.join(missing)}); run 'make dev'."

    import numpy
    import torch
    import triton

    if not toy and not torch.cuda.is_available():
        return (
            f"torch {torch.__version__} finds no GPU; install its CUDA build and NVIDIA's driver, "
            "or try the check itself with 'make gpu-check TOY=1'."
        )
    if toy and _release(triton.__version__) < (3, 7) and _release(numpy.__version__) >= (2, 4):
        return "TOY=1 uses Triton's interpreter, which before Triton 3.7 needs: pip install 'numpy<2.4'"
    return None


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in [*NEEDED, *OPTIONAL]:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _release(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))
