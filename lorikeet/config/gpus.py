"""The machine's GPUs, as far as they can be known without torch."""

import subprocess
from collections.abc import Mapping
from itertools import takewhile

_DRIVER_SECONDS = 20


def listed_gpus(environment: Mapping[str, str]) -> int | None:
    """How many the variables name. None if they leave it to the driver."""
    text = environment.get("CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES", "all"))
    # Some container runtimes hand a GPU in by other means, and then write "void".
    if text in ("all", "void"):
        return None
    # CUDA reads the list up to the first entry that is no device, such as -1.
    names = (name.strip() for name in text.split(","))
    return len(list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names)))


def count_gpus(environment: Mapping[str, str]) -> int:
    listed = listed_gpus(environment)
    return len(describe_gpus()) if listed is None else listed


def describe_gpus() -> list[str]:
    """A line for each, and none without a working driver."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=_DRIVER_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
