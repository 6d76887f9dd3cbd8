"""Reads the tenants file again while the server runs, so that keys rotate without a restart."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorikeet_router.auth.tenants import Tenant, read_tenants
from lorikeet_router.config import AuthConfig

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class TenantsWatcher:
    """Applies the tenants file when it changes or on request. A broken file leaves the keys as they are."""

    def __init__(self, config: AuthConfig, apply: Callable[[AuthConfig], None]) -> None:
        self._config = config
        self._apply = apply
        self._requested = asyncio.Event()

    def request_reload(self) -> None:
        if self._config.tenants_file is None:
            logger.info("SIGHUP is ignored: it reloads --tenant-keys, and there is no such file")
        self._requested.set()

    async def run(self) -> None:
        if (path := self._config.tenants_file) is None:
            return
        thread = ThreadPoolExecutor(1, "tenants")  # a stalled volume then holds up nothing else
        last: tuple[Tenant, ...] | str = self._config.tenant_keys
        handled = last
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), POLL_SECONDS)
            requested = self._requested.is_set()
            self._requested.clear()
            found = await asyncio.get_running_loop().run_in_executor(thread, self._read, path)
            # A change counts once two reads agree, because a half-written file can be valid too.
            if requested or found == last != handled:
                handled = found
                if isinstance(found, str):
                    logger.error("The tenants keep their keys, because %s", found)
                else:
                    self._apply(replace(self._config, tenant_keys=found))
                    logger.info("Reloaded %s, which has %d tenants", path, len(found))
            last = found

    def _read(self, path: Path) -> tuple[Tenant, ...] | str:
        """Return the tenants, or why the file can't be used."""
        try:
            tenants = read_tenants(path)
        except ValueError as error:
            return str(error)
        for tenant in tenants:
            if not {*self._config.api_key, *self._config.admin_key}.isdisjoint(tenant.keys):
                return f"the tenant {tenant.name} has one of the server's own keys; give it another"
        return tenants
