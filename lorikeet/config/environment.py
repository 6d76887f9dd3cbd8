"""The process's environment: the hub client's variables, the visible GPUs, and the report of --env."""

import logging
import os
import platform
import subprocess
from collections.abc import Mapping
from importlib.metadata import version
from itertools import takewhile

from lorikeet.config.settings import Settings

logger = logging.getLogger(__name__)

_DRIVER_SECONDS = 20


def configure_hub(settings: Settings) -> None:
    """Set the hub client's variables. Call this before importing huggingface_hub, which reads them then."""
    if settings.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = str(settings.huggingface_hub_cache)
    # The client reads the first two itself, and TGI also reads the third.
    names = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")
    if token := next(filter(None, map(os.environ.get, names)), None):
        os.environ["HF_TOKEN"] = token
    if settings.json_output:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def log_environment(settings: Settings) -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("lorikeet", "torch", "huggingface_hub"))
    logger.info("Versions: %s, Python %s, %s", packages, platform.python_version(), platform.platform())
    logger.info("GPUs: %s", "; ".join(describe_gpus()) or "nvidia-smi finds none")
    logger.info("%r", settings)


def listed_gpus(environment: Mapping[str, str]) -> int | None:
    """How many GPUs the variables make visible, or None if they don't restrict them."""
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
    """One line from nvidia-smi for each GPU, and none without a working driver."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=_DRIVER_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
