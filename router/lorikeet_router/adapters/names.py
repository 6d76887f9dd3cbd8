"""The names that flags and vLLM's routes give to adapters. Any other id goes straight to the sources."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.config import NamedAdapter, SourceConfig
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage.files import AdapterFiles, AdapterSource
from lorikeet_router.storage.location import MissingError, NoWeightsError

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Kept:
    """A name's last good version, which stays in the disk cache until `release` is called."""

    files: AdapterFiles
    release: Callable[[], None]
    reloading: bool = False
    refused: set[str] = field(default_factory=set)  # the versions at which a load has failed
    source_is_broken: bool = False  # the folder has vanished, or a load has failed on it


class Names:
    def __init__(
        self,
        config: SourceConfig,
        named: Sequence[NamedAdapter] = (),
        is_resident: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        self.given = {adapter.name: adapter for adapter in named}
        self.sources = Resolver(config, is_resident)
        self._from_flags = dict(self.given)
        self._kept: dict[str, _Kept] = {}
        self._roots = config.roots
        self._root_source: AdapterSource = "local" if "local" in config.allowed else "s3"

    async def find(self, name: AdapterName, held: ExitStack | None = None) -> AdapterFiles:
        """Return the files that a request gets for an id or a name."""
        if (named := self.named(name)) is None:
            return await self.sources.find(name, held)
        if (kept := self._kept.get(name.id)) is None:
            return await self.find_target(named, name.token, held)
        if held is not None:
            held.callback(self.sources.keep(kept.files))
        if (source := kept.files.source) != "hub":
            # A pruned "run/checkpoint-2" must not become the hub's repository of that name.
            named = replace(named, target=replace(named.target, source=named.target.source or source))
        try:
            files = await self.find_target(named, name.token, held)
        except AdapterError as error:
            is_pruned = isinstance(error, MissingError | NoWeightsError)
            if source == "hub" or not (is_pruned or kept.source_is_broken):
                raise  # on the hub, "not found" is also how an owner closes an adapter
            if not kept.source_is_broken:
                logger.warning(
                    "The files of %r are gone; it stays at version %s", name.id, kept.files.version
                )
            kept.source_is_broken = True
            return kept.files
        if kept.reloading or files.version in kept.refused:
            return replace(kept.files, private=files.private)
        return files

    async def find_target(
        self, named: NamedAdapter, token: str | None, held: ExitStack | None, *, fresh: bool = False
    ) -> AdapterFiles:
        """Ask the source that a name points to. `fresh` takes what it has at this moment."""
        if named.folder is not None:
            return await self.sources.find_folder(named.folder, held, fresh=fresh)
        if named.published:
            return replace(await self.sources.find(named.target, held, fresh=fresh), private=False)
        return await self.sources.find(replace(named.target, token=token), held, fresh=fresh)

    def named(self, name: AdapterName) -> NamedAdapter | None:
        """Return the given name that a request means, if any."""
        named, kept = self.given.get(name.id), self.kept_files(name.id)
        is_plain_id = named and named.target.id == name.id and named.folder is None and not named.published
        # An id that was only loaded keeps its meaning in the other sources.
        return None if is_plain_id and name.source not in (None, kept and kept.source) else named

    def resolve(self, name: str, path: AdapterName) -> NamedAdapter:
        """Return what a name would stand for after a load of this `lora_path`."""
        if self.is_flags_folder(name, path):
            return self._from_flags[name]
        return replace(self.named(path) or NamedAdapter(name, replace(path, token=None)), name=name)

    def is_flags_folder(self, name: str, path: AdapterName) -> bool:
        """Whether a flag gave this folder the name. A load may then name it, though no root holds it."""
        if (flag := self._from_flags.get(name)) is None or flag.folder is None:
            return False
        return path.id.rstrip("/") in (flag.target.id.rstrip("/"), str(flag.folder))

    def keep(self, named: NamedAdapter, files: AdapterFiles) -> None:
        """Give the name, and keep these files for it. The caller must still hold them."""
        old, self._kept[named.name] = self._kept.get(named.name), _Kept(files, self.sources.keep(files))
        self.given[named.name] = named
        if old:
            old.release()

    def kept_files(self, name: str) -> AdapterFiles | None:
        return kept.files if (kept := self._kept.get(name)) else None

    def forget(self, name: str) -> None:
        self.given.pop(name, None)
        if kept := self._kept.pop(name, None):
            kept.release()

    @contextmanager
    def reloading(self, name: str) -> Iterator[Callable[[AdapterFiles | None], None]]:
        """Serve the name's kept version meanwhile. Yields a function to call if the load fails."""

        def refuse(files: AdapterFiles | None) -> None:
            if kept:
                kept.source_is_broken = True
                kept.refused.update([files.version] if files else [])

        if kept := self._kept.get(name):
            kept.reloading = True
        try:
            yield refuse
        finally:
            if kept:
                kept.reloading = False

    async def opens(self, names: Iterable[AdapterName], token: str | None) -> bool:
        """Whether the sources have all of these adapters, for this token."""
        with suppress(AdapterError):
            for name in names:
                await self.find(replace(name, token=token))
            return True
        return False

    async def is_in_a_root(self, adapter_id: str) -> bool:
        """Whether a root has the id. That includes one that is broken, or whose root can't be asked."""
        try:
            await self.sources.find(AdapterName(adapter_id, self._root_source))
        except AdapterError as error:
            return not isinstance(error, AdapterNotFoundError)
        return True

    async def is_path_of(self, adapter_id: str, path: AdapterName) -> bool:
        """Whether the path only spells the id out, as /srv/adapters/sql does for sql."""
        named = self.given.get(adapter_id)
        spelt_out = any(path.id.rstrip("/") == f"{root}/{adapter_id}" for root in self._roots)
        if (
            not spelt_out
            or self.is_flags_folder(adapter_id, path)
            or (named and named.target.id != adapter_id)
        ):
            return False
        return len(self._roots) == 1 or await self._same_files(AdapterName(adapter_id), path)

    async def is_default_source(self, name: AdapterName) -> bool:
        """Whether a request that names no source gets the same files."""
        if (named := self.given.get(name.id)) and self.named(name) is named:
            return True
        return await self._same_files(replace(name, source=None), name)

    def invalidate(self, adapter_id: str) -> None:
        named = self.given.get(adapter_id)
        self.sources.invalidate(adapter_id if named is None else str(named.folder or named.target.id))

    async def _same_files(self, one: AdapterName, other: AdapterName) -> bool:
        with suppress(AdapterNotFoundError):
            first, second = [await self.sources.find(name, fresh=True) for name in (one, other)]
            return first.folder == second.folder
        return False
