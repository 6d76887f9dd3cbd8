"""--download-only for the adapters that flags name, so that a later start needs no network."""

import asyncio
from dataclasses import replace

from lorikeet.config.named_adapters import named_adapters
from lorikeet.config.settings import Settings
from lorikeet.config.source_config import source_config
from lorikeet_router.adapters.names import Names
from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.storage.transfer import waiting_out_rate_limits


def download_adapters(settings: Settings) -> None:
    adapters = named_adapters(settings)

    async def download() -> None:
        names = Names(source_config(settings), adapters)
        for named in adapters:
            try:
                await names.find(replace(named.target, id=named.name))
            except AdapterError as error:
                raise LaunchError(f"can't download adapter {named.name!r}: {error}") from error

    with waiting_out_rate_limits():
        asyncio.run(download())
