"""The process's surroundings: what the hub's client is told, and what --env reports."""

import logging
import os
import platform
from importlib.metadata import version

from lorikeet.config.gpus import describe_gpus
from lorikeet.config.settings import Settings

logger = logging.getLogger(__name__)


def configure_hub(settings: Settings) -> None:
    """Before huggingface_hub is imported, which is when it reads its variables."""
    if settings.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = str(settings.huggingface_hub_cache)
    # The client knows the first two itself.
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
