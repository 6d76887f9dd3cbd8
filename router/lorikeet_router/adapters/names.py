"""The names that flags and vLLM's routes give to adapters. Any other id goes straight to the sources."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.sources import Sources
from lorikeet_router.config import NamedAdapter, SourceConfig
from lorikeet_router.request import AdapterName
from lorikeet_router.s3_address import S3Address


class Names:
    def __init__(self, config: SourceConfig, named: Sequence[NamedAdapter] = ()) -> None:
        self.given = {adapter.name: adapter for adapter in named}
        self._sources = Sources(config)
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
        return await self._sources.find(replace(named.target, token=name.token), held)

    def resolve(self, name: AdapterName) -> NamedAdapter:
        """What an id stands for, whether or not it is a given name."""
        return self.given.get(name.id) or NamedAdapter(name.id, replace(name, token=None))

    def doubt(self, adapter_id: str) -> None:
        self._sources.doubt(self.resolve(AdapterName(adapter_id)).target.id)
