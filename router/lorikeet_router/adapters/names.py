"""The names that flags and vLLM's routes give to adapters. Any other id goes straight to the sources."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.sources import Sources
from lorikeet_router.config import NamedAdapter, SourceConfig
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.request import AdapterName, AdapterSource
from lorikeet_router.s3_address import S3Address


class Names:
    def __init__(self, config: SourceConfig, named: Sequence[NamedAdapter] = ()) -> None:
        self.given = {adapter.name: adapter for adapter in named}
        self._sources = Sources(config)
        self._root_source: AdapterSource = "local" if "local" in config.allowed else "s3"
        # No request reaches these folders but by their names.
        roots = tuple(adapter.folder for adapter in named if isinstance(adapter.folder, Path))
        buckets = tuple(adapter.folder for adapter in named if isinstance(adapter.folder, S3Address))
        own = replace(config, roots=roots, buckets=buckets, allowed=("local", "s3"), default_source="local")
        self._own_folders = Sources(own) if roots or buckets else self._sources

    async def find(self, name: AdapterName, held: ExitStack | None = None) -> AdapterFiles:
        if (named := self.given.get(name.id)) is None:
            return await self._sources.find(name, held)
        if named.folder is not None:
            return await self._own_folders.find(AdapterName(str(named.folder)), held)
        if named.published:
            return replace(await self._sources.find(named.target, held), private=False)
        if named.target.id == name.id and name.source:  # an id that was loaded still means what it meant
            return await self._sources.find(name, held)
        return await self._sources.find(replace(named.target, token=name.token), held)

    def resolve(self, name: AdapterName) -> NamedAdapter:
        """What an id stands for, whether or not it is a given name."""
        return self.given.get(name.id) or NamedAdapter(name.id, replace(name, token=None))

    async def is_in_a_root(self, adapter_id: str) -> bool:
        """Also if it is broken just now, or a root can't be asked."""
        try:
            await self._sources.find(AdapterName(adapter_id, self._root_source))
        except AdapterError as error:
            return not isinstance(error, AdapterNotFoundError)
        return True

    async def is_default_source(self, name: AdapterName) -> bool:
        """Whether a request that names no source gets the same files."""
        with suppress(AdapterNotFoundError):
            usual = await self.find(replace(name, source=None))
            return usual.folder == (await self.find(name)).folder
        return False

    def doubt(self, adapter_id: str) -> None:
        named = self.resolve(AdapterName(adapter_id))
        if named.folder is not None:
            self._own_folders.doubt(str(named.folder))
        else:
            self._sources.doubt(named.target.id)
