"""The base models that a server holds, and which of them a name or an adapter stands for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from cachetools import LRUCache

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.auth.keys import Caller
from lorikeet_router.errors import (
    AdapterNotFoundError,
    LaunchError,
    ModelNotFoundError,
    ModelUnavailableError,
    RequestError,
)
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.startup.adapter_base import named_base
from lorikeet_router.storage.disk import Disk, DiskError
from lorikeet_router.storage.files import AdapterFiles

_MAX_BASES = 4096
# The hub's cache keeps org/name in models--org--name/snapshots/COMMIT, and trainers record that path.
_SNAPSHOT = re.compile(r".*--(.+)/snapshots/\w+")


class Models:
    """The running models, in the order of their start. The first serves requests that name no other."""

    def __init__(self, runtimes: Iterable[ModelRuntime] = (), can_change: bool = False) -> None:
        self._runtimes = list(runtimes)
        self.can_change = can_change  # models may be launched and terminated
        self.launching: set[str] = set()  # the names of models that aren't ready yet
        self._bases: LRUCache[Path, str] = LRUCache(_MAX_BASES)  # by the adapter's folder in the disk cache
        self._disk = Disk(lambda: DiskError("the disk of the server's cache doesn't answer; try again"))

    def __iter__(self) -> Iterator[ModelRuntime]:
        return iter(tuple(self._runtimes))

    def add(self, runtime: ModelRuntime) -> None:
        self._runtimes.append(runtime)

    def remove(self, runtime: ModelRuntime) -> None:
        self._runtimes.remove(runtime)

    @property
    def first(self) -> ModelRuntime | None:
        return next(iter(self._runtimes), None)

    @property
    def are_several(self) -> bool:
        """Whether there is more than one model, or may be. Logs and metrics then name the model."""
        return self.can_change or len(self._runtimes) > 1

    @property
    def are_live(self) -> bool:
        """False once all models have failed for good, and only a restart of the server can help."""
        return self.can_change or any(one.engine.healthy for one in self)

    @property
    def are_ready(self) -> bool:
        """One model's fault must not take the others out of a load balancer, so any that works will do."""
        engines = [one.engine for one in self if one.engine.healthy]
        return any(engine.progressing for engine in engines) if engines else self.can_change

    def named(self, name: str) -> ModelRuntime | None:
        """Find a model by a name that is listed for it, or else by its id."""
        found = [one for one in self._runtimes if name in one.config.listed_names]
        if name in self.launching and not found:
            raise ModelUnavailableError(f"the model {name!r} is still loading; try again shortly", 5.0)
        return next(iter(found or (one for one in self if name == one.config.model.model_id)), None)

    def split(self, text: str) -> tuple[ModelRuntime | None, str]:
        """Read `BASE`, `BASE:adapter` or a bare adapter as a model, if one is named, and an adapter's id."""
        if runtime := self.named(text):
            return runtime, ""
        # A name may have colons itself, as in "llama:8b", so the longest is tried first.
        for colon in reversed([found.start() for found in re.finditer(":(?=.)", text)]):
            if runtime := self.named(text[:colon]):
                return runtime, text[colon + 1 :]
        return None, text

    def resembling(self, base: str, preferred: ModelRuntime | None = None) -> ModelRuntime | None:
        """Find the model that an adapter calls its base. Failing its whole name, the last part counts."""
        ordered = sorted(self, key=lambda one: one is not preferred)
        for spelling in (str, _last_part):
            for one in ordered:
                if spelling(base) in map(spelling, (one.config.model.model_id, *one.config.listed_names)):
                    return one
        return None

    def holding(self, adapter_id: str) -> ModelRuntime | None:
        """Find the model on which a flag or a load has registered this name."""
        return next((one for one in self if one.registry.has_name(adapter_id)), None)

    async def base_of(self, name: AdapterName, caller: Caller, fresh: bool = False) -> ModelRuntime | None:
        """Choose a bare adapter's model. Raises what a request would if the caller can't get the adapter.

        The adapter is looked up with the caller's own authority, so the choice reveals nothing about it.
        `fresh` is for a load, which doesn't wait for files that have just been written.
        """
        if (holder := self.holding(name.id)) and as_caller_of(holder, caller).may_use(name.id):
            with ExitStack() as leases:
                await holder.registry.files(name, caller, leases)
            return holder
        caller.require_use(name)
        failures: list[RequestError] = []
        # Models that have the same sources would find the same.
        for finder in _unique_by_sources(self):
            with ExitStack() as leases:
                try:
                    files = await finder.registry.files(name, caller, leases, fresh)
                except AdapterNotFoundError as error:
                    failures.append(error)
                    continue
                return await self.named_in(files, finder)
        if failures:
            raise failures[0]
        return None

    async def named_in(self, files: AdapterFiles, default: ModelRuntime) -> ModelRuntime:
        """Return the model that an adapter's config names as its base, or else the default."""
        return self.resembling(await self._base_in(files.folder), default) or default

    def missing(self, name: str) -> RequestError:
        """The error for a request whose model isn't here."""
        if names := ", ".join(repr(one.name) for one in self):
            return ModelNotFoundError(f"no base model is called {name[:200]!r}; the server has {names}")
        return ModelUnavailableError("no model is running; launch one with POST /v1/models")

    async def _base_in(self, folder: Path) -> str:
        if folder not in self._bases:
            try:
                base, _ = await self._disk.run(partial(named_base, folder))
            except LaunchError:  # the shard's check explains a broken config
                return ""
            self._bases[folder] = base or ""
        return self._bases[folder]


def as_caller_of(runtime: ModelRuntime, caller: Caller) -> Caller:
    """Every tenant may use a model's default adapter, but only on that model."""
    default = runtime.config.default_adapter
    return caller if caller.default_adapter == default else replace(caller, default_adapter=default)


def _unique_by_sources(runtimes: Iterable[ModelRuntime]) -> list[ModelRuntime]:
    unique: list[ModelRuntime] = []
    for one in runtimes:
        if all(one.config.sources != other.config.sources for other in unique):
            unique.append(one)
    return unique


def _last_part(name: str) -> str:
    """A model's name without its owner or its parent folders, and without Unsloth's mark of a 4-bit copy."""
    path = name.replace("\\", "/").rstrip("/").lower()
    last = found[1] if (found := _SNAPSHOT.fullmatch(path[-300:])) else path.rpartition("/")[2]
    return last.removesuffix("-bnb-4bit").removesuffix("-unsloth")
