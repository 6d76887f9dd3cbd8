"""What `LLM` and `run-batch` share. Both open no port, and know all their requests in advance."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import fields
from typing import TypeVar

from lorikeet.config.settings import Settings
from lorikeet_router.config import AuthConfig, CorsConfig, NetworkConfig, RuntimeConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.utils.concurrency import gather

logger = logging.getLogger(__name__)

T = TypeVar("T")


def check_offline(settings: Settings) -> None:
    """Refuse or warn of the settings that need a server."""
    if len(settings.models) > 1:
        raise LaunchError("only a server runs several models; give a --config with one")
    names = [each.name for section in (NetworkConfig, AuthConfig, CorsConfig) for each in fields(section)]
    names.remove("payload_limit")  # it limits a batch file's lines
    for name in (*names, "prometheus_port", "download_only"):
        if getattr(settings, name) != getattr(Settings, name):
            logger.warning("--%s has no effect: no server is started", name.replace("_", "-"))


def requests_at_once(config: RuntimeConfig) -> int:
    """A full batch, and as many requests again that are tokenised and have their adapters on disk."""
    return 2 * config.limits.max_batch_size


async def for_each(run: Callable[[T], Awaitable[None]], items: Iterable[T], at_once: int) -> None:
    """Start the items in order, reading each only when its turn comes. A failure cancels the rest."""
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await run(item)
            await asyncio.sleep(0)  # `run` may never wait, and a cancellation has to get through

    await gather([work() for _ in range(at_once)])
