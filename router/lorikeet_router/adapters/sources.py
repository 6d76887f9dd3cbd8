"""From an adapter's name to its files on disk, whichever source has them."""

import asyncio
from contextlib import ExitStack

from lorikeet_router.adapters.files import WEIGHTS, AdapterFiles
from lorikeet_router.adapters.hub import Hub, is_hub_id
from lorikeet_router.adapters.local import find_local
from lorikeet_router.adapters.once import Once
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.request import AdapterName, AdapterSource

_NOT_FOUND: dict[AdapterSource | None, str] = {
    None: "no adapter root (--adapter-root) has it, and it is not a hub id of the form org/name[@revision]",
    "local": "no adapter root (--adapter-root) has it",
    "hub": "it is not a hub id of the form org/name[@revision]",
}


class Sources:
    def __init__(self, config: SourceConfig) -> None:
        self._config = config
        self._downloads = Once(Hub(1 << 25).download, 4096)

    async def find(self, name: AdapterName, held: ExitStack | None = None) -> AdapterFiles:
        """Return the current version, if this caller may have it. Every request must ask.

        The files stay on disk until `held` is closed: a request passes the stack that ends with it, as its
        adapter may be loaded at any time until then. Raises AdapterError, which doesn't repeat the name.
        """
        source = name.source or self._config.default_source
        if source != "hub" and (files := await asyncio.to_thread(find_local, self._config.roots, name.id)):
            return files
        if source == "local" or not is_hub_id(name.id):
            raise AdapterNotFoundError(_NOT_FOUND[source])
        files = await self._downloads.get(name.id)
        if await asyncio.to_thread((files.folder / WEIGHTS).exists):
            return files
        self.doubt(name.id)
        return await self._downloads.get(name.id)

    def doubt(self, adapter_id: str) -> None:
        """Ask its source again the next time, as after a refusal that its owner may have repaired."""
        self._downloads.forget(adapter_id)
